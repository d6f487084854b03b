"""From floats to integers and back, by a scale and a zero point."""

from typing import Any

import numpy as np

from ops import (
    GO,
    Array,
    Draw,
    DType,
    Expression,
    Lazy,
    Node,
    Sample,
    Shape,
    Spec,
    Symbol,
    Tensor,
    Values,
    composite,
    require,
)
from ops.core.declare import unlisted, unlisted_composite, unlisted_pointwise
from ops.core.gradient import STEP, reshaped
from ops.formula import formula
from ops.graph.twins import PAIR
from ops.library.quantization.formats import CODES, INT8, INTEGER_FORMATS, NARROW, UINT8, Format, format_of
from ops.library.shape.arguments import LARGE_TOKENS
from opserve.dtypes import BY_ONNX_NUMBER, FLOAT32, FLOAT64, FLOATS, INT32

_GRANULARITY_DOC = """
axis: The axis along which the scale varies, unless there is only one.
block_size: If not 0, the scale has the input's rank, and each of its elements serves this many along `axis`.
"""


def _within_range(ratio: Values, zero: Values, *, low: float, high: float, clips: bool) -> Values:
    """Quantizers fold a Relu into a range that starts at 0, so there nothing below 0 counts as inside."""
    code = np.rint(ratio) + zero
    inside = (code >= low) & (code <= high) & ((ratio >= 0) | (zero > low))
    return inside.astype(ratio.dtype) if clips else 1


@formula(slope=[_within_range, None])
def _codes(ratio: Values, zero: Values, *, low: float, high: float, clips: bool) -> Values:
    code = np.rint(ratio) + zero
    return np.where(code > high, high, np.where(code >= low, code, low))


def _to_narrow_float(x: Array, *, number: int, out: Array) -> None:
    out[...] = x.astype(NARROW[number].native)


_ROUND = unlisted_pointwise("RoundToCodes(ratio, zero) -> Y", _codes, broadcast=True, flops=4)
_ROUND_TO_FLOAT = unlisted_pointwise("RoundToNarrowFloat(X) -> Y", _to_narrow_float, gradient=GO(0))


def quantized(ratio: Lazy, zero: Expression, to: Format, clips: bool = True) -> Lazy:
    """The nearest integers to `ratio`, moved by `zero` into the format's range, with their twin."""
    low, high = to.limits
    twin = Node(_ROUND, ratio, zero, low=low, high=high, clips=clips)
    return Node(PAIR, Node("Cast", twin, to=to.held_as), twin)


