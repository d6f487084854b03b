"""Matrix products and convolutions of quantized tensors, held as floats so that BLAS does them.

A result that is read as integers is summed in float64, which is exact. One that is read as floats is summed in
float32, which is exact until a sum passes some millions, and from there rounds about as a cast to float32 would.
"""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np

from ops import Array, Draw, Expression, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.declare import unlisted_composite
from ops.core.gradient import reshaped
from ops.core.registry import find
from ops.core.schema import Op
from ops.core.spec import require_shape
from ops.graph.twins import PAIR
from ops.library.convolution.conv import convolution_of
from ops.library.convolution.window import WINDOW_DOC, AutoPad, draw_window
from ops.library.linalg.matmul import product_of
from ops.library.quantization.formats import BYTES, INT8, UINT8, format_of
from ops.library.quantization.linear import quantized
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64

Side = Literal["rows", "columns", "filters", "whole"]
"""What a scale or a zero point may vary over."""

_TYPES = {"T1": BYTES, "T2": BYTES, "T3": BYTES, "TS": FLOATS}


def _aligned(parameter: Shape, operand: Shape, side: Side, at: str) -> Shape:
    """The shape in which a scale or a zero point broadcasts against its operand."""
    if math.prod(parameter) == 1:
        return ()
    allowed = f"needs {at} to be one number"
    require(side != "whole" and len(operand) > 1, at, f"{allowed}, but it has the shape {list(parameter)}.")
    shape = parameter
    if side == "filters":
        shape, widest = parameter + (1,) * (len(operand) - 1), operand[:1] + (1,) * (len(operand) - 1)
    elif side == "rows":
        shape, widest = parameter + (1,) * (len(parameter) == 1), (*operand[:-1], 1)
    else:
        widest = (*operand[:-2], 1, operand[-1])
    fits = len(shape) <= len(widest) and all(a in (1, b) for a, b in zip(shape[::-1], widest[::-1], strict=False))
    require(fits, at, f"{allowed}, or one for each of the {side}, but it has the shape {list(parameter)}.")
    return shape


def _floats(parameter: Symbol, operand: Symbol, side: Side) -> Lazy:
    floats = parameter if parameter.dtype == FLOAT32 else Node("Cast", parameter, to=FLOAT32)
    shape = _aligned(parameter.shape, operand.shape, side, "")
    return floats if shape == parameter.shape else reshaped(floats, shape)


def _centred(codes: Symbol, zero: Symbol | None, *, side: Side) -> Lazy:
    floats = codes if codes.dtype == FLOAT32 else Node("Cast", codes, to=FLOAT32)
    return floats if zero is None else floats - _floats(zero, codes, side)


def _check(operand: Spec, side: Side, **parameters: Spec | None) -> None:
    for name, parameter in parameters.items():
        if parameter is not None:
            _aligned(parameter.shape, operand.shape, side, name)


CENTRED = unlisted_composite(
    "Centred(codes: Q, zero_point?: Q) -> Y: float32",
    _centred,
    types={"Q": BYTES},
    validate=lambda codes, zero, *, side: _check(codes, side, zero_point=zero),
)
"""Integers less their zero point. A model applies it to its weights once, for an op that is `taking_centred`."""


@functools.cache
def taking_centred(name: str, position: int) -> Op:
    """The op, with what `CENTRED` gives in place of the integers at this position, and no zero point for them."""
    op = find(name)
    variable = op.inputs[position].variable
    inputs = [
        dataclasses.replace(port, dtypes=frozenset({FLOAT32}), optional=k != position)
        if port.variable == variable
        else port
        for k, port in enumerate(op.inputs)
    ]
    return dataclasses.replace(op, inputs=tuple(inputs))


def _with_twin(product: str, *factors: Lazy, **attrs: Any) -> Lazy:
    """The sum wraps, as an accumulator of int32 does."""
    exact = Node(product, *[Node("Cast", x, to=FLOAT64) for x in factors], **attrs)
    return Node(PAIR, Node("Cast", Node("Cast", exact, to=INT64), to=INT32), Node(product, *factors, **attrs))


def _requantized(total: Lazy, scales: Lazy, y_scale: Symbol, y_zero: Symbol) -> Lazy:
    ratio = total * (scales / _floats(y_scale, y_scale, "whole"))
    return quantized(ratio, _floats(y_zero, y_zero, "whole"), format_of(y_zero.dtype))


