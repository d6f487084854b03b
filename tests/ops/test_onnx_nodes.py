"""ONNX's own node suite, read from the installed package: each single-node case of our ops at their newest opset."""

import numpy as np
import onnx
import pytest

from ops.core.registry import find_exact
from ops.inprocess import run
from tests.onnx_suite import assert_matches, node_cases, tensors_of


def is_ours(case):
    (node, *others) = case.model.graph.node
    op = find_exact(node.op_type)
    if others or node.domain or op is None or not op.onnx:
        return False
    return case.model.opset_import[0].version >= onnx.defs.get_schema(node.op_type, 29).since_version


def attribute_value(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


@pytest.mark.parametrize(
    "case", [*filter(is_ours, node_cases())], ids=lambda case: f"{case.model.graph.node[0].op_type}-{case.name}"
)
def test_case(case):
    (node,) = case.model.graph.node
    attrs = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    for inputs, expected in case.data_sets:
        named = dict(zip([value.name for value in case.model.graph.input], tensors_of(inputs), strict=True))
        arrays = [named[name] if name else None for name in node.input]
        results = run(node.op_type, *arrays, output_count=len(node.output), **attrs)
        named_results = [np.asarray(result) for name, result in zip(node.output, results, strict=True) if name]
        assert_matches(named_results, tensors_of(expected), case)
