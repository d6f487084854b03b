import io
import json
import os
import pty
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import load, save

from app.cli import main
from app.describe import op_summaries
from opserve.dtypes import BFLOAT16
from opserve.wire import read_tensor
from tests.command import opserve, python
from tests.serving import ROOT

X = np.array([[-2, 0.5, 3], [1, -1, 0.25]], np.float32)
WEIGHTS = np.arange(1, 7).reshape(3, 2) / 10
GRAPH = {
    "inputs": {"k": 3, "x": 100},
    "nodes": [{"op": "Mul", "inputs": ["x", "k"], "outputs": ["h"]}, {"op": "Neg", "inputs": ["h"], "outputs": ["y"]}],
    "outputs": ["y"],
    "wrt": ["x"],
}


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    def arrays(self, part="outputs"):
        assert (self.code, self.err) == (0, "")
        return {tensor["name"]: read_tensor(tensor) for tensor in json.loads(self.out)[part]}


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("OPSERVE_")]:
        monkeypatch.delenv(name)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["opserve", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Finished(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture(params=["local", "remote"])
def anywhere(request, cli, server):
    return cli if request.param == "local" else lambda line: cli(f"{line} --url {server.url}")


def test_help_and_run_import_only_what_they_need():
    def imported(*arguments):
        finished = python("-X", "importtime", "-m", "app", *arguments)
        assert finished.returncode == 0
        return {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}

    assert not imported("--help") & {"numpy", "rich", "pydantic", "httpx"}
    assert not imported("run", "Tanh", "1") & {"fastapi", "uvicorn", "httpx", "onnx", "scipy", "rich"}


def test_ops_and_describe(anywhere, http):
    assert anywhere("ops leaky relu").out.splitlines()[1].split()[:2] == ["LeakyRelu", "activation"]
    assert json.loads(anywhere("ops --family logic --json").out) == http.get("/v1/ops?family=logic").json()
    assert anywhere("ops zzzz").code == 1
    assert json.loads(anywhere("describe leakyrelu --json").out) == http.get("/v1/ops/LeakyRelu").json()
    shown = anywhere("describe LeakyRelu").out
    assert "0.01" in shown and "GI(0) = " in shown


def test_the_example_that_describe_shows_runs(cli):
    for summary in op_summaries()[::15]:
        line = cli(f"describe {summary['name']}").out.splitlines()[-1]
        assert cli(line.removeprefix("opserve ")).code == 0, line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("LeakyRelu '[-2, 3]' -a alpha=0.5", np.float64([-1, 3])),
        ("Add -1.5 -1e-1", np.float64(-1.6)),
        ("Sum 1 2 4", np.float64(7)),
        ("LeakyRelu '[-2., .5, 1.e1]' -a alpha=.25", np.float64([-0.5, 0.5, 10])),
        ("Relu -Infinity", np.float64(0)),
        ("Sub B=1 A=int8:[3]", np.int8([2])),
        ("Clip float32:[1,5] max=2", np.float32([1, 2])),
        ("Clip [1,5] null 2", np.float64([1, 2])),
        ("Transpose [[1,2]] -a perm=1,0", np.float64([[1], [2]])),
        ("Einsum [1,2] [3,4] -a 'equation=i,i->'", np.float64(11)),
        ("Cast [1.5] -a to=float16", np.float16([1.5])),
        ("""Neg '{"dtype": "float32", "shape": [1], "data": "AACAPw=="}'""", np.float32([-1])),
    ],
)
def test_inline_tensors_and_attributes(anywhere, line, expected):
    (result,) = anywhere(f"run {line} --json").arrays().values()
    assert_array_equal(result, expected, strict=True)


def test_gradient(anywhere):
    finished = anywhere("gradient Mul A=[1,2] B=3 --wrt A --grad [1,10] --json")
    assert {name: x.tolist() for name, x in finished.arrays("gradients").items()} == {"A": [3, 30]}
    assert_allclose(
        anywhere("gradient Sin [0,1] --jacobian --json").arrays("gradients")["input"], np.diag(np.cos([0, 1]))
    )
    assert anywhere("gradient Neg [1,2]").out == "Y: float64 [2]\n[-1., -2.]\ngradient of X: float64 [2]\n[-1., -1.]\n"