def _draw_codes(draw: Draw, shape: Shape, own: Shape = ()) -> tuple[Array, Array, Array]:
    """Integers, a scale and a zero point."""
    dtype = draw.choice(INT8, UINT8)
    codes, zero = (draw.integers(one, 0, 255).astype(dtype) for one in (shape, own))
    return codes, 2.0 ** draw.integers(own, -7, -5), zero


def _draw_matrices(draw: Draw, a: Shape = (), b: Shape = ()) -> list[Array]:
    a = a or (*draw.shape(0, 1), draw.size(), draw.size())
    b = b or (a[-1], draw.size())
    return [*_draw_codes(draw, a), *_draw_codes(draw, b, draw.choice((), b[1:])), *_draw_codes(draw, ())[1:]]


def _draw_convolution(draw: Draw, large: bool = False) -> Sample:
    sizes, attrs = ((56, 56), {"kernel_shape": [3, 3]}) if large else draw_window(draw)
    group, inputs, outputs = (1, 64, 64) if large else (draw.integer(1, 2), draw.size(), draw.size())
    x = _draw_codes(draw, (2, group * inputs, *sizes))
    w = _draw_codes(draw, (group * outputs, inputs, *attrs["kernel_shape"]), draw.choice((), (group * outputs,)))
    bias = draw.integers((group * outputs,), -999, 999).astype(INT32) if draw.flag() else None
    return Sample(*x, *w, *_draw_codes(draw, ())[1:], bias, group=group, **attrs)


def _unscaled(sample: Sample) -> Sample:
    return sample.with_inputs([sample.inputs[k] for k in (0, 3, 2, 5)])


def _matmul_integer_shape(a: Spec, b: Spec, a_zero: Spec | None, b_zero: Spec | None) -> Shape:
    _check(a, "rows", a_zero_point=a_zero)
    _check(b, "columns", b_zero_point=b_zero)
    return product_of(a.shape, b.shape).result


@composite(
    "MatMulInteger(A: T1, B: T2, a_zero_point?: T1, b_zero_point?: T2) -> Y: int32",
    types=_TYPES,
    onnx=True,
    shape=_matmul_integer_shape,
    example=Sample(np.array([[11, 7], [3, 10]], UINT8), np.array([[1, -4], [2, 5]], INT8), np.uint8(8)),
    samples=lambda draw: _unscaled(Sample(*_draw_matrices(draw))),
    large=lambda draw: _unscaled(Sample(*_draw_matrices(draw, (512, 768), (768, 768)))),
)
def matmul_integer(a: Symbol, b: Symbol, a_zero: Symbol | None, b_zero: Symbol | None) -> Expression:
    """The exact matrix product of A and B, each less its zero point.

    a_zero_point: One number, or one for each row of A.
    b_zero_point: One number, or one for each column of B.
    """
    return _with_twin("MatMul", _centred(a, a_zero, side="rows"), _centred(b, b_zero, side="columns"))


_RESULT_DOC = """
y_scale: The scale of the result, one number.
y_zero_point: The zero point of the result, one number.
"""


def _qlinear_matmul_shape(*inputs: Spec) -> Shape:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    _check(a, "rows" if b.ndim > 1 else "whole", a_scale=a_scale)
    _check(b, "columns" if a.ndim > 1 or b_scale.ndim < 2 else "whole", b_scale=b_scale)
    _check(a, "whole", y_scale=y_scale, y_zero_point=y_zero)
    return _matmul_integer_shape(a, b, a_zero, b_zero)


@composite(
    "QLinearMatMul(a: T1, a_scale: TS, a_zero_point: T1, b: T2, b_scale: TS, b_zero_point: T2, y_scale: TS,"
    " y_zero_point: T3) -> y: T3",
    doc=f"""The matrix product of two quantized tensors, quantized again.

a: The first operand.
a_scale: One number, or one for each row of a.
a_zero_point: One number, or one for each row of a.
b: The second operand.
b_scale: One number, or one for each column of b.
b_zero_point: One number, or one for each column of b.{_RESULT_DOC}""",
    types=_TYPES,
    onnx=True,
    shape=_qlinear_matmul_shape,
    example=Sample(
        np.array([[11, 7]], UINT8), 0.5, np.uint8(8), np.array([[1], [2]], INT8), 2.0, np.int8(0), 0.25, np.uint8(100)
    ),
    samples=lambda draw: Sample(*_draw_matrices(draw)),
    large=lambda draw: Sample(*_draw_matrices(draw, (512, 768), (768, 768))),
)
def qlinear_matmul(*inputs: Symbol) -> Expression:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    total = _centred(a, a_zero, side="rows") @ _centred(b, b_zero, side="columns")
    return _requantized(total, _floats(a_scale, a, "rows") * _floats(b_scale, b, "columns"), y_scale, y_zero)


