"""Finding models in a folder: the layouts, Triton's config, external weights, and what is reported."""

import contextlib
import os
import tempfile
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest

from app import forking
from ops.graph.model import ModelError
from ops.inprocess import Function
from ops.onnx.finding import find_models
from ops.onnx.loading import load_model, load_models
from tests.ops.graph.building import model, node, save, scaling
from tests.serving import serving

X = np.array([1, -2, 3], np.float32)

# As Triton's manual writes them: lists without a colon, maps, enums and comments.
CONFIG = """
name: "m"  # version_policy: { all {} }
platform: "onnxruntime_onnx"
max_batch_size: 8
input [
  { name: "x [" data_type: TYPE_FP32 dims: [ -1, 3 ] reshape: { shape: [ ] } },
  { name: "version_policy" optional: true }
]
instance_group
[ { count: 2, kind: KIND_CPU } ]
sequence_batching { control_input [ { control [ { fp32_false_true: [ 0, 1.5e0 ] } ] } ] }
parameters { key: "default_model_filename" value: { string_value: "no # comment" } }
dynamic_batching { }
"""


def factor_of(graph):
    return Function(graph).run([X])["y"][0]


def factors(folder):
    """For each model, what each of its served versions multiplies by."""
    return {
        name: [(served.version, factor_of(served.graph)) for served in (newest, *newest.older)]
        for name, newest in load_models(folder).items()
    }


def repository(folder, config, versions=(1, 2, 10), filename="model.onnx"):
    for version in versions:
        save(scaling(int(version)), folder / "m" / str(version) / filename)
    (folder / "m" / "config.pbtxt").write_text(CONFIG + config)
    return folder


def test_every_layout_loads(tmp_path):
    save(scaling(2, opset=13, doc_string="Doubles."), tmp_path / "plain.v2.onnx")
    for version in (1, 9, 10):
        save(scaling(version), tmp_path / "versioned" / str(version) / "model.onnx")
    save(scaling(5), tmp_path / "nested" / "3" / "model.onnx" / "model.onnx")
    save(scaling(6), tmp_path / "flat" / "model.onnx")
    save(scaling(7), tmp_path / "hub" / "onnx" / "model.onnx")
    assert factors(tmp_path) == {
        "flat": [("1", 6)],
        "hub": [("1", 7)],
        "nested": [("3", 5)],
        "plain.v2": [("1", 2)],
        "versioned": [("10", 10)],
    }
    plain = load_models(tmp_path)["plain.v2"]
    assert (plain.opset, plain.doc) == (13, "Doubles.")


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("version_policy: { latest: { num_versions: 2 }}", [10, 2]),
        ("version_policy { latest { num_versions: 9 } }", [10, 2, 1]),
        ("version_policy: { all: {}}", [10, 2, 1]),
        ("version_policy: { specific: { versions: [1]}}", [1]),
        ("version_policy { specific { versions: 1 versions: 2 } }", [2, 1]),
    ],
)
def test_the_version_policy_chooses_what_is_served(tmp_path, policy, served):
    repository(tmp_path, policy, (1, 2, 10, "011", "١٢"))
    assert factors(tmp_path) == {"m": [(str(version), version) for version in served]}


def test_every_version_survives_loading_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(forking, "BLAS_SURVIVES_FORK", False)
    newest = forking.before_fork(load_models, repository(tmp_path, "version_policy { all {} }"))["m"]
    assert [factor_of(served.graph) for served in (newest, *newest.older)] == [10, 2, 1]


