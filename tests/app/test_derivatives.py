"""Tangents, Hessians and their fields through each interface, against the derivatives of `dense` worked out by hand."""

import asyncio
import base64
import json
import pickle

import httpx
import msgspec
import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_allclose
from openapi_schema_validator import validate
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from opserve import ArgumentError, AsyncClient, Client, Spec, node
from opserve.wire import read_tensor
from tests.calling import MSGPACK, tensor
from tests.serving import serving

W = np.arange(1, 7).reshape(3, 2) / 10
X, V = np.float32([[0.5, -1, 2], [1, 0.25, -3]]), np.float32([[1, 2, -1], [0.5, 0, 3]])
DY = np.float32([[1, -2], [3, 0.5]])
Y = np.tanh(X @ W)
SLOPE, BEND = 1 - Y**2, -2 * Y * (1 - Y**2)
JACOBIANS = np.einsum("nk,ik->nki", SLOPE, W)
HESSIANS = np.einsum("nk,ik,jk->nij", DY * BEND, W, W)
JVP, VJP, HVP = SLOPE * (V @ W), (DY * SLOPE) @ W.T, np.einsum("nij,nj->ni", HESSIANS, V)

VALUE, GRADIENT = {"outputs": {"y": Y}}, {"outputs": {"y": Y}, "gradients": {"x": VJP}}
SEEDED = {"output_grads": {"y": DY}}
QUESTIONS = {
    "jvp": ("", {"tangents": {"x": V}}, VALUE | {"tangents": {"y": JVP}}),
    "by position": ("", {"tangents": [V]}, VALUE | {"tangents": {"y": JVP}}),
    "stacked jvp": ("", {"tangents": [np.stack([V, -V])], "stacked": True}, VALUE | {"tangents": {"y": [JVP, -JVP]}}),
    "hvp": (
        "/gradient",
        SEEDED | {"tangents": {"x": V}},
        GRADIENT | {"tangents": {"y": JVP}, "gradient_tangents": {"x": HVP}},
    ),
    "stacked vjp": (
        "/gradient",
        {"output_grads": {"y": np.stack([DY, 2 * DY])}, "stacked": True},
        VALUE | {"gradients": {"x": [VJP, 2 * VJP]}},
    ),
    "full": (
        "/gradient",
        SEEDED | {"hessian": "full"},
        GRADIENT | {"hessians": {"x": np.einsum("nij,nm->nimj", HESSIANS, np.eye(2))}},
    ),
    "diagonal": (
        "/gradient",
        SEEDED | {"hessian": "diagonal"},
        GRADIENT | {"hessians": {"x": np.einsum("nii->ni", HESSIANS)}},
    ),
    "laplacians": (
        "/gradient",
        SEEDED | {"hessian": "trace", "per_sample": True},
        GRADIENT | {"hessians": {"x": np.einsum("nii->n", HESSIANS)}},
    ),
    "jacobians": ("/gradient", {"jacobian": True, "per_sample": True}, VALUE | {"gradients": {"x": JACOBIANS}}),
}
questions = pytest.mark.parametrize(("verb", "fields", "expected"), QUESTIONS.values(), ids=QUESTIONS)
CUBE = [node("Mul", ["x", "x"], "h"), node("Mul", ["h", "x"], "y")]
WRITERS = {
    "numbers": lambda x: {"dtype": x.dtype.name, "data": x.tolist()},
    "bare": lambda x: x.tolist(),
    "base64": lambda x: tensor(x) | {"data": base64.b64encode(x.tobytes()).decode()},
    "msgpack": tensor,
}


def post(http, path, message, form="numbers"):
    if form != "msgpack":
        return http.post(path, content=json.dumps(message, default=WRITERS[form])).json()
    reply = http.post(path, content=msgspec.msgpack.encode(message, enc_hook=tensor), headers=MSGPACK)
    return msgspec.msgpack.decode(reply.raise_for_status().content)


def results_of(answer):
    return {field: tensors for field, tensors in answer.items() if not field.startswith("model_")}


def arrays_of(answer):
    assert "detail" not in answer, answer
    return {field: {x["name"]: read_tensor(x) for x in tensors} for field, tensors in results_of(answer).items()}