_CONV_DOC = f"""{WINDOW_DOC}
x: The images, as (batch, channels, *spatial). Padding stands for 0.
w: The filters, as (output channels, input channels / group, *kernel).
x_zero_point: One number.
w_zero_point: One number, or one for each filter.
group: The number of equal sets of channels that are convolved apart.
"""


def _conv_integer_shape(x: Spec, w: Spec, x_zero: Spec | None, w_zero: Spec | None, **attrs: Any) -> Shape:
    _check(x, "whole", x_zero_point=x_zero)
    _check(w, "filters", w_zero_point=w_zero)
    return convolution_of(x.shape, w.shape, **attrs).features


@composite(
    "ConvInteger(x: T1, w: T2, x_zero_point?: T1, w_zero_point?: T2) -> y: int32",
    doc=f"The exact convolution of x and w, each less its zero point.\n{_CONV_DOC}",
    types=_TYPES,
    onnx=True,
    shape=_conv_integer_shape,
    example=Sample(np.array([[[1, 2, 4]]], UINT8), np.array([[[1, -2]]], INT8), np.uint8(1)),
    samples=lambda draw: _unscaled(_draw_convolution(draw)),
    large=lambda draw: _unscaled(_draw_convolution(draw, large=True)),
)
def conv_integer(
    x: Symbol,
    w: Symbol,
    x_zero: Symbol | None,
    w_zero: Symbol | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Expression:
    factors = _centred(x, x_zero, side="whole"), _centred(w, w_zero, side="filters")
    return _with_twin("Conv", *factors, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)


def _qlinear_conv_shape(*inputs: Any, **attrs: Any) -> Shape:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = inputs
    shape = _conv_integer_shape(x, w, x_zero, w_zero, **attrs)
    _check(x, "whole", x_scale=x_scale, y_scale=y_scale, y_zero_point=y_zero)
    _check(w, "filters", w_scale=w_scale)
    if bias is not None:
        require_shape(bias, w.shape[:1], "B")
    return shape


@composite(
    "QLinearConv(x: T1, x_scale: TS, x_zero_point: T1, w: T2, w_scale: TS, w_zero_point: T2, y_scale: TS,"
    " y_zero_point: T3, B?: int32) -> y: T3",
    doc=f"""The convolution of two quantized tensors, quantized again.
{_CONV_DOC}x_scale: One number.
w_scale: One number, or one for each filter.
B: A bias for each filter, in units of x_scale · w_scale.{_RESULT_DOC}""",
    types=_TYPES,
    onnx=True,
    shape=_qlinear_conv_shape,
    example=Sample(
        np.array([[[1, 2, 4]]], UINT8),
        0.5,
        np.uint8(1),
        np.array([[[1, -2]]], INT8),
        2.0,
        np.int8(0),
        0.5,
        np.uint8(99),
    ),
    samples=_draw_convolution,
    large=lambda draw: _draw_convolution(draw, large=True),
)
def qlinear_conv(
    *inputs: Any,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Expression:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = inputs

    def per_channel(parameter: Symbol) -> Lazy:
        return reshaped(Node("Cast", parameter, to=FLOAT32), (parameter.size, *[1] * (x.ndim - 2)))

    factors = _centred(x, x_zero, side="whole"), _centred(w, w_zero, side="filters")
    window: dict[str, Any] = {
        "auto_pad": auto_pad,
        "dilations": dilations,
        "group": group,
        "pads": pads,
        "strides": strides,
    }
    total = Node("Conv", *factors, **window)
    total = total if bias is None else total + per_channel(bias)
    return _requantized(total, _floats(x_scale, x, "whole") * per_channel(w_scale), y_scale, y_zero)