def test_default_model_filename(tmp_path):
    repository(tmp_path, 'default_model_filename: "net [1].onnx"', [3], "net [1].onnx")
    save(scaling(0), tmp_path / "m" / "3" / "model.onnx")
    assert factors(tmp_path) == {"m": [("3", 3)]}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("version_policy { specific { versions: [1, 7] } }", "needs .*m/7/model.onnx"),
        ("version_policy { newest { } }", "chooses no version"),
        ("version_policy { latest { num_versions: 0 } }", "chooses no version"),
        ("version_policy { all { } latest { num_versions: 1 } }", r"config\.pbtxt: 14:"),
        ("version_policy { all {", r"Cannot read .*config\.pbtxt"),
    ],
)
def test_a_config_that_cannot_be_obeyed_is_refused(tmp_path, config, words):
    with pytest.raises(ModelError, match=words):
        load_models(repository(tmp_path, config))


def test_each_served_version_answers_as_itself(tmp_path):
    repository(tmp_path, "version_policy { specific { versions: [1, 2] } }")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [1, 1, 1]}]}
    with serving(models=tmp_path) as server, httpx.Client(base_url=server.url) as http:
        assert f"{tmp_path}/m/10" in server.log
        for path, version in [("m", 2), ("m/versions/1", 1), ("m/versions/2", 2), ("m.gradient/versions/1", 1)] * 3:
            reply = http.post(f"/v2/models/{path}/infer", json=body).json()
            assert (reply["model_version"], reply["outputs"][-1]["data"]) == (str(version), [version] * 3)
        assert http.post("/v2/models/m/versions/10/infer", json=body).status_code == 404
        assert http.get("/v2/models/m").json()["versions"] == ["2", "1"]
        index = http.post("/v2/repository/index").json()
        assert [entry["version"] for entry in index if entry["name"] == "m"] == ["2", "1"]
        assert http.post("/v1/models/m", json={"inputs": {"x": [1, 1, 1]}}).json()["outputs"][0]["data"] == [2] * 3


def test_whatever_is_skipped_is_logged(tmp_path, caplog):
    repository(tmp_path, "", (1, 2, "03"))
    files = ["m/model.onnx", "hub/onnx/model_fp16.onnx", "README.md", ".hidden.onnx"]
    for file in [*files, "hub/onnx/model.onnx", "other/1/model.onnx"]:
        save(scaling(1), tmp_path / file)
    (tmp_path / "other" / "config.pbtxt").write_text('backend: "python"')
    for folder in ("empty", "m/4"):
        (tmp_path / folder).mkdir()
    assert [*load_models(tmp_path)] == ["hub", "m"]
    logged = [record.args[0] for record in caplog.records]
    assert sorted(logged) == sorted(str(tmp_path / name) for name in [*files, "m/1", "m/03", "m/4", "other", "empty"])


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_an_unreadable_folder_is_reported_and_an_unreadable_version_is_a_fault():
    with tempfile.TemporaryDirectory() as name:
        folder = repository(Path(name), "")
        save(scaling(1), folder / "locked" / "model.onnx")
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
        for path in ("locked", "m/10"):
            (folder / path).chmod(0)
        with without_privileges():
            found = find_models(folder)
    assert found.models == {}
    assert "permission" in found.skipped[folder / "locked"]
    assert found.faults == {folder / "m": f"Cannot read {folder}/m/10: Permission denied."}


def test_one_error_names_every_bad_file(tmp_path):
    repository(tmp_path, "version_policy { all {} }")
    for file in ("good.onnx", "twin.onnx", "twin/1/model.onnx"):
        save(scaling(1), tmp_path / file)
    for file in ("cut.onnx", "m/1/model.onnx", "m/10/model.onnx"):
        (tmp_path / file).write_text("not a model")
    (tmp_path / "dangling.onnx").symlink_to("absent")
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    with pytest.raises(ModelError, match=r"Both .* would be the model 'twin'") as raised:
        load_models(tmp_path)
    bad = ["twin.onnx", "cut.onnx", "dangling.onnx", "loop.onnx", "m/10/model.onnx", "m/1/model.onnx"]
    for line, file in zip(str(raised.value).splitlines(), bad, strict=True):
        assert str(tmp_path / file) in line
    with pytest.raises(ModelError, match="absent"):
        load_models(tmp_path / "absent")


