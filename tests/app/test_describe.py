import json
import re

import numpy as np
import onnx
import pytest

from app.describe import describe_model, describe_op
from app.engine.jobs import model_job
from docs.generate_ops import PAGE, reference
from ops.core.registry import all_ops, find
from ops.onnx.loading import load_models
from ops.runtime.budget import Budget
from ops.testing.sampling import example_of, function_of


def names(http, **query):
    return [op["name"] for op in http.get("/v1/ops", params=query).raise_for_status().json()["ops"]]


def array_of(tensor):
    return np.array(tensor["data"], float).reshape(tensor["shape"])


def test_lists_every_op(http):
    assert names(http) == [op.name for op in all_ops()]


def test_search_puts_the_closest_name_first(http):
    assert names(http, q="cos")[0] == "Cos"
    assert names(http, q="TanhGrad")[0] == "tanh_bp"
    assert "Sinh" in names(http, q="SINE hyperbolic")
    assert names(http, q="no such words") == []


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("leaky_relu", "LeakyRelu"),
        ("Leaky-ReLU", "LeakyRelu"),
        ("max pool", "MaxPool"),
        ("tanh_bp", "tanh_bp"),
        ("relu", "relu"),
        ("Relu", "Relu"),
        ("sofmax", "Softmax"),
        ("sigmiod", "Sigmoid"),
        ("batch normalisation", "BatchNormalization"),
        ("convolution", "Conv"),
        ("conv2d", "Conv"),
        ("maxpool2d", "MaxPool"),
        ("pooling", "AveragePool"),
        ("transposed convolution", "ConvTranspose"),
        ("matrix multiplication", "MatMul"),
        ("subtract", "Sub"),
    ],
)
def test_search_forgives_separators_slips_and_whole_words(http, query, first):
    assert names(http, q=query)[0] == first


def test_filters_by_family(http):
    assert set(names(http, family="logic")) == {op.name for op in all_ops() if op.family == "logic"}
    reply = http.get("/v1/ops", params={"family": "logik"})
    assert reply.status_code == 404
    assert "Did you mean 'logic'?" in reply.json()["detail"]


def test_describes_an_op(http):
    relu = http.get("/v1/ops/Relu").json()
    assert (relu["onnx"], relu["inplace"], relu["attrs"]) == ("Relu", [[0, 0]], [])
    assert relu["gradient"] == [{"op": "ReluGradient", "inputs": ["O(0)", "GO(0)"], "outputs": ["GI(0)"], "attrs": {}}]
    assert relu["example"] == {"inputs": [{"dtype": "float32", "data": [-1, 0, 2]}]}
    assert http.get("/v1/ops/TanhGrad").json()["name"] == "tanh_bp"
    assert http.get("/v1/ops/ReluGradient").json()["gradient"] is None


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Reshape", [{"differentiable"}, {"decides_shape"}]),
        ("Concat", [{"differentiable", "variadic"}]),
        ("Conv", [{"differentiable"}, {"differentiable"}, {"differentiable", "optional"}]),
    ],
)
def test_flags_inputs(http, name, flags):
    inputs = http.get(f"/v1/ops/{name}").json()["inputs"]
    assert [{key for key, value in port.items() if value is True} for port in inputs] == flags


@pytest.mark.parametrize(("path", "hint"), [("ops/Sinhh", "'Sinh'"), ("models/dens", "'dense'")])
def test_a_miss_suggests_names(http, path, hint):
    reply = http.get(f"/v1/{path}")
    assert reply.status_code == 404
    assert hint in reply.json()["detail"]


