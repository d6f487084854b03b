"""Tensors made from attributes, shapes and single numbers."""

import math
from typing import Any

import numpy as np

from ops import GO, Array, Draw, DType, Floats, Forward, Gradients, Ints, Node, Sample, Shape, Spec, op, require
from ops.library.shape.arguments import LARGE_TOKENS, checked_sizes, listed, require_single
from opserve.dtypes import ALL, BY_NAME, FLOAT32, FLOAT64, FLOATS, INDICES, INT64

_RANGE_ROW = 8192


def _constant_value(**attrs: Any) -> Array:
    given = {name: value for name, value in attrs.items() if value is not None}
    require(len(given) == 1, "value", f"needs exactly one of {', '.join(attrs)}, but got {len(given)}.")
    ((name, value),) = given.items()
    with np.errstate(over="ignore"):
        return np.asarray(value, None if name == "value" else FLOAT32 if "float" in name else INT64)


def _constant_samples(draw: Draw) -> Sample:
    return draw.choice(
        Sample(value=draw.floats(draw.shape())),
        Sample(value_float=draw.number()),
        Sample(value_floats=draw.floats((draw.size(),)).tolist()),
        Sample(value_int=draw.integer(-9, 9)),
        Sample(value_ints=draw.shape()),
    )


@op(
    "Constant() -> output",
    types={"T": ALL},
    onnx=True,
    view=True,
    shape=lambda **attrs: _constant_value(**attrs).shape,
    dtype=lambda **attrs: _constant_value(**attrs).dtype,
    example=Sample(value_floats=[1.0, 2.0]),
    samples=_constant_samples,
)
def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Array:
    """The tensor that its one attribute holds.

    output: The constant.
    value: Any tensor.
    value_float: A float32 scalar.
    value_floats: A float32 vector.
    value_int: An int64 scalar.
    value_ints: An int64 vector.
    """
    return _constant_value(
        value=value, value_float=value_float, value_floats=value_floats, value_int=value_int, value_ints=value_ints
    )


def _filled_shape(shape: Array, *, value: Array | None) -> Shape:
    require(value is None or value.size == 1, "value", "needs value to hold exactly one element.")
    return checked_sizes(listed(shape, "input"), "input")


@op(
    "ConstantOfShape(input: int64) -> output",
    types={"T": ALL},
    onnx=True,
    view=True,
    shape=_filled_shape,
    dtype=lambda shape, *, value: FLOAT32 if value is None else value.dtype,
    decides_shape=["input"],
    example=[2, 3],
    samples=lambda draw: Sample(np.array(draw.shape(), INT64), value=draw.choice(None, draw.integers((1,), -9, 9))),
    large=lambda draw: Sample(LARGE_TOKENS),
)
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    """A tensor with one value throughout.

    input: The shape of the result.
    output: The filled tensor.
    value: A tensor of one element, which gives the value and the dtype. By default a float32 0.
    """
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape.tolist())


def _matrix_shape(x: Spec) -> Shape:
    require(x.ndim == 2, "input", f"needs input to be a matrix, but it has the shape {list(x.shape)}.")
    return x.shape


@op(
    "EyeLike(input) -> output: T2",
    types={"T": ALL, "T2": ALL},
    onnx=True,
    moves_data=True,
    shape=_matrix_shape,
    dtype=lambda x, *, dtype: x.dtype if dtype is None else dtype,
    shape_only=["input"],
    scratch=lambda x: 0,
    example=Sample(np.zeros((2, 3)), k=1),
    samples=lambda draw: Sample(
        draw.floats(draw.shape(2, 2)), k=draw.integer(-4, 4), dtype=draw.choice(None, draw.choice(*BY_NAME))
    ),
    large=lambda draw: Sample(np.zeros((1024, 1024))),
)
def eye_like(x: Array, *, dtype: DType | None = None, k: int = 0) -> Array:
    """A matrix with ones on one diagonal and zeros elsewhere.

    input: A matrix of which only the shape and dtype matter.
    dtype: The dtype of the result. By default the input's.
    k: How far the diagonal lies to the right of the main one.
    """
    rows, columns = x.shape
    return np.eye(rows, columns, max(k, -rows), x.dtype if dtype is None else dtype)