def flat(fields):
    return {(field, name): x for field, named in fields.items() for name, x in named.items()}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, array in found.items():
        assert array.shape == np.shape(expected[key]), key
        assert_allclose(array, expected[key], 1e-5, 1e-6, err_msg=str(key))


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as opened:
        yield opened


@questions
@pytest.mark.parametrize("form", WRITERS)
def test_a_model_answers_in_every_format(http, form, verb, fields, expected):
    answer = post(http, f"/v1/models/dense{verb}", {"inputs": {"x": X}, **fields}, form)
    assert list(results_of(answer)) == list(expected)
    assert_same(flat(arrays_of(answer)), flat(expected))


@questions
def test_a_graph_answers_and_a_plan_prices_the_same(http, verb, fields, expected):
    nodes = [node("MatMul", ["x", "w"], "h"), node("Tanh", "h", "y")]
    message = {"inputs": {"x": X, "w": np.float32(W)}, "nodes": nodes, "outputs": ["y"]}
    asked = message | fields | ({"wrt": ["x"]} if verb else {})
    assert_same(flat(arrays_of(post(http, f"/v1/graph{verb}", asked))), flat(expected))
    specs = json.dumps(asked, default=lambda x: {"dtype": "float32", "shape": x.shape})
    plan = http.post("/v1/graph/plan", content=specs).json()
    shapes = {(field, x["name"]): tuple(x["shape"]) for field in expected for x in plan.pop(field)}
    assert shapes == {key: np.shape(x) for key, x in flat(expected).items()}
    assert list(plan) == ["cost", "memory", "work"]
    assert plan["cost"]["flops"] > post(http, "/v1/graph/plan", message)["cost"]["flops"]


def test_an_op_gives_every_pair_of_its_inputs(http):
    found = arrays_of(post(http, "/v1/ops/Mul/gradient", {"inputs": [[1, 2], 3], "hessian": "full"}))["hessians"]
    assert_same(found, {"A,A": np.zeros((2, 2)), "A,B": [1, 1], "B,A": [1, 1], "B,B": 0})
    moved = arrays_of(post(http, "/v1/ops/Mul", {"inputs": [[1, 2], 3], "tangents": [None, 10]}))
    assert_same(moved["tangents"], {"C": [10, 20]})


@pytest.mark.parametrize("form", ["base64", "msgpack"])
def test_a_remembered_layout_is_not_taken_for_another_question(http, form):
    """The bodies of a turn have one length, and differ only in which tensor or name stands where."""
    for a, b, u, v in np.random.default_rng(0).standard_normal((8, 4, 5)):
        inputs = {"inputs": {"A": a, "B": b}}
        for fields, seed, da, db in [
            ({"tangents": {"A": u}, "output_grads": {"C": v}}, v, u, 0),
            ({"tangents": {"B": u}, "output_grads": {"C": v}}, v, 0, u),
            ({"output_grads": {"C": u}, "tangents": {"A": v}}, u, v, 0),
        ]:
            found = arrays_of(post(http, "/v1/ops/Mul/gradient", fields | inputs, form))
            assert_same(found["gradients"], {"A": seed * b, "B": seed * a})
            assert_same(found["tangents"], {"C": da * b + a * db})
            assert_same(found["gradient_tangents"], {"A": seed * db, "B": seed * da})
        for stopped, slope in (("h", a**2), ("y", 0 * a)):
            message = {"inputs": {"x": a}, "nodes": CUBE, "outputs": ["y"], "stop_gradients": [stopped]}
            found = arrays_of(post(http, "/v1/graph", message | {"tangents": [u]}, form))
            assert_same(found["tangents"], {"y": slope * u})


def test_a_models_inner_values_are_stopped_only_if_exposed(http, models_folder):
    message = {"inputs": [X], "stop_gradients": ["hidden"]}
    assert "--expose-internals" in post(http, "/v1/models/dense/gradient", message)["detail"]
    with serving("--expose-internals", models=models_folder) as server, httpx.Client(base_url=server.url) as exposed:
        assert_same(arrays_of(post(exposed, "/v1/models/dense/gradient", message))["gradients"], {"x": 0 * X})


ONE = {"inputs": [[1, 2]]}
MIXED = {"inputs": {"x": X}, "nodes": [node("CumSum", ["x", "axis"], "y") | {"name": "mix"}], "outputs": ["y"]}
MIXED["inputs"]["axis"] = 0