def test_a_graph_file_is_completed_by_the_command_line(anywhere):
    Path("g.json").write_text(json.dumps(GRAPH), "utf-16")
    assert anywhere("run g.json --json").arrays()["y"] == -300
    assert anywhere("run g.json x=[1,2] --select h --json").arrays()["h"].tolist() == [3, 6]
    assert anywhere("gradient g.json x=2 -g y=10 --json").arrays("gradients") == {"x": -30}


def test_run_leaves_out_a_files_gradient_fields(anywhere):
    Path("g.json").write_text(json.dumps(GRAPH | {"gradients_only": True}))
    assert anywhere("run g.json --json").arrays()["y"] == -300


@pytest.mark.parametrize(
    ("array", "dtype"),
    [(np.bool_([1, 0]), "float32"), (np.array(3.0), "uint8"), (np.array([2, 0], BFLOAT16), "int64"), (X, "bfloat16")],
)
def test_an_array_is_converted_where_nothing_is_lost(cli, array, dtype):
    np.save("x.npy", array)
    result = cli(f"run Identity {dtype}:x.npy --json").arrays()["output"]
    assert (result.dtype.name, result.tolist()) == (dtype, array.tolist())


@pytest.mark.parametrize("options", [f"--seed {2**70}", "--dtype float", "-o none/cases.jsonl"])
def test_cases_refuses_a_wrong_option(cli, options):
    assert cli(f"cases Relu {options}").code == 2


def test_a_model_from_a_file_or_a_server(cli, server, models_folder):
    np.save("x.npy", X.astype(np.float64))
    y = np.tanh(X @ WEIGHTS)
    for target in (f"{models_folder}/dense.onnx", f"dense --url {server.url}"):
        assert "[batch, 3]" in cli(f"describe {target}").out
        assert "must be float32" in cli(f"run {target} x.npy").err
        assert cli(f"gradient {target} float32:x.npy -o dx.npy") == (0, "", "")
        assert_allclose(np.load("dx.npy"), (1 - y**2) @ WEIGHTS.T, 1e-5)