def _range_shape(start: Array, limit: Array, delta: Array) -> Shape:
    for name, tensor in (("start", start), ("limit", limit), ("delta", delta)):
        require_single(tensor, name)
        require(math.isfinite(tensor.item()), name, f"needs {name} to be finite.", "invalid_value")
    first, last, step = start.item(), limit.item(), delta.item()
    require(step != 0, "delta", "needs a delta other than 0.", "invalid_value")
    if start.dtype not in FLOATS:
        return (max(-((first - last) // step), 0),)
    steps = (last - first) / step if math.isfinite(last - first) else last / step - first / step
    steps = min(max(steps, 0), 2.0**63)
    # Rounded as the inputs were, or 0.3 would lie a little more than three steps of 0.1 from 0.
    rounded = float(np.float32(steps)) if start.dtype != FLOAT64 and 1 < steps < 2**23 else steps
    return (math.ceil(rounded),)


def _range_gradient(call: Forward) -> Gradients:
    dtype, (count,) = call.outputs[0]
    # float32 cannot count further.
    positions = Node("Range", np.zeros((), dtype if count <= 2**24 else FLOAT64), count, 1)
    if count > 2**24:
        positions = Node("Cast", positions, to=dtype)
    return [GO(0), None, Node("Mul", GO(0), positions)]


def _range_samples(draw: Draw) -> Sample:
    start, delta = draw.number(), draw.choice(-1, 1) * draw.number(0.5, 2)
    return Sample(start, start + delta * (draw.integer(-1, 6) + 0.5), delta)


@op(
    "Range(start, limit, delta) -> output",
    types={"T": FLOATS | INDICES | {BY_NAME["int16"]}},
    onnx=True,
    shape=_range_shape,
    decides_shape=["start", "limit", "delta"],
    flops=2,
    scratch=lambda *bounds: 8 * _range_shape(*bounds)[0] + 24 * _RANGE_ROW,
    gradient=_range_gradient,
    example=Sample(1.0, 3.0, 0.5),
    samples=_range_samples,
    large=lambda draw: Sample(0.0, 2.0**19, 0.5),
)
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """The numbers start + i · delta that come before a limit.

    start: The first number.
    limit: The bound, which is left out. Its gradient is 0.
    delta: The step, negative to count down.
    output: The numbers, as a vector.
    stash_type: Has no effect, as floats are always computed in float64.
    """
    (count,) = _range_shape(start, limit, delta)
    first, step, wide = start.item(), delta.item(), FLOAT64 if start.dtype in FLOATS else INT64
    if start.dtype == FLOAT64:
        # Halving is exact for numbers so large that i · delta could overflow.
        scale = 1 if math.isfinite(count * step) else 2
        numbers = np.arange(count, dtype=wide)
        numbers *= step / scale
        numbers += first / scale
        return numbers if scale == 1 else numbers * scale
    # Where the wide dtype has digits to spare, an outer sum gives the same in one pass.
    width = min(count, _RANGE_ROW)
    heads, steps = np.arange(0, count, width, dtype=wide) * step + first, np.arange(width, dtype=wide) * step
    table = np.empty((len(heads), width), start.dtype)
    np.add(heads[:, None], steps, out=table)
    return table.reshape(-1)[:count]


@op(
    "Shape(data) -> shape: int64",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=lambda data, *, start, end: (len(data.shape[start:end]),),
    shape_only=["data"],
    example=[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]],
    samples=lambda draw: Sample(
        draw.floats(draw.shape()), start=draw.integer(-5, 2), end=draw.choice(None, draw.integer(-2, 5))
    ),
)
def shape_of(data: Array, *, start: int = 0, end: int | None = None) -> Array:
    """The sizes of the input's axes.

    shape: The sizes, as a vector.
    start: The first axis to report. Negative axes count from the end, and any past an end are clamped.
    end: The axis before which to stop. By default none is left out.
    """
    return np.array(data.shape[start:end], INT64)


@op(
    "Size(data) -> size: int64",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=lambda data: (),
    shape_only=["data"],
    example=[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]],
    samples=lambda draw: Sample(draw.floats(draw.shape())),
)
def size_of(data: Array) -> Array:
    """The number of elements in the input.

    size: The number, as a scalar.
    """
    return np.array(data.size, INT64)