@pytest.mark.parametrize(
    ("path", "message", "loc", "reason"),
    [
        ("ops/Exp", ONE | {"tangents": [[1]]}, ["tangents", 0], "must have its shape, [2], but it has [1]"),
        ("ops/Exp", ONE | {"tangents": [np.float32([1, 2])]}, ["tangents", 0], "float64, but it has float32"),
        ("ops/Exp", ONE | {"tangents": {"x": [1, 2]}}, ["tangents", "x"], "no input or value 'x'"),
        ("ops/Exp", ONE | {"tangents": [None, [1, 2]]}, ["tangents", 1], "no input at position 1"),
        ("ops/Exp", ONE | {"tangents": [1, 2]}, ["tangents", 1], "no input at position 1"),
        ("ops/Exp", ONE | {"tangents": np.ones(2)}, ["tangents"], "put this one in a list"),
        ("ops/Exp", ONE | {"tangents": [[1, 2]], "stacked": True}, ["tangents", 0], "after a first axis"),
        ("ops/Neg", {"inputs": [np.arange(2)], "tangents": [[1, 2]]}, ["tangents", 0], "int64, not a float"),
        ("ops/Exp", ONE | {"stacked": True}, ["stacked"], "needs tangents or output_grads"),
        ("ops/Exp", ONE | {"hessian": "full"}, ["hessian"], "request to /gradient"),
        ("ops/Exp/gradient", ONE | {"hessian": True}, ["hessian"], "'full', 'diagonal' or 'trace'"),
        ("ops/Exp/gradient", ONE | {"per_sample": True}, ["per_sample"], "needs jacobian or hessian"),
        ("ops/Exp/plan", ONE | {"per_sample": True}, ["per_sample"], "needs jacobian or hessian"),
        ("ops/Exp/gradient", ONE | {"jacobian": True, "hessian": "full"}, ["jacobian"], "not both"),
        ("ops/Exp/gradient", ONE | {"jacobian": True, "tangents": [[1, 2]]}, ["jacobian"], "not both"),
        ("ops/Exp/gradient", ONE | {"stop_gradients": ["input"]}, ["stop_gradients"], "graphs and models"),
        ("graph/gradient", MIXED | {"stop_gradients": ["z"]}, ["stop_gradients", 0], "no input or value 'z'"),
        ("graph/gradient", MIXED | {"jacobian": True, "per_sample": True}, ["nodes", 0], "'mix' (CumSum)"),
        (
            "ops/Mul/gradient",
            {"inputs": [X, [1, 2, 3]], "hessian": "trace", "per_sample": True},
            ["per_sample"],
            "axis 0 of 'B'",
        ),
    ],
)
def test_a_refusal_says_why(http, path, message, loc, reason):
    problem = post(http, f"/v1/{path}", message)
    assert (problem["status"], problem["loc"]) == (422, loc)
    assert reason in problem["detail"]


def test_a_hessian_past_the_limits_is_priced_and_refused(http):
    message = {"inputs": [np.ones(100_000)], "hessian": "full"}
    assert post(http, "/v1/ops/Exp/plan", message, "msgpack")["memory"] >= 8 * 100_000**2
    assert post(http, "/v1/ops/Exp/gradient", message, "base64")["code"] == "memory_limit"


@questions
def test_openapi_describes_the_request_and_the_reply(http, verb, fields, expected):
    components = http.get("/openapi.json").json()["components"]
    name, message = "Gradient" if verb else "Run", {"inputs": {"x": X}, **fields}
    answer = post(http, f"/v1/models/dense{verb}", message)
    for schema, instance in ((f"ModelDense{name}Request", message), (f"{name}Reply", answer)):
        assert instance.keys() <= components["schemas"][schema]["properties"].keys()
        written = json.loads(json.dumps(instance, default=WRITERS["numbers"]))
        validate(written, components["schemas"][schema] | {"components": components})


@questions
def test_the_client_takes_each_field(client, verb, fields, expected):
    dense = client.model("dense")
    result = dense.gradient(x=X, **fields) if verb else dense.jvp(x=X, **fields)
    assert_same(flat(pickle.loads(pickle.dumps(result)).fields()), flat(expected))
    plan = dense.plan(x=Spec("float32", X.shape), **fields)
    assert all(getattr(plan, field)[name].shape == np.shape(x) for (field, name), x in flat(expected).items())