def test_files_as_people_save_them(anywhere, monkeypatch):
    text = json.dumps(X.tolist(), indent=1).replace("\n", "\r\n")
    encodings = ["utf-8-sig", "utf-16", "utf-16-be"]
    for encoding in encodings:
        Path(f"{encoding}.JSON").write_bytes(text.encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-8-sig"))))
    np.save("fortran.npy", np.asfortranarray(X))
    np.save("big endian.npy", X.astype(">f8"))
    np.save("lr=0.1.npy", X.astype(BFLOAT16))
    np.savez("unnamed.npz", X)
    np.savez_compressed("named.npz", X=X)
    np.savez("two.npz", a=-X, b=X)
    arrays = ["fortran.npy", "'big endian.npy'", "lr=0.1.npy", "unnamed.npz", "named.npz", "X=two.npz:b", "two.npz:b"]
    for argument in [*arrays, "-", *(f"{encoding}.JSON" for encoding in encodings)]:
        assert_array_equal(anywhere(f"run Neg {argument} --json").arrays()["Y"].astype(float), -X)


@pytest.mark.parametrize("argument", ["mixed.npz:X", "X=mixed.npz", "X=mixed.npz:X"])
def test_only_the_chosen_array_of_an_archive_is_read(anywhere, argument):
    np.savez("mixed.npz", labels=["cat", "dog"], X=X, phases=[1j], notes=np.array([Unpickled()]))
    assert_array_equal(anywhere(f"run Neg {argument} --json").arrays()["Y"], -X)


@pytest.mark.parametrize("suffix", ["npz", "npy", "json"])
def test_a_saved_result_can_be_read_again(cli, suffix):
    assert cli(f"run Neg bfloat16:[1,NaN] --save y.{suffix}").code == 0
    result = cli(f"run Neg X=y.{suffix} --json").arrays()["Y"]
    assert result.dtype == BFLOAT16
    assert_array_equal(result.astype(float), [1, np.nan])


def test_gradients_are_saved_beside_the_outputs(cli):
    assert cli("gradient Mul 2 3 -o r.npz").code == 0
    with np.load("r.npz") as saved:
        assert dict(saved) == {"C": 6, "A_grad": 3, "B_grad": 2}


class Unpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run Rleu 1", 1, "Did you mean 'Relu'"),
        ("run Add [1,2] [1,2,3]", 1, "(at inputs.1)"),
        ("run Relu [[1],2]", 1, "ragged"),
        ("run Relu 1 --alpha 2", 2, "no option '--alpha'"),
        ("run Relu 1 2 3", 1, "but got 3.\n"),
        ("run Relu 1 --select Y", 2, "Only a graph or a model"),
        ("run g.json -a alpha=1", 2, "Only an op"),
        ("run g.json kk=1", 2, "no input 'kk'. Did you mean 'k'"),
        ("run Relu int8:two.npz:a", 2, "Element 1 (counted flat, from 0) does not fit int8"),
        ("run Relu uint64:wide.npy", 2, "Element 1 (counted flat, from 0) does not fit uint64"),
        ("run Relu float16:wide.npy", 2, "Element 0 (counted flat, from 0) does not fit float16"),
        ("run none.onnx 1", 2, "none"),
        ("run Relu 1 -a alpha", 2, "NAME=VALUE"),
        ("run Relu [1, 2]", 2, "Quote it"),
        ("run Relu int8:1.5", 2, "not a whole number"),
        ("run Relu float:1", 2, "different widths"),
        ("run Relu X=1 X=2", 2, "twice"),
        ("run Relu 1 X=2", 2, "both by position and by name"),
        ("run Relu x.csv", 2, ".npy, .npz or .json"),
        ("run Relu none.npy", 2, "No such file"),
        ("run Relu none.json", 2, "No such file"),
        ("run Relu objects.npy", 2, "never unpickled"),
        ("run Relu objects.npz", 2, "never unpickled"),
        ("run Relu cut.npy", 2, "cut off"),
        ("run Relu cut.npz", 2, "cut off"),
        ("run Relu complex.npy", 2, "complex128"),
        ("run Relu latin.json", 2, "neither UTF-8 nor UTF-16"),
        ("run Relu two.npz:c", 2, "It holds 'a', 'b'"),
        ("run list.json", 2, "not a graph"),
        ("run Relu 1 -o y.txt", 2, ".npz, .npy or .json"),
        ("run Relu 1 -o none/y.npy", 2, "no folder"),
        ("gradient Mul 1 2 -o y.npy", 2, "holds one array"),
        ("gradient Greater 1 2", 1, "no gradient"),
    ],
)
def test_a_mistake_gets_one_message(anywhere, line, code, message):
    np.save("objects.npy", np.array([Unpickled()]))
    np.savez("objects.npz", X=np.array([Unpickled()]))
    np.save("complex.npy", [1j])
    np.savez("two.npz", a=X, b=X)
    Path("cut.npy").write_bytes(Path("complex.npy").read_bytes()[:-3])
    Path("cut.npz").write_bytes(Path("two.npz").read_bytes()[:-30])
    Path("latin.json").write_bytes('{"é": 1}'.encode("latin-1"))
    Path("list.json").write_text("[1]")
    Path("g.json").write_text(json.dumps(GRAPH))
    np.save("wide.npy", [2**62, -1])
    finished = anywhere(line)
    assert (finished.code, finished.out, finished.err.count("\n")) == (code, "", 1)
    assert message in finished.err
    assert not Path("unpickled").exists()


