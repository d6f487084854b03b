"""The cases of ONNX's node suite whose tensors all have our dtypes."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from opserve.dtypes import BFLOAT16, BY_ONNX_NUMBER, FLOATS


@functools.cache
def node_cases():
    np.random.seed(0)  # The suite draws its inputs when it is imported.
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if all(
            value.type.tensor_type.elem_type in BY_ONNX_NUMBER
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
        and not draws(case)
    ]


def tensors_of(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def draws(case):
    """Whether the stored result is a draw, which no other generator repeats."""
    inputs = tensors_of(case.data_sets[0][0])
    return any(
        re.match("Random|Bernoulli|Multinomial", node.op_type)
        or (node.op_type == "Dropout" and len(inputs) == 3 and inputs[2] and inputs[1] != 0)
        for node in case.model.graph.node
    )


def assert_matches(results, expected, case):
    """With the suite's own tolerances, as its runner applies them."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype in FLOATS:
            rtol = max(case.rtol, 2**-6) if wanted.dtype == BFLOAT16 else case.rtol
            np.testing.assert_allclose(result.astype(np.float64), wanted.astype(np.float64), rtol, case.atol)
        else:
            np.testing.assert_array_equal(result, wanted)
