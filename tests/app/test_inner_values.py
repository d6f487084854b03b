"""A request that gives a model's inner value in place of what the model would compute."""

import httpx
import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose

from app.describe import describe_model
from ops.onnx.loading import load_models
from tests.ops.graph.building import save
from tests.serving import serving

TEXT = """<ir_version: 10, opset_import: ["": 20]>
text (int64[batch, tokens] ids, float[batch, tokens, 1] mask) => (float[batch, K] y)
    <float[3, 2] table = {1, 2, 3, 4, 5, 6}, float[2] w = {1, -1}, int64[2] rows = {0, -1}> {
    embedded = Gather(table, ids)
    bent = Sin(embedded)
    twice = Add(w, w)
    masked = Mul(bent, mask)
    scaled = Mul(masked, twice)
    shape = Identity(rows)
    parts = SplitToSequence(scaled)
    whole = ConcatFromSequence <axis = 0> (parts)
    y = Reshape(whole, shape)
}"""
MASK, IDS = [[[1], [0.5]]], [[0, 2]]
EMBEDDED = np.array([[[0.5, 1], [1.5, 2]]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(onnx.parser.parse_model(TEXT), tmp_path_factory.mktemp("inner") / "text.onnx").parent


@pytest.fixture(scope="module")
def http(folder):
    with serving(models=folder, expose_internals=True) as server, httpx.Client(base_url=server.url) as client:
        yield client


def ask(http, verb="", **fields):
    return http.post(f"/v1/models/text{verb}", json=fields).json()


def test_an_inner_value_replaces_the_inputs_behind_it_and_has_derivatives(http):
    inputs = {"embedded": EMBEDDED.tolist(), "mask": MASK}
    reply = ask(http, "/gradient", inputs=inputs, wrt=["embedded"], hessian="diagonal")
    factor = np.multiply(MASK, [2, -2])
    assert reply["gradients"][0]["dtype"] == "float32"
    assert_allclose(reply["outputs"][0]["data"], (np.sin(EMBEDDED) * factor).reshape(1, 4), 1e-6)
    assert_allclose(reply["gradients"][0]["data"], np.cos(EMBEDDED) * factor, 1e-6)
    assert_allclose(reply["hessians"][0]["data"], -np.sin(EMBEDDED) * factor, 1e-6)
    assert [x["name"] for x in ask(http, "/gradient", inputs=inputs)["gradients"]] == ["mask", "embedded"]


def test_no_gradient_reaches_what_lies_behind_it(http):
    inputs = {"bent": EMBEDDED.tolist(), "mask": MASK, "ids": IDS}
    assert not np.any(ask(http, "/gradient", inputs=inputs, wrt=["table"])["gradients"][0]["data"])


def test_a_replaced_weight_reaches_what_was_computed_from_it_at_load_for_that_request_alone(http):
    inputs = {"ids": IDS, "mask": MASK}
    usual, changed, again = (ask(http, inputs=inputs | more)["outputs"][0]["data"] for more in ({}, {"w": [3, -3]}, {}))
    assert_allclose(changed, np.multiply(usual, 3), 1e-6)
    assert again == usual


def test_an_inner_value_may_decide_a_shape(http):
    for shape in ([4, 1], [2, 2]):
        assert ask(http, inputs={"ids": IDS, "mask": MASK, "shape": shape})["outputs"][0]["shape"] == shape


def test_only_the_inputs_that_the_outputs_read_are_needed(http):
    assert "outputs" in ask(http, inputs={"embedded": EMBEDDED.tolist()}, outputs=["bent"])
    assert "'mask' is missing" in ask(http, inputs={"embedded": EMBEDDED.tolist()})["detail"]


@pytest.mark.parametrize(
    ("inputs", "fields", "words"),
    [
        ({"embedded": {"dtype": "float64", "data": EMBEDDED.tolist()}}, {}, "'embedded' must be float32"),
        ({"embedded": [1, 2, 3]}, {}, "cannot broadcast"),
        ({"parts": [1]}, {}, "to be a sequence"),
        ({"ids": IDS}, {"outputs": ["parts"]}, "'parts' is a sequence"),
        ({"ids": IDS}, {"stop_gradients": ["parts"]}, "'parts' is a sequence"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(http, inputs, fields, words):
    assert words in ask(http, inputs={"mask": MASK} | inputs, **fields)["detail"]


def test_the_description_gives_dtypes_and_shapes(http):
    values = {x["name"]: (x["dtype"], x["shape"]) for x in http.get("/v1/models/text").json()["values"]}
    assert values["embedded"] == values["scaled"] == ("float32", ["batch", "tokens", 2])
    assert (values["shape"], values["parts"]) == (("int64", [2]), (None, None))


def test_hidden_values_and_outputs_cannot_be_given(folder):
    with serving(models=folder) as server, httpx.Client(base_url=server.url) as http:
        for name in ("embedded", "y", "nothing"):
            reply = ask(http, inputs={"ids": IDS, "mask": MASK, name: [1]})
            assert reply["code"] == "unknown_name"
            assert "--expose-internals" in reply["detail"]


def test_shapes_that_onnx_cannot_infer_are_found_by_trial(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 11]>
    heads (float[batch, tokens, 6] x) => (int64[2, K] y) <int64[2] split = {2, 3}, int64[1] a = {0}, int64[1] b = {2}> {
        shape = Shape(x) lead = Slice(shape, a, b) target = Concat <axis = 0> (lead, split) heads = Reshape(x, target)
        rows = Flatten <axis = 2> (heads) found = NonZero(rows) y = Identity(found) }"""
    save(onnx.parser.parse_model(text), tmp_path / "heads.onnx")
    described = describe_model(load_models(tmp_path, expose_internals=True)["heads"])
    shapes = {x["name"]: x["shape"] for x in described["values"]}
    assert (shapes["heads"], shapes["rows"]) == (["batch", "tokens", 2, 3], [None, 6])
    assert shapes["found"][1] is None  # Data decides it.