def test_names_are_shown_as_text(cli, models_folder):
    model = load(models_folder / "dense.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = "[/bold]:smile:\x1b[2J"
    save(model, "odd.onnx")
    assert "[/bold]:smile:\\x1b[2J" in cli("describe odd.onnx").out
    assert "[/bold]:smile:\\x1b[2J" in cli("gradient odd.onnx [[1,2,3]]").out


def test_the_key_comes_from_the_environment_and_a_missing_server_is_code_3(cli, monkeypatch):
    monkeypatch.setattr("opserve.client.clients.FIRST_PAUSE", 0)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        assert cli(f"ops --url {url}").code == 3
        monkeypatch.setenv("OPSERVE_API_KEY", "a\nb")
        assert "API key" in cli(f"ops --url {url}").err


def test_serve_explains_bad_settings(cli, monkeypatch):
    monkeypatch.setenv("OPSERVE_MAX_BODY", "plenty")
    finished = cli("serve --port 70000 --models none")
    assert finished.code == 2
    assert all(part in finished.err for part in ("--port cannot be '70000'", "--models", "OPSERVE_MAX_BODY"))


def test_serve_explains_a_taken_port_and_a_bad_model(server, tmp_path):
    (tmp_path / "bad.onnx").write_text("not a model")
    taken = opserve("serve", "--port", server.port, port=0)
    bad = opserve("serve", "--models", tmp_path, port=0)
    for finished, message in ((taken, "Cannot listen"), (bad, "bad.onnx")):
        assert (finished.returncode, finished.stderr.count("\n")) == (1, 1)
        assert message in finished.stderr


def test_cases_hold_independent_values_and_are_seeded(cli):
    lines = cli("cases Tanh LeakyRelu -n 8 --seed 3").out.splitlines()
    assert lines[8:] == cli("cases LeakyRelu -n 8 --seed 3").out.splitlines()
    assert lines[8:] != cli("cases LeakyRelu -n 8").out.splitlines()
    for case in map(json.loads, lines[8:]):
        x, y, dy, dx = (read_tensor(case[field][0]) for field in ("inputs", "outputs", "output_grads", "gradients"))
        slope = np.where(x >= 0, 1, case["attrs"]["alpha"])
        assert_allclose([y, dx], [slope * x, slope * dy], **case["tolerance"])


def test_every_ops_case_can_be_replayed_over_http(cli, http):
    assert cli("cases -n 1 --dtype float32 --base64 -o cases.jsonl") == (0, "", "")
    cases = [json.loads(line) for line in Path("cases.jsonl").read_text().splitlines()]
    assert len(cases) == len(op_summaries())
    for case in cases:
        request = {field: case[field] for field in ("inputs", "attrs", "num_outputs")}
        path = f"/v1/ops/{case['op']}"
        if case["gradients"]:
            path, request["output_grads"] = f"{path}/gradient", case["output_grads"]
        reply = http.post(path, json=request).json()
        assert "outputs" in reply, reply
        results = zip(reply["outputs"] + reply.get("gradients", []), case["outputs"] + case["gradients"], strict=True)
        for actual, expected in results:
            actual, expected = (read_tensor(tensor).astype(float) for tensor in (actual, expected))
            assert_allclose(actual, expected, **case["tolerance"], err_msg=case["op"])


def test_a_terminal_sees_progress_and_the_pipe_stays_clean():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "app", "check", "Neg", "--json"]
    with open(ours, "rb", 0) as terminal, open(theirs, "wb") as stderr:
        environment = os.environ | {"TERM": "xterm"}
        finished = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=stderr, check=True)
        assert b"0/1" in terminal.read(4096)
    assert json.loads(finished.stdout)["ops"] == [{"name": "Neg", "passed": True, "failures": {}}]


def test_tangents_and_hessians_are_printed_and_saved(anywhere):
    assert_allclose(
        anywhere("run Exp [0,1] --tangent [[1,0],[0,2]] --stacked --json").arrays("tangents")["output"],
        [[1, 0], [0, 2 * np.e]],
    )
    assert "hessian of input: float64 []\n2." in anywhere("gradient Exp [0,0] --hessian trace").out
    assert anywhere("gradient Mul A=[1,2] B=[3,4] --tangent B=[1,-1] --wrt A --hessian diagonal -o all.npz").code == 0
    with np.load("all.npz") as saved:
        expected = {"C": [3, 8], "A_grad": [3, 4], "C_tangent": [1, -2], "A_grad_tangent": [1, -1], "A_hessian": [0, 0]}
        assert {name: array.tolist() for name, array in saved.items()} == expected
    assert anywhere("gradient Exp [[0,0],[1,1]] --hessian trace --per-sample -o laplacians.npy").code == 0
    assert_allclose(np.load("laplacians.npy"), [2, 2 * np.e])
    assert "'full', 'diagonal' or 'trace'" in anywhere("gradient Exp 1 --hessian all").err


def test_the_command_line_overrides_the_question_in_a_graphs_file(anywhere):
    Path("graph.json").write_text(json.dumps(GRAPH | {"tangents": {"x": 2}, "hessian": "full"}))
    assert anywhere("run graph.json --json").arrays("tangents") == {"y": -6}
    assert anywhere("run graph.json --tangent k=1 --json").arrays("tangents") == {"y": -100}
    assert anywhere("gradient graph.json --jacobian --json").arrays("gradients") == {"x": -3}
    assert anywhere("gradient graph.json --stop-gradient h --json").arrays("gradients") == {"x": 0}