def _check_granularity(x: Tensor, scale: Tensor, zero: Tensor | None, prefix: str, axis: int, block_size: int) -> None:
    name, point = f"{prefix}_scale", f"{prefix}_zero_point"
    require(block_size >= 0, "block_size", "needs a block_size of 0 or more.")
    if zero is not None and not zero.size == scale.size == 1:
        require(zero.shape == scale.shape, point, f"needs {point} to have the shape of {name}, {list(scale.shape)}.")
    if scale.size == 1 and scale.ndim <= max(x.ndim, 1):
        return
    require(-x.ndim <= axis < x.ndim, "axis", f"needs an axis of x, which has {x.ndim}, but got {axis}.")
    expected = [x.shape[axis]]
    if block_size:
        expected = list(x.shape)
        expected[axis] = -(-x.shape[axis] // block_size)
    message = f"needs {name} to be one number or to have the shape {expected}, but it has {list(scale.shape)}."
    require(list(scale.shape) == expected, name, message)


def _spread(parameter: Symbol, dtype: DType, x: Symbol, axis: int, block_size: int) -> Lazy:
    """A scale or a zero point as floats that broadcast against `x`."""
    floats = parameter if parameter.dtype == dtype else Node("Cast", parameter, to=dtype)
    if parameter.size == 1:
        return reshaped(floats, ()) if parameter.ndim else floats
    if block_size:
        return Node("Gather", floats, Node("Range", np.array(0), x.shape[axis], 1) / block_size, axis=axis)
    return reshaped(floats, parameter.shape + (1,) * (x.ndim - 1 - axis % x.ndim))


def _target(zero: Tensor | Symbol | None, output_dtype: int) -> Format:
    if not output_dtype:
        return format_of(UINT8 if zero is None else zero.dtype)
    require(
        output_dtype in INTEGER_FORMATS,
        "output_dtype",
        "needs output_dtype to be ONNX's number of an integer type of at most 16 bits.",
    )
    target = INTEGER_FORMATS[output_dtype]
    message = f"needs y_zero_point to be {target.held_as.name}, as output_dtype says."
    require(zero is None or zero.dtype == target.held_as, "y_zero_point", message, "dtype_mismatch")
    return target


def _float_named(number: int, at: str) -> DType:
    require(BY_ONNX_NUMBER.get(number) in FLOATS, at, f"needs {at} to be 0 or ONNX's number of a float type.")
    return BY_ONNX_NUMBER[number]


def _quantized_shape(x: Spec, scale: Spec, zero: Spec | None, **attrs: Any) -> Shape:
    _check_granularity(x, scale, zero, "y", attrs["axis"], attrs["block_size"])
    _float_named(attrs["precision"] or 1, "precision")
    return x.shape


def _ratio_and_offset(
    x: Symbol, scale: Symbol, zero: Symbol | None, axis: int, block_size: int, precision: int
) -> tuple[Lazy, Expression]:
    dtype = FLOAT64 if FLOAT64 in (x.dtype, scale.dtype) else FLOAT32
    ratio = (x if x.dtype == dtype else Node("Cast", x, to=dtype)) / _spread(scale, dtype, x, axis, block_size)
    if precision:
        ratio = Node("Cast", Node("Cast", ratio, to=precision), to=dtype)
    return ratio, 0 if zero is None else _spread(zero, dtype, x, axis, block_size)


def _draw_parameters(draw: Draw) -> tuple[Shape, Array, Array | None, dict[str, int]]:
    shape = draw.shape(1, 3)
    axis, block = draw.axis(len(shape)), draw.integer(1, 3)
    blocks = tuple(-(-size // block) if k == axis % len(shape) else size for k, size in enumerate(shape))
    own, attrs = draw.choice(((), {}), ((shape[axis],), {"axis": axis}), (blocks, {"axis": axis, "block_size": block}))
    zero = draw.integers(own, 0, 9).astype(INT8) if draw.flag() else None
    return shape, 2.0 ** draw.integers(own, -5, 0), zero, attrs


def _quantize_samples(draw: Draw) -> Sample:
    shape, scale, zero, attrs = _draw_parameters(draw)
    return Sample(draw.floats(shape), scale, zero, **attrs)


@composite(
    "QuantizeLinear(x: T1, y_scale: T2, y_zero_point?: T3) -> y: T3",
    doc=f"""x / y_scale, rounded to the nearest even integer, plus y_zero_point, and clipped to the type's range.

In a graph, derivatives pass through as if nothing were rounded, and are 0 where x is clipped.

y_scale: The distance between neighbouring values: one number, one for each index of `axis`, or one for each block.
y_zero_point: The integer that stands for 0, with the shape of y_scale. By default a uint8 0.
output_dtype: ONNX's number for the result's type, or 0 for that of y_zero_point. An integer of 2 or 4 bits is given
    as a byte.
precision: ONNX's number for a float type to which the quotient is rounded first. With 0 it has at least float32's.
saturate: Concerns only ONNX's 8-bit floats, which exist only inside models.{_GRANULARITY_DOC}""",
    types={"T1": FLOATS | {INT32}, "T2": FLOATS | {INT32}, "T3": CODES},
    validate=lambda x, scale, zero, *, output_dtype: _target(zero, output_dtype),
    onnx=True,
    shape=_quantized_shape,
    dtype=lambda x, scale, zero, *, output_dtype: _target(zero, output_dtype).held_as,
    no_gradient=["y_zero_point"],
    example=Sample([-1.0, 0.26, 100.0], 0.25, np.int8(1)),
    samples=_quantize_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TOKENS), 1 / 64, np.uint8(128)),
)
def quantize_linear(
    x: Symbol,
    scale: Symbol,
    zero: Symbol | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Expression:
    return quantized(*_ratio_and_offset(x, scale, zero, axis, block_size, precision), _target(zero, output_dtype))


def _quantize_to_float(
    x: Symbol,
    scale: Symbol,
    zero: Symbol | None,
    *,
    output_dtype: int,
    axis: int = 1,
    block_size: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Expression:
    ratio, offset = _ratio_and_offset(x, scale, zero, axis, block_size, precision)
    target, moved = NARROW[output_dtype], ratio + offset
    clipped = Node("Clip", moved, *target.limits) if saturate or target.bits < 8 else moved
    return Node(_ROUND_TO_FLOAT, clipped, number=output_dtype)


QUANTIZE_TO_FLOAT = unlisted_composite(
    "QuantizeLinear(x: T1, y_scale: T2, y_zero_point?: float32) -> y: float32",
    _quantize_to_float,
    types={"T1": FLOATS | {INT32}, "T2": FLOATS | {INT32}},
    shape=_quantized_shape,
)
"""To one of the narrow floats, which a model holds as float32."""


def _dequantized_shape(x: Spec, scale: Spec, zero: Spec | None, *, axis: int, block_size: int) -> Shape:
    _check_granularity(x, scale, zero, "x", axis, block_size)
    return x.shape


def _dequantize_samples(draw: Draw) -> Sample:
    shape, scale, zero, attrs = _draw_parameters(draw)
    return Sample(draw.integers(shape, -99, 99).astype(INT8), scale, zero, **attrs)


@composite(
    "DequantizeLinear(x: T1, x_scale: T2, x_zero_point?: T1) -> y: T3",
    doc=f"""(x − x_zero_point) · x_scale.

x: The integers, or a model's narrow floats as float32.
x_scale: The distance between neighbouring values: one number, one for each index of `axis`, or one for each block.
x_zero_point: The integer that stands for 0, with the shape of x_scale.
output_dtype: ONNX's number for the result's float type, or 0 for that of x_scale.{_GRANULARITY_DOC}""",
    types={"T1": CODES | {INT32, FLOAT32}, "T2": FLOATS, "T3": FLOATS},
    onnx=True,
    shape=_dequantized_shape,
    dtype=lambda x, scale, zero, *, output_dtype: (
        _float_named(output_dtype, "output_dtype") if output_dtype else scale.dtype
    ),
    no_gradient=["x_zero_point"],
    example=Sample(np.array([-3, 2, 127], INT8), 0.25, np.int8(1)),
    samples=_dequantize_samples,
    large=lambda draw: Sample(draw.integers(LARGE_TOKENS, 0, 255).astype(UINT8), 1 / 64, np.uint8(128)),
)
def dequantize_linear(
    x: Symbol, scale: Symbol, zero: Symbol | None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Expression:
    dtype = FLOAT64 if BY_ONNX_NUMBER.get(output_dtype) == FLOAT64 else scale.dtype
    floats = Node("Cast", x, to=dtype)
    centred = floats if zero is None else floats - _spread(zero, dtype, x, axis, block_size)
    return centred * _spread(scale, dtype, x, axis, block_size)


def _covering(x: Array) -> list[Array]:
    """The scale and the zero point."""
    least, most = x.min(initial=0), x.max(initial=0)
    scale = (most - least) / 255 if most != least else np.float32(1)
    return [np.asarray(scale), np.asarray(np.fmin(np.fmax(np.rint(-least / scale), 0), 255))]


_COVERING = unlisted(
    "DynamicRange(x: float32) -> scale: float32, zero_point: float32",
    _covering,
    shape=lambda x: [(), ()],
    flops=2,
    scratch=lambda x: 0,
    gradient=STEP,
    no_gradient=["x"],
)


@composite(
    "DynamicQuantizeLinear(x: float32) -> y: uint8, y_scale: float32, y_zero_point: uint8",
    onnx=True,
    shape=lambda x: [x.shape, (), ()],
    example=[-1.0, 0.0, 0.5, 4.0],
    samples=lambda draw: Sample(draw.floats(draw.shape(), -1, 1)),
    large=lambda draw: Sample(draw.floats(LARGE_TOKENS)),
)
def dynamic_quantize_linear(x: Symbol) -> list[Expression]:
    """x as uint8, with the scale and zero point that just cover x and 0.

    In a graph, derivatives pass through y as if nothing were rounded, and take y_scale as a constant.

    y: The integers.
    y_scale: The distance between neighbouring values, or 1 if x is all 0.
    y_zero_point: The integer that stands for 0.
    """
    scale = Node(_COVERING, x)
    zero = scale.output(1)
    return [quantized(x / scale, zero, format_of(UINT8), clips=False), scale, Node("Cast", zero, to=UINT8)]
