"""Run, gradient and plan on ops, graphs and models, over HTTP."""

import json
import math
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.serving import serving


def cases_in(name):
    return [json.loads(line) for line in (Path(__file__).parents[1] / "data" / name).read_text().splitlines()]


HARD_CASES = cases_in("hard_cases.jsonl")
REPORTED_CASES = cases_in("reported_cases.jsonl")


def typed(data, dtype="float32"):
    return {"dtype": dtype, "data": data}


def answer(http, path, **body):
    reply = http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def by_name(tensors):
    return {tensor["name"]: tensor["data"] for tensor in tensors}


def node(op, inputs, outputs, **attrs):
    return {"op": op, "inputs": inputs.split(), "outputs": outputs.split(), "attrs": attrs}


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: f"{case['path']}: {case['why']}")
def test_hard_case(http, case):
    reply = answer(http, case["path"].removeprefix("/v1/"), **case["request"])
    kind = "outputs" if "outputs" in case else "gradients"
    for actual, expected in zip(reply[kind], case[kind], strict=True):
        assert (actual["dtype"], actual["shape"]) == (expected["dtype"], expected["shape"])
        np.testing.assert_allclose(np.array(actual["data"], float).ravel(), np.array(expected["data"], float), 1e-5)


@pytest.mark.parametrize("case", REPORTED_CASES, ids=lambda case: f"{case['kind']}: {case['why']}")
def test_reported_case(http, case):
    reply = answer(http, case["path"].removeprefix("/v1/"), **case["request"])
    for kind, tensors in case["expect"].items():
        for actual, numbers in zip(reply.get(kind, []), tensors, strict=True):
            expected = np.array(numbers, float)
            tolerance = case["rtol"] * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(np.array(actual["data"], float), expected, 0, tolerance, strict=True)


def test_inputs_by_name_or_position(http):
    expected = [{"name": "dX", "dtype": "float64", "shape": [1], "data": [pytest.approx(-3 * math.sin(2))]}]
    assert answer(http, "ops/CosGradient", inputs=[[2], [3]])["outputs"] == expected
    assert answer(http, "ops/cosgradient", inputs={"dY": [3], "X": [2]})["outputs"] == expected
    assert by_name(answer(http, "ops/Clip", inputs=[[-5, 5], None, 1])["outputs"]) == {"output": [-5, 1]}
    assert by_name(answer(http, "ops/Clip", inputs={"max": 1, "input": [-5, 5]})["outputs"]) == {"output": [-5, 1]}
    assert by_name(answer(http, "ops/Sum", inputs={"data_1": [1], "data_0": [2]})["outputs"]) == {"sum": [3]}


@pytest.mark.parametrize(
    ("path", "inputs", "dtype"),
    [
        ("ops/Add", [[1], [2]], "float64"),
        ("ops/Add", [2, typed([1], "int8")], "int8"),
        ("ops/Gather", [typed([1, 2], "float16"), [1.0]], "float16"),
        ("ops/Identity", [[True]], "bool"),
        ("ops/BitwiseAnd", [[1], [3]], "int64"),
        ("ops/Where", [[1], 2, typed([3])], "float32"),
        ("models/dense", {"x": [[1, 2, 3]]}, "float32"),
    ],
)
def test_bare_numbers_take_the_dtype_demanded(http, path, inputs, dtype):
    assert answer(http, path, inputs=inputs)["outputs"][0]["dtype"] == dtype


def test_gradient_fields(http):
    inputs = [typed([1, 2]), [3, 4]]
    assert by_name(answer(http, "ops/Mul/gradient", inputs=inputs)["gradients"]) == {"A": [3, 4], "B": [1, 2]}
    reply = answer(http, "ops/Mul/gradient", inputs=inputs, output_grads=[[10, 100]], wrt=[1.0, "A"])
    assert [(x["name"], x["dtype"], x["data"]) for x in reply["gradients"]] == [
        ("B", "float32", [10, 200]),
        ("A", "float32", [30, 400]),
    ]
    reply = answer(http, "ops/Mul/gradient", inputs=inputs, jacobian=True, wrt=["A"])
    assert by_name(reply["gradients"]) == {"A": [[3, 0], [0, 4]]}


@pytest.mark.parametrize(("jacobian", "expected"), [(False, [3, 4]), (True, [[3, 0], [0, 4]])])
def test_gradients_only(http, jacobian, expected):
    reply = answer(http, "ops/Mul/gradient", inputs=[[1, 2], [3, 4]], wrt=["A"], jacobian=jacobian, gradients_only=True)
    assert (reply["outputs"], by_name(reply["gradients"])) == ([], {"A": expected})


def test_outputs_left_out_contribute_nothing(http):
    reply = answer(http, "ops/Split/gradient", inputs=[[1, 2]], num_outputs=2, output_grads={"outputs_1": [5]})
    assert by_name(reply["outputs"]) == {"outputs_0": [1], "outputs_1": [2]}
    assert by_name(reply["gradients"]) == {"input": [0, 5]}


