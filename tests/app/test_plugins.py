"""Plug-ins change the one registry, so each test gives them a process of their own."""

import json
import os
import signal

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from opserve import Client, InvalidRequestError, ServerError, node
from tests.command import opserve, python
from tests.serving import ROOT, serving, wait_until

SNAKE = ROOT / "tests" / "app" / "filling_snake.py"
X = np.array([-1.5, 0.25, 2])

MOODY = '''
import os

from ops import Array, pointwise


@pointwise("Moody(X) -> Y")
def moody(x: Array, *, out: Array) -> None:
    """The [/bold] process id."""
    if x.min() < 0:
        raise RuntimeError("a private detail")
    out[...] = os.getpid()
'''


def snake(x, alpha):
    return x + (1 - np.cos(2 * alpha * x)) / (2 * alpha)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    # A file named like a standard module, saved as PowerShell saves it.
    moody = tmp_path_factory.mktemp("plugins") / "random.py"
    moody.write_text(MOODY, "utf-16", newline="\r\n")
    with (
        serving("--plugin", SNAKE, "--plugin", moody, "--plugin", SNAKE, "--workers", 2, api_key="key") as server,
        Client(server.url, api_key="key") as client,
    ):
        yield server, client


def test_a_plug_in_is_a_full_op(served):
    server, client = served
    outputs, gradients = client.op("Snake").gradient(X, alpha=2)
    assert_allclose(outputs["Y"], snake(X, 2))
    assert_allclose(gradients["X"], snake(X + 1e-20j, 2).imag / 1e-20)
    assert_allclose(client.graph([node("Snake", "x", "h"), node("Neg", "h", "y")])(x=X), -snake(X, 1))
    with pytest.raises(InvalidRequestError, match="Snake needs alpha to be a number"):
        client.op("Snake")(X, alpha="much")
    assert [op["name"] for op in client.ops(family="filling_snake")] == ["Snake", "SnakeGradient"]
    with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer key"}, timeout=60) as http:
        assert "/v1/ops/Snake/gradient" in http.get("/openapi.json").json()["paths"]
        tensor = {"name": "X", "datatype": "FP64", "shape": [3], "data": X.tolist()}
        reply = http.post("/v2/models/Snake/infer", json={"inputs": [tensor], "parameters": {"alpha": 3}})
        assert_allclose(reply.json()["outputs"][0]["data"], snake(X, 3))


def test_a_formula_is_a_whole_plug_in():
    with serving("--plugin", ROOT / "examples" / "snake.py") as server, Client(server.url) as client:
        result = client.op("Snake").gradient(X, alpha=2, hessian="diagonal")
    assert_allclose(result.outputs["Y"], snake(X, 2))
    assert_allclose(result.gradients["X"], 1 + np.sin(4 * X))
    assert_allclose(result.hessians["X"], 4 * np.cos(4 * X))


def test_it_is_in_every_worker(served):
    server, _ = served
    workers = wait_until(lambda: len(server.workers) == 2 and server.workers)
    for stopped, running in (workers, workers[::-1]):
        os.kill(stopped, signal.SIGSTOP)
        os.kill(running, signal.SIGCONT)
        try:
            with Client(server.url, api_key="key") as client:
                assert client.op("Moody")(1) == running
        finally:
            os.kill(stopped, signal.SIGCONT)


def test_one_that_raises_fails_only_its_own_request(served):
    server, client = served
    workers = server.workers
    for target, inputs in ((client.op("Moody"), {"X": -1}), (client.graph([node("Moody", "x", "y")]), {"x": -1})):
        with pytest.raises(ServerError, match="Moody failed") as caught:
            target(inputs)
        assert caught.value.status == 500
        assert "private" not in caught.value.detail
    wait_until(lambda: "Traceback" in server.log and "RuntimeError: a private detail" in server.log)
    assert client.op("Moody")(1) in workers == server.workers


def test_the_command_line_sends_its_key_and_shows_docs_as_text(served):
    finished = opserve("ops", "--family", "random", "--url", served[0].url, api_key="key")
    assert "The [/bold] process id." in finished.stdout


def test_in_process_the_author_sees_the_cause(tmp_path):
    (tmp_path / "moody.py").write_text(MOODY)
    finished = opserve("run", "Moody", "-1", plugin=tmp_path / "moody.py")
    assert finished.returncode == 1
    assert finished.stderr.endswith("moody.py, line 11: a private detail\n")


def test_check_catches_a_wrong_gradient(tmp_path):
    wrong = SNAKE.read_text().replace("Snake", "Wrong").replace("np.sin(2 * alpha * x)", "np.sin(2 * x)")
    (tmp_path / "wrong.py").write_text(wrong)
    finished = opserve("check", SNAKE, "--plugin", tmp_path / "wrong.py", "--json")
    failures = {op["name"]: list(op["failures"]) for op in json.loads(finished.stdout)["ops"]}
    assert failures == {"Snake": [], "SnakeGradient": [], "Wrong": ["gradient", "tangents"], "WrongGradient": []}
    assert finished.returncode == 1


