"""What every op gets from its declaration."""

import os

import onnx.defs
import pytest

from ops.core.registry import all_ops
from ops.core.sample import Draw
from ops.testing.checks import CHECKS
from opserve.dtypes import BY_NAME, BY_ONNX_NUMBER

SEED = int(os.environ.get("CHECK_SEED", "0"))
ONNX_TYPES = {
    f"tensor({ {'float32': 'float', 'float64': 'double'}.get(name, name) })": d for name, d in BY_NAME.items()
}
# Attributes that only hold values of types which opserve does not have.
FOREIGN_ATTRS = {"value_string", "value_strings", "sparse_value"}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("op", all_ops(), ids=repr)
def test_generic_check(op, check):
    CHECKS[check](op, Draw(SEED))


@pytest.mark.parametrize("op", all_ops(), ids=repr)
def test_everything_is_documented(op):
    assert op.summary != op.name
    assert [part.name for part in (*op.inputs, *op.outputs, *op.attrs.values()) if not part.doc] == []


@pytest.mark.parametrize("op", [op for op in all_ops() if op.onnx], ids=repr)
def test_schema_covers_onnx(op):
    schema = onnx.defs.get_schema(op.name, 29)
    for ours, theirs in ((op.inputs, schema.inputs), (op.outputs, schema.outputs)):
        # Variadic ports are numbered from their stem, so Max's `data_0` is the first of `data`.
        assert [port.name for port in ours] == [port.name.removesuffix("_0") for port in theirs]
        for port, formal in zip(ours, theirs, strict=True):
            assert (port.optional, port.variadic) == (int(formal.option) == 1, int(formal.option) == 2)
            assert {ONNX_TYPES[name] for name in formal.types if name in ONNX_TYPES} <= port.dtypes
    assert set(op.attrs) == set(schema.attributes) - FOREIGN_ATTRS
    for name, attribute in op.attrs.items():
        assert attribute.required == schema.attributes[name].required
        if schema.attributes[name].default_value.name:
            default = onnx.helper.get_attribute_value(schema.attributes[name].default_value)
            if attribute.kind == "dtype":
                assert attribute.default == BY_ONNX_NUMBER[default]
            elif attribute.kind == "strings":
                assert attribute.default == tuple(text.decode() for text in default)
            else:
                assert attribute.default == (default.decode() if isinstance(default, bytes) else pytest.approx(default))


def test_every_gradient_op_of_the_library_says_so():
    assert [op for op in all_ops() if op.is_gradient and op.gradient_of is None] == []
