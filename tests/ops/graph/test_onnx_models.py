"""ONNX's own evidence, loaded as models: every numeric case of the node suite, and the light models."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax

from tests.onnx_suite import assert_matches, node_cases, tensors_of
from tests.ops.graph.building import by_onnxruntime, loaded, value

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def is_numeric(case):
    """All but images, text and optimizers. `node_cases` has left out other dtypes and random draws."""
    domains = {entry.domain for entry in case.model.opset_import}
    ops = {node.op_type for node in case.model.graph.node}
    return not ("ai.onnx.preview.training" in domains or ops & {"ImageDecoder", "TfIdfVectorizer"})


def cases_named(pattern):
    cases = [case for case in node_cases() if is_numeric(case) and re.search(pattern, case.name)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


# The stored results of these two kinds are not what their graphs give, so each has a test of its own.
SMALL_LOGARITHMS = "logsoftmax_small_log_probability.*expanded(_ver18)?$"
HALF_ATTENTION = "attention_4d_causal_fp16"


@cases_named(f"^(?!.*({SMALL_LOGARITHMS}|{HALF_ATTENTION}))")
def test_case_of_the_node_suite(case):
    function = loaded(case.model)
    for inputs, expected in case.data_sets:
        assert_matches([*function.run(tensors_of(inputs)).values()], tensors_of(expected), case)


@cases_named(SMALL_LOGARITHMS)
def test_expanded_log_softmax_rounds_as_onnxs_own_evaluator_does(case):
    """The graph takes log(1 + ε) where 1 + ε rounds to 1. The stored result is that of the op, which keeps ε."""
    ((inputs, (stored,)),) = case.data_sets
    expected = ReferenceEvaluator(case.model).run(None, {"x": inputs[0]})
    assert not np.allclose(expected[0], stored, case.rtol, case.atol)
    assert_matches([*loaded(case.model).run(inputs).values()], expected, case)


@cases_named(HALF_ATTENTION)
def test_float16_attention_is_as_near_the_truth_as_the_stored_result(case):
    """The stored result sums in float16 inside Softmax, and the suite's tolerance is one unit in the last place."""
    ((inputs, (stored,)),) = case.data_sets
    query, key, values = (x.astype(np.float64) for x in inputs)
    scores = query @ key.swapaxes(2, 3) / np.sqrt(key.shape[3])
    truth = softmax(np.where(np.tri(*scores.shape[2:]), scores, -np.inf), axis=3) @ values
    (result,) = loaded(case.model).run(inputs).values()
    assert np.abs(result - truth).max() <= np.abs(stored - truth).max()
    assert np.abs(result - truth).mean() <= np.abs(stored - truth).mean()


@pytest.mark.parametrize(
    "name",
    "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512".split(),  # noqa: SIM905
)
def test_light_model(name):
    """All weights of a light model are equal, so all its logits are, and its stored output shows only that.

    They are also so large that the last bit of one decides a Softmax. So the logits are compared with onnxruntime's.
    """
    proto = onnx.load(LIGHT / f"light_{name}.onnx")
    last = proto.graph.node[-1]
    if last.op_type == "Softmax":
        proto.graph.output.append(value(last.input[0]))
    function = loaded(proto)
    ((input_name, shape),) = ((name, function.graph.declared[name].shape) for name in function.graph.inputs)
    image = {input_name: (np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)).astype(np.float32)}
    output, *logits = function.run(image).values()
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
    if logits:
        np.testing.assert_allclose(logits[0], by_onnxruntime(proto, image)[1], 1e-4, strict=True)
        if np.ptp(logits[0]):
            expected = softmax(logits[0])
    np.testing.assert_allclose(output, expected, 2e-3, 1e-7, strict=True)