def test_plan(http):
    reply = answer(http, "ops/Relu/plan", inputs=[{"dtype": "float32", "shape": [4, 4]}])
    assert reply["outputs"] == [{"name": "Y", "dtype": "float32", "shape": [4, 4]}]
    assert reply["cost"] == {"flops": 0, "bytes_read": 64, "bytes_written": 64, "params_bytes": 0}
    vast = {"dtype": "float32", "shape": [10**6, 10**6]}
    assert answer(http, "ops/Reshape/plan", inputs=[vast, [-1]])["outputs"][0]["shape"] == [10**12]
    reply = answer(http, "models/dense/plan", inputs={"x": {"dtype": "float32", "shape": [5, 3]}}, wrt=["x"])
    assert (reply["gradients"][0]["shape"], reply["cost"]["params_bytes"]) == ([5, 3], 24)


def test_cached_plans_are_told_apart(http):
    for shape in ([2, 1], [1, 2]):
        assert answer(http, "ops/Reshape", inputs=[[1, 2], shape])["outputs"][0]["shape"] == shape
    for scale in (0.0, -0.0, 1, 2):
        assert repr(answer(http, "ops/Scale", inputs=[1], attrs={"scale": scale})["outputs"][0]["data"]) == repr(
            float(scale)
        )
    assert http.post("/v1/ops/Scale", json={"inputs": [1], "attrs": {"scale": True}}).status_code == 422


def test_graph_gradient(http):
    nodes = [node("Sinh", "x", "x"), node("LeakyRelu", "x", "y", alpha=0.1)]
    reply = answer(
        http, "graph/gradient", inputs={"x": [-1, 2]}, nodes=nodes, outputs=["y"], output_grads={"y": [2, 3]}
    )
    assert by_name(reply["outputs"]) == {"y": pytest.approx([0.1 * math.sinh(-1), math.sinh(2)])}
    assert by_name(reply["gradients"]) == {"x": pytest.approx([0.2 * math.cosh(1), 3 * math.cosh(2)])}


def test_a_chain_of_ten_thousand_nodes(http):
    nodes = [node("Add", "x step", "x")] * 10_000
    reply = answer(http, "graph/gradient", inputs={"x": [0], "step": [1]}, nodes=nodes, outputs=["x"])
    assert by_name(reply["outputs"]) == {"x": [10_000]}
    assert by_name(reply["gradients"]) == {"x": [1], "step": [10_000]}


def test_internals_are_exposed_only_on_request(models_folder):
    body = {"inputs": {"x": [[0, 0, 1]]}, "outputs": ["hidden"], "wrt": ["w"]}
    with serving(models=models_folder, expose_internals=True) as server, httpx.Client(base_url=server.url) as http:
        assert by_name(answer(http, "models/dense/gradient", **body)["gradients"]) == {"w": [[0, 0], [0, 0], [1, 1]]}