def test_the_clients_verbs_blocking_and_async(client, server):
    def ask(client):
        dense = client.model("dense")
        return [
            dense.jvp(X, tangents=V),
            dense.hvp(X, tangents=V, output_grads=DY),
            dense.jacobian(X, per_sample=True),
            dense.hessian(X, output_grads=DY),
            dense.hessian(X, output_grads=DY, hessian="trace", per_sample=True),
        ]

    async def awaited():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(*ask(client))

    for results in (ask(client), asyncio.run(awaited())):
        for result, name in zip(results, ("jvp", "hvp", "jacobians", "full", "laplacians"), strict=True):
            assert_same(flat(result.fields()), flat(QUESTIONS[name][2]))
    outputs, gradients = client.graph(CUBE).gradient(x=3, stop_gradients="h")
    assert (outputs, gradients) == ({"y": 27}, {"x": 9})
    with pytest.raises(ArgumentError, match="no direction"):
        client.model("dense").jvp(X, tangents={})


class TestInferenceProtocol:
    @pytest.fixture
    def infer(self, server):
        def infer(model, tensors, outputs=None, binary=True, **parameters):
            inputs = [
                triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
                for name, x in tensors.items()
            ]
            asked = outputs and [triton.InferRequestedOutput(name, binary) for name in outputs]
            reply = client.infer(model, inputs, outputs=asked, parameters=parameters)
            return {y["name"]: reply.as_numpy(y["name"]) for y in reply.get_response()["outputs"]}

        with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
            yield infer

    @questions
    @pytest.mark.parametrize("binary", [True, False])
    def test_all_results_and_each_alone(self, infer, binary, verb, fields, expected):
        parameters, tensors = dict(fields), {"x": X}
        if tangents := parameters.pop("tangents", None):
            tensors["x_tangent"] = tangents[0 if isinstance(tangents, list) else "x"]
        if seeds := parameters.pop("output_grads", None):
            tensors["y_grad"] = seeds["y"]
        ends = {"gradients": "_grad", "tangents": "_tangent", "gradient_tangents": "_grad_tangent"}
        ends |= {"outputs": "", "hessians": "_hessian"}
        named = {name + ends[field]: x for (field, name), x in flat(expected).items()}
        model = "dense" + verb.replace("/", ".")
        assert_same(infer(model, tensors, None, binary, **parameters), named)
        for name, array in named.items():
            assert_same(infer(model, tensors, [name], binary, **parameters), {name: array})

    def test_an_op_takes_attributes_beside_the_fields(self, infer):
        tensors = {"X": np.array([-1.0, 1.0]), "X_tangent": np.eye(2)}
        assert_same(
            infer("LeakyRelu", tensors, ["Y_tangent"], alpha=0.5, stacked=True), {"Y_tangent": np.diag([0.5, 1])}
        )
        pair = {"A": np.ones(2), "B": np.ones(2)}
        for name, block in (("A,B_hessian", np.eye(2)), ("A,A_hessian", np.zeros((2, 2)))):
            assert_same(infer("Mul.gradient", pair, [name], hessian="full"), {name: block})
        assert_same(infer("dense.gradient", {"x": X}, ["x_grad"], stop_gradients='["y"]'), {"x_grad": 0 * X})

    @pytest.mark.parametrize(
        ("model", "more", "parameters", "reason"),
        [
            ("dense", {}, {"hessian": "full"}, r"'dense.gradient'. \(at parameters.hessian\)"),
            ("dense", {"x_tangent": V[:1]}, {}, r"its shape.*\(at inputs.x_tangent\)"),
            ("dense.gradient", {}, {"per_sample": True}, r"needs jacobian or hessian. \(at parameters.per_sample\)"),
            ("dense.gradient", {}, {"stop_gradients": "y"}, "JSON text"),
        ],
    )
    def test_a_refusal_is_in_the_protocols_words(self, infer, model, more, parameters, reason):
        with pytest.raises(InferenceServerException, match=reason):
            infer(model, {"x": X} | more, **parameters)
