"""A loaded model as a node of a graph."""

import signal

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from opserve import Client, InvalidRequestError, LimitError, Spec, node
from tests.serving import serving, wait_until

HEAD = '<ir_version: 8, opset_import: ["" : 17]>'
MODELS = {
    "scaled": "g (double[n] x) => (double[n] y) <double factor = {FACTOR}> {y = Mul(x, factor)}",
    "pair": "g (double[n] a, double[n] b) => (double[n] u, double[n] v) {u = Mul(a, b) inner = Sin(u) v = Neg(inner)}",
    "picks": "g (double[n] x, int64[k] at) => (double[k] y) {[private] y = Gather(x, at)}",
    "half": "g (float16[n, 2] x) => (float16[n, 2] y) {y = MatMul(x, w)}",
}
X = np.array([0.5, -1.0, 2.0])


def model(name, inputs, outputs):
    return {"model": name, "inputs": inputs.split(), "outputs": outputs.split()}


def save(folder, name, factor=3):
    parsed = onnx.parser.parse_model(HEAD + MODELS[name].replace("FACTOR", str(factor)))
    if name == "half":
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.float16([[1, 2], [3, 4]]), "w"))
    onnx.save(parsed, folder / f"{name}.onnx")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in MODELS:
        save(folder, name)
    with serving(models=folder, max_nodes=30) as server, Client(server.url) as client:
        yield client, server, folder


@pytest.fixture
def client(service):
    return service[0]


def test_derivatives_pass_through_models_in_any_order_and_used_twice(client):
    nodes = [model("pair", "s x", "u v"), model("scaled", "x", "once"), model("scaled", "once", "s")]
    result = client.graph(nodes, "v").hessian(x=X, hessian="diagonal")
    u = 9 * X**2
    assert_allclose(result.outputs["v"], -np.sin(u))
    assert_allclose(result.gradients["x"], -np.cos(u) * 18 * X)
    assert_allclose(result.hessians["x"], np.sin(u) * (18 * X) ** 2 - 18 * np.cos(u))
    assert sorted(result.outputs.models) == ["pair", "scaled"]


def test_it_costs_what_the_model_costs(client):
    x = Spec("float16", (100, 2))
    assert client.graph([model("half", "x", "y")]).plan(x=x, wrt="x").cost == client.model("half").plan(x, wrt="x").cost


def test_bare_numbers_take_the_models_dtype(client):
    y = client.graph([model("half", "x", "h"), model("half", "h", "y")])(x=[[1, 1]])
    assert (y.dtype, y.tolist()) == (np.float16, [[22, 32]])


def test_the_inside_stays_hidden(client):
    graph = client.graph([model("pair", "a b", "first second"), model("scaled", "second", "y")])
    for name in ("inner", "factor", "u"):
        for field in ("outputs", "wrt", "stop_gradients"):
            with pytest.raises(InvalidRequestError) as refusal:
                graph.gradient(a=X, b=X, **{field: name})
            assert refusal.value.code == "unknown_name"
    assert not graph.gradient(a=X, b=X, wrt="first").gradients["first"].any()
    with pytest.raises(InvalidRequestError, match=r"Node 0 \(model 'picks'\)") as refusal:
        client.graph([model("picks", "x at", "y")])(x=X, at=[7])
    assert "private" not in refusal.value.detail
    assert refusal.value.loc == ("nodes", 0)


@pytest.mark.parametrize(
    ("written", "x", "words", "loc"),
    [
        (model("scale", "x", "y"), X, "Did you mean 'scaled'", ("model",)),
        (model("scaled", "x x", "y"), X, "takes 1 input", ("inputs",)),
        (model("scaled", "x", "y z"), X, "gives 1 output", ("outputs",)),
        (model("scaled", "x", "y"), np.float32(X), "'x' as float64", ("inputs", 0)),
        (model("scaled", "x", "y"), X[None], r"shape \[n\]", ("inputs", 0)),
        (model("scaled", "x", "y") | {"op": "Neg"}, X, "has no op", ("op",)),
        (model("scaled", "x", "y") | {"attrs": {"k": 1}}, X, "has no attrs", ("attrs",)),
        ({"inputs": ["x"], "outputs": ["y"]}, X, "'op' is missing", ("op",)),
    ],
)
def test_a_wrong_node_is_named(client, written, x, words, loc):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        client.graph([written])(x=x)
    assert refusal.value.loc == ("nodes", 0, *loc)


def test_a_models_nodes_count_towards_the_limit(client):
    with pytest.raises(LimitError, match="OPSERVE_MAX_NODES"):
        client.graph([model("pair", "x x", "x")] * 8)(x=X)


def test_after_a_reload_the_new_model_answers_and_says_so(service):
    client, server, folder = service
    graph = client.graph([model("scaled", "x", "h"), node("Neg", "h", "y")])

    def answers(factor):
        described = client.model("scaled").describe()
        for _ in range(4):
            outputs = graph.run(x=X)
            assert_allclose(outputs["y"], -factor * X)
            assert outputs.models == {"scaled": {"model_version": "1", "model_revision": described["revision"]}}
        return described["revision"]

    old = answers(3)
    save(folder, "scaled", 5)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: client.model("scaled").describe()["revision"] != old)
    answers(5)


def test_a_function_is_traced_again_for_a_model_that_has_changed_its_shape(service):
    client, server, folder = service

    def serve(copies):
        text = f"g (double[n] x) => (double[m] y) {{y = Concat<axis = 0>({', '.join('x' * copies)})}}"
        onnx.save(onnx.parser.parse_model(HEAD + text), folder / "copies.onnx")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "copies" in str(client.models()) and client.model("copies")(X).size == 3 * copies)

    last = client.trace(lambda x: (y := client.model("copies")(x)).sum() / len(y) + y[-1])
    for copies in (2, 3, 1):
        serve(copies)
        assert_allclose(last(X), X.mean() + X[-1])