X = {"x": [1, 2]}
ROW = {"x": [[1, 2, 3]]}
REFUSALS = [
    ("ops/Sihn", {}, 404, "unknown_op", None, "'Sinh'"),
    ("ops/RELU", {}, 404, "unknown_op", None, "'relu'"),
    ("models/dens", {}, 404, "unknown_model", None, "'dense'"),
    ("ops/Sinh", {"input": [1]}, 422, "unknown_field", ["input"], "Did you mean 'inputs'"),
    ("ops/Sinh", {"inputs": [1], "wrt": [0]}, 422, "unknown_field", ["wrt"], "wrt"),
    ("ops/Sinh", {"inputs": [1, 2, 3]}, 422, "arity", ["inputs"], "[[1, 2, 3]]"),
    ("ops/Sinh", {"inputs": typed([1])}, 422, "invalid_request", ["inputs"], "in a list"),
    ("ops/Sinh", {"inputs": [None]}, 422, "missing_input", ["inputs", 0], "input"),
    ("ops/Sinh", {"inputs": {"X": 1}}, 422, "unknown_name", ["inputs", "X"], "Its inputs are input"),
    ("ops/Sinh", {"inputs": [typed([1], "int32")]}, 422, "unsupported_dtype", ["inputs", 0], "int32"),
    ("ops/Sinh", {"inputs": [1], "num_outputs": 2}, 422, "arity", ["num_outputs"], "1 output"),
    ("ops/Sinh", {"inputs": [1], "encoding": "hex"}, 422, "invalid_request", ["encoding"], "base64"),
    ("ops/Max", {"inputs": [1, 2, 3]}, 422, "ambiguous_inputs", ["inputs"], "[[1, 2, 3]]"),
    ("ops/Add", {"inputs": [typed([1]), typed([1], "float64")]}, 422, "dtype_mismatch", ["inputs", 1], "float32"),
    ("ops/Add", {"inputs": [typed([1], "uint8"), [300]]}, 422, "invalid_value", ["inputs", 1], "uint8"),
    ("ops/Div", {"inputs": [typed([1], "int32"), [0]]}, 422, "division_by_zero", ["inputs", 1], "zero"),
    ("ops/CosGradient", {"inputs": [[[1], [2]], [[1, 2]]]}, 422, "shape_mismatch", ["inputs", 1], "[2, 1]"),
    ("ops/CosGradient", {"inputs": {"X": [1], "dY": [1, 2]}}, 422, "shape_mismatch", ["inputs", "dY"], "[2]"),
    ("ops/LeakyRelu", {"inputs": [1], "attrs": {"alpah": 1}}, 422, "unknown_attribute", ["attrs", "alpah"], "'alpha'"),
    ("ops/LeakyRelu", {"inputs": [1], "attrs": {"alpha": "1"}}, 422, "invalid_attribute", ["attrs", "alpha"], "number"),
    ("ops/Greater/gradient", {"inputs": [[1], [1]]}, 422, "no_gradient", ["inputs"], "Greater"),
    ("ops/Gather/gradient", {"inputs": [[1], [0]], "wrt": ["indices"]}, 422, "no_gradient", ["wrt", 0], "indices"),
    ("ops/Cos/gradient", {"inputs": [[1, 2]], "output_grads": [1]}, 422, "shape_mismatch", ["output_grads", 0], "[2]"),
    (
        "ops/Cos/gradient",
        {"inputs": [1], "output_grads": [1], "jacobian": True},
        422,
        "invalid_request",
        ["jacobian"],
        "both",
    ),
    (
        "ops/Reshape/plan",
        {"inputs": [[1], {"dtype": "int64", "shape": [1]}]},
        422,
        "data_needed",
        ["inputs", 1],
        "shape",
    ),
    (
        "graph",
        {"inputs": X, "nodes": [node("Sihn", "x", "y")], "outputs": ["y"]},
        422,
        "unknown_op",
        ["nodes", 0, "op"],
        "Node 0",
    ),
    (
        "graph",
        {"inputs": X, "nodes": [node("Cos", "z", "y")], "outputs": ["y"]},
        422,
        "unknown_name",
        ["nodes", 0, "inputs", 0],
        "'z'",
    ),
    (
        "graph",
        {"nodes": [node("Cos", "a", "b"), node("Cos", "b", "a")], "outputs": ["a"]},
        422,
        "cycle",
        ["nodes", 0],
        "Cos",
    ),
    ("graph", {"inputs": X, "nodes": [], "outputs": ["y"]}, 422, "unknown_name", ["outputs", 0], "'y'"),
    (
        "graph",
        {"inputs": X, "nodes": [{"op": "Cos"}], "outputs": ["x"]},
        422,
        "missing_field",
        ["nodes", 0, "outputs"],
        "outputs",
    ),
    ("models/dense", {"inputs": X}, 422, "shape_mismatch", ["inputs", "x"], "[batch, 3]"),
    ("models/dense", {"inputs": ROW, "outputs": ["hidden"]}, 422, "unknown_name", ["outputs", 0], "hidden"),
    ("models/dense/gradient", {"inputs": ROW, "wrt": ["w"]}, 422, "unknown_name", ["wrt", 0], "'w'"),
]


@pytest.mark.parametrize(("path", "body", "status", "code", "loc", "cause"), REFUSALS)
def test_refusals(http, path, body, status, code, loc, cause):
    reply = http.post(f"/v1/{path}", json=body)
    problem = reply.json()
    assert (reply.status_code, problem["status"], problem.get("loc")) == (status, status, loc)
    assert problem["code"] == code
    assert cause in problem["detail"]


def test_other_methods_and_paths(http):
    reply = http.get("/v1/graph")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert http.post("/v1/ops/Relu/grad", json={}).json()["code"] == "unknown_path"


@pytest.mark.parametrize(
    ("path", "body", "code", "loc", "words"),
    [
        ("ops/Add", {"inputs": {"A": 1}}, "missing_input", ["inputs", "B"], "needs the input B"),
        ("ops/Sum", {"inputs": {"data_0": 1, "data_2": 1}}, "missing_input", ["inputs", "data_1"], "data_1"),
        ("models/dense", {"inputs": [1, 2, 3]}, "arity", ["inputs"], "[[1, 2, 3]]"),
        ("models/dense", {"inputs": [None]}, "missing_input", ["inputs", 0], "'x' is missing"),
        ("models/dense", {"inputs": {"x": None}}, "missing_input", ["inputs", "x"], "'x' is missing"),
        (
            "graph",
            {"nodes": [{"op": "Neg", "outputs": ["y"], "attr": {}}], "outputs": ["y"]},
            "unknown_field",
            ["nodes", 0, "attr"],
            "Did you mean 'attrs'",
        ),
    ],
)
def test_a_mistake_is_told_in_the_callers_own_terms(http, path, body, code, loc, words):
    problem = http.post(f"/v1/{path}", json=body).json()
    assert (problem["status"], problem["code"], problem["loc"]) == (422, code, loc)
    assert words in problem["detail"]