def with_external_weight(location, **place):
    proto = scaling(0)
    (tensor,) = proto.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, location, **place)
    tensor.ClearField("raw_data")
    return proto.SerializeToString()


def lay_out(root, files, links):
    for name, content in (files | links).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(content) if name in links else (root / name).write_bytes(content)


MODEL, WEIGHT = with_external_weight("w.bin"), (4 * X).tobytes()
LINKED = {
    "Hugging Face": (
        {"blobs/a1": MODEL, "blobs/b2": WEIGHT},
        {
            "snapshots/c3/onnx/model.onnx": "../../../blobs/a1",
            "snapshots/c3/onnx/w.bin": "../../../blobs/b2",
            "models/m": "../snapshots/c3",
        },
    ),
    "Kubernetes": (
        {"models/..2027/m.onnx": MODEL, "models/..2027/w.bin": WEIGHT},
        {"models/..data": "..2027", "models/m.onnx": "..data/m.onnx", "models/w.bin": "..data/w.bin"},
    ),
    "only the model": ({"store/a.onnx": MODEL, "store/w.bin": WEIGHT}, {"models/m.onnx": "../store/a.onnx"}),
    "only the weight": ({"models/m/model.onnx": MODEL, "models/m/data/a": WEIGHT}, {"models/m/w.bin": "data/a"}),
}


@pytest.mark.parametrize("layout", LINKED)
def test_external_weights_behind_symbolic_links(tmp_path, layout):
    lay_out(tmp_path, *LINKED[layout])
    assert factors(tmp_path / "models") == {"m": [("1", 4)]}


def test_external_weights_behind_a_hard_link(tmp_path):
    lay_out(tmp_path, {"models/m.onnx": MODEL, "blob": WEIGHT}, {})
    (tmp_path / "models" / "w.bin").hardlink_to(tmp_path / "blob")
    assert factors(tmp_path / "models") == {"m": [("1", 4)]}


def test_several_weights_in_one_file_as_onnx_saves_them(tmp_path):
    weights = {"a": np.float16([[1, 2], [3, 4]]), "b": np.int64(7), "c": np.array([True, False]), "d": X[:0]}
    outputs = [onnx.helper.make_tensor_value_info(name, 1, None) for name in "ABCD"]
    proto = model([node("Cast", name, name.upper(), to=1) for name in weights], [], outputs, weights)
    path = save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="w.bin")
    for result, weight in zip(Function(load_model(path)).run([]).values(), weights.values(), strict=True):
        np.testing.assert_array_equal(result, weight.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("location", "place", "words"),
    [
        ("../outside.bin", {}, "outside the model's folder"),
        ("../m/inside.bin", {}, "outside the model's folder"),
        ("{root}/m/inside.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "neither in the model's folder"),
        ("up/outside.bin", {}, "neither in the model's folder"),
        ("absent.bin", {}, "not a file"),
        ("loop.bin", {}, "not a file"),
        (".", {}, "not a file"),
        ("inside.bin", {"offset": 4}, "8 bytes for it in place of 12"),
        ("inside.bin", {"offset": 99, "length": 12}, "0 bytes for it in place of 12"),
        ("inside.bin", {"length": 4}, "4 bytes for it in place of 12"),
    ],
)
def test_external_weights_elsewhere_or_of_another_size_are_refused(tmp_path, location, place, words):
    files = {"m/m.onnx": with_external_weight(location.format(root=tmp_path), **place)}
    links = {"m/link.bin": "../outside.bin", "m/up": "..", "m/loop.bin": "loop.bin"}
    lay_out(tmp_path, files | {"outside.bin": WEIGHT, "m/inside.bin": WEIGHT}, links)
    with pytest.raises(ModelError, match=rf"m\.onnx.*{words}"):
        load_model(tmp_path / "m" / "m.onnx")