def test_an_installed_package_needs_no_option(tmp_path):
    (tmp_path / "reptiles").mkdir()
    (tmp_path / "reptiles" / "ops.py").write_text(SNAKE.read_text())
    (metadata := tmp_path / "reptiles-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: reptiles\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[opserve.ops]\nsnake = reptiles.ops\n")
    assert json.loads(opserve("describe", "Snake", "--json", path=[tmp_path]).stdout)["family"] == "reptiles"


def test_a_name_clash_stops_the_start(tmp_path):
    (path := tmp_path / "clash.py").write_text(SNAKE.read_text().replace('"Snake(X)', '"Relu(X)'))
    finished = opserve("serve", "--plugin", path, port=0)
    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1)
    assert "clash.py, line 8. The op name 'Relu' is taken" in finished.stderr


FAULTS = {
    "Snake names an op that is missing. There is no op 'SnakeGradeint'": ('"SnakeGradient",', '"SnakeGradeint",'),
    "gradient of the plug-in op Snake does not work. SnakeGradient needs the input dY": ("I(0), GO(0)", "I(0)"),
    "gradient of the plug-in op Snake does not work. IndexError": ("I(0)", "I(1)"),
    "example of the plug-in op Snake does not work. Snake needs the attribute alpha": (" = 1.0", ""),
    "line 3. ModuleNotFoundError: No module named 'numpie'": ("import numpy", "import numpie"),
    "SyntaxError": ("def snake(", "def snake"),
    "declares no op": ("@pointwise", "# "),
    "Snake must return its result, or else write it into": ("out[...] = x", "return x"),
    "must return its result": (", out: Array", ""),
}

LOAD_EACH_IN_A_FORK = """
import os, pathlib, sys
from ops.plugins import PluginError, load_plugins
load_plugins()
for name in sys.argv[1:]:
    if os.fork() == 0:
        try:
            print(load_plugins([pathlib.Path(name)]), flush=True)
        except PluginError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""


def test_each_fault_in_a_plug_in_is_named_when_it_loads(tmp_path):
    paths = [tmp_path / f"faulty{index}.py" for index in range(len(FAULTS))]
    for path, change in zip(paths, FAULTS.values(), strict=True):
        path.write_text(SNAKE.read_text().replace(*change))
    lines = python("-c", LOAD_EACH_IN_A_FORK, *paths).stdout.splitlines()
    for message, line in zip(FAULTS, lines, strict=True):
        assert message in line


def test_one_that_exits_fails_only_its_own_request(tmp_path):
    source = """
import sys
from ops import Array, pointwise

@pointwise("Quitter(X) -> Y", example=[1.0])
def quitter(x: Array, *, out: Array) -> None:
    \"""Exits on a negative input.\"""
    out[...] = x if x.min() >= 0 else sys.exit(3)
"""
    (tmp_path / "quitter.py").write_text(source)
    with serving("--plugin", tmp_path / "quitter.py") as server, Client(server.url) as client:
        workers = wait_until(lambda: server.workers)
        with pytest.raises(ServerError, match="Quitter failed with SystemExit"):
            client.op("Quitter")([-1.0])
        assert client.op("Quitter")([2.0]).tolist() == [2.0]
        assert server.workers == workers


def test_an_ops_own_names_win_over_the_protocols(tmp_path):
    source = """
from ops import GO, Array, Node, pointwise

@pointwise("Descend(X, X_grad) -> new_grad", gradient=[GO(0), Node("Neg", GO(0))])
def step(x: Array, slope: Array, *, priority: float = 0.0, out: Array) -> None:
    \"""X - X_grad + priority.\"""
    out[...] = x - slope + priority
"""
    (tmp_path / "step.py").write_text(source)
    inputs = [{"name": name, "datatype": "FP64", "shape": [1], "data": [x]} for name, x in (("X", 5), ("X_grad", 2))]
    with serving("--plugin", tmp_path / "step.py") as server, httpx.Client(base_url=f"{server.url}/v2/models") as http:
        reply = http.post("/Descend/infer", json={"inputs": inputs, "parameters": {"priority": 10}})
        assert reply.json()["outputs"][0]["data"] == [13]
        wanted = [{"name": "new_grad"}, {"name": "X_grad_grad"}]
        reply = http.post("/Descend.gradient/infer", json={"inputs": inputs, "outputs": wanted})
        assert [output["data"] for output in reply.json()["outputs"]] == [[3], [-1]]
