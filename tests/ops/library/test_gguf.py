"""Random bytes in every GGUF format, against ONNX's own evaluator."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from ops import OpError
from ops.inprocess import run
from tests.ops.graph.building import model, node, value

FORMATS = re.findall(r"\| (gguf:\w+) \| \w+ \| (\d+) \| (\d+) \|", onnx.defs.get_schema("DequantizePacked").doc)


@pytest.mark.parametrize(("name", "elements", "size"), FORMATS)
def test_format(name, elements, size):
    x = np.random.default_rng(0).integers(0, 256, 300 * int(size), np.uint8)
    attrs = {"format": name, "shape": [100, 3 * int(elements)]}
    if re.match("gguf:iq[123]", name):
        with pytest.raises(OpError, match="has no format"):
            run("DequantizePacked", x, **attrs)
        return
    proto = model([node("DequantizePacked", "x", "y", **attrs)], [value("x", np.uint8)], ["y"], opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, {"x": x})
    np.testing.assert_array_equal(run("DequantizePacked", x, **attrs)[0], expected, strict=True)