@pytest.mark.parametrize("op", all_ops(), ids=str)
def test_the_example_runs_as_it_stands(http, op):
    described = http.get(f"/v1/ops/{op.name}").json()
    assert described == json.loads(json.dumps(describe_op(op), allow_nan=False))
    assert not re.search(r"\.\d{10}", json.dumps(described["example"]["inputs"]))
    outputs = http.post(f"/v1/ops/{op.name}", json=described["example"]).raise_for_status().json()["outputs"]
    sample = example_of(op)
    for tensor, expected in zip(outputs, function_of(op, sample).run(sample.inputs).values(), strict=True):
        np.testing.assert_allclose(array_of(tensor), expected.astype(float), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("op", [op for op in all_ops() if op.gradient and not op.derives], ids=str)
def test_the_wiring_run_as_a_graph_gives_the_gradient(http, op):
    described = describe_op(op)
    example = described["example"]
    answer = http.post(f"/v1/ops/{op.name}/gradient", json=example).raise_for_status().json()
    inputs = {f"I({k})": tensor for k, tensor in enumerate(example["inputs"]) if tensor}
    for k, output in enumerate(answer["outputs"]):
        inputs |= {f"O({k})": output, f"GO({k})": output | {"data": np.ones(output["shape"]).tolist()}}
    nodes = []
    for node in described["gradient"]:
        sources = []
        for source in node["inputs"]:
            if source is not None and not isinstance(source, str):
                inputs[name := f"constant {len(inputs)}"] = source
                source = name
            sources.append(None if source and source.startswith("I(") and source not in inputs else source)
        nodes.append(node | {"inputs": sources})
    written = {name for node in nodes for name in node["outputs"]}
    for gradient in answer["gradients"]:
        expected, name = array_of(gradient), f"GI({op.input_position(gradient['name'])})"
        if name not in written:
            assert not expected.any()
            continue
        needed, sought = [], {name}
        for node in reversed(nodes):
            if sought.intersection(node["outputs"]):
                needed.append(node)
                sought.update(node["inputs"])
        attrs = {"shape": gradient["shape"]}
        needed.append({"op": "BroadcastGradient", "inputs": [name], "outputs": ["summed"], "attrs": attrs})
        reply = http.post("/v1/graph", json={"inputs": inputs, "nodes": needed, "outputs": ["summed"]})
        assert reply.status_code == 200, reply.text
        np.testing.assert_allclose(array_of(reply.json()["outputs"][0]), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["Softmax", "InstanceNormalization", "BatchNormalization", "Sinh"])
def test_the_gradient_example_shows_a_gradient(http, name):
    example = http.get(f"/v1/ops/{name}").json()["gradient_example"]
    assert ("output_grads" in example) == (name != "Sinh")
    for gradient in http.post(f"/v1/ops/{name}/gradient", json=example).json()["gradients"]:
        assert abs(array_of(gradient)).max() > 0.01


ALL_VERBS = {"run", "gradient", "plan"}
MODELS = {
    "a window": ("float[n, 1, h, w] x", "y = Conv(x, k)", {"k": (2, 1, 3, 3)}, ALL_VERBS),
    "free channels": ("float[?, ?, ?, ?] x", "y = Conv(x, k)", {"k": (2, 3, 5, 5)}, ALL_VERBS),
    "one size only": (
        "float[n, 1, h, w] x",
        "c = Conv(x, k) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c) f = Flatten(p) y = MatMul(f, m)",
        {"k": (2, 1, 5, 5), "m": (288, 3)},
        ALL_VERBS,
    ),
    "two widths": (
        "float[n, a] x, float[n, b] z",
        "p = MatMul(x, k) q = MatMul(z, m) y = Add(p, q)",
        {"k": (37, 2), "m": (5, 2)},
        ALL_VERBS,
    ),
    "no rank": ("float[] x", "y = MatMul(x, k)", {"k": (3, 2)}, ALL_VERBS),
    "an index": ("int64[n] i", "y = Gather(k, i)", {"k": (1, 4)}, {"run", "plan"}),
    "a shape from data": ("float[n] x", "i = NonZero(x) y = Gather(x, i)", {}, ALL_VERBS),
    "a large input": ("float[n, 3, 224, 224] x", "y = Conv(x, k)", {"k": (2, 3, 3, 3)}, {"plan"}),
    "nothing fits": (
        "float[n, a] x",
        "p = MatMul(x, k) q = MatMul(x, m) y = Add(p, q)",
        {"k": (3, 2), "m": (4, 2)},
        set(),
    ),
}


@pytest.mark.parametrize(("inputs", "nodes", "weights", "verbs"), MODELS.values(), ids=MODELS)
def test_a_models_examples_run(tmp_path, inputs, nodes, weights, verbs):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> m ({inputs}) => (float[] y) {{{nodes}}}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.ones(s, "f"), name) for name, s in weights.items())
    onnx.save(proto, tmp_path / "m.onnx")
    model = load_models(tmp_path)["m"]
    described = json.loads(json.dumps(describe_model(model)))
    examples = {
        "run": described["example"],
        "gradient": described["gradient_example"],
        "plan": described["plan_example"],
    }
    assert {verb for verb, example in examples.items() if example} == verbs
    for verb in verbs:
        job = model_job(model.graph, verb, examples[verb])
        assert all(np.isfinite(result).all() for result in job.run(job.plan(Budget())))


def test_a_dtype_attribute_is_written_by_name():
    assert describe_op(find("Cast"))["example"]["attrs"]["to"] in describe_op(find("Cast"))["outputs"][0]["dtypes"]


def test_a_model_hides_its_internals(http):
    dense = http.get("/v1/models/dense").json()
    assert dense["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": ["batch", 3], "differentiable": True, "decides_shape": False}
    ]
    assert dense["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 2]}]
    assert not {"weights", "values"} & dense.keys()
    (y,) = http.post("/v1/models/dense", json=dense.pop("example")).json()["outputs"]
    np.testing.assert_allclose(y["data"], np.tanh([[0.375, 0.55]]), rtol=1e-6)
    del dense["gradient_example"], dense["plan_example"]
    assert http.get("/v1/models").json() == {"models": [dense]}


def test_an_exposed_model_lists_its_internals(models_folder):
    dense = describe_model(load_models(models_folder, expose_internals=True)["dense"])
    assert dense["weights"] == [{"name": "w", "dtype": "float32", "shape": [3, 2]}]
    assert dense["values"] == [{"name": "hidden", "dtype": "float32", "shape": ["batch", 2], "op": "MatMul"}]


def test_the_op_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run: python -m docs.generate_ops"
