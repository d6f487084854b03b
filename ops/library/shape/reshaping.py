"""The same elements in the same order, under another shape."""

import math
from typing import Any

import numpy as np

from ops import GO, Array, Draw, Forward, Gradients, Sample, Shape, Tensor, Values, op, pointwise, require
from ops.core.batching import RESHAPING
from ops.core.gradient import reshaped
from ops.core.spec import checked_axes
from ops.library.shape.arguments import LARGE_IMAGES, LARGE_TOKENS, listed
from opserve.dtypes import ALL

VIEW: dict[str, Any] = {"types": {"T": ALL}, "onnx": True, "view": True, "replays": True}

_IDENTITY: dict[str, Any] = {
    "types": {"T": ALL},
    "reshapes": True,
    "inplace": [(0, 0)],
    "gradient": GO(0),
    "batch": RESHAPING,
    "example": [1.0, -2.0, 3.0],
    "samples": lambda draw: Sample(draw.floats(draw.shape())),
    "large": lambda draw: Sample(draw.floats(LARGE_TOKENS)),
}


@op("Identity(input) -> output", onnx=True, **_IDENTITY)
@op("identity(x) -> y", aliases=["linear"], **_IDENTITY)
def identity(x: Array) -> Array:
    """The input, unchanged."""
    return x


@pointwise(
    "identity_bp(x: T1, dy) -> dx",
    aliases=["LinearGrad"],
    types={"T1": ALL},
    moves_data=True,
    inplace=[(1, 0)],
    gradient=[None, GO(0)],
    gradient_of="identity",
)
def identity_bp(x: Values, dy: Values) -> Values:
    """dy, unchanged."""
    return dy


def _restore_shape(call: Forward) -> Gradients:
    return reshaped(GO(0), call.inputs[0].shape)


def _reshape_shape(data: Tensor, shape: Array, *, allowzero: bool) -> Shape:
    sizes = listed(shape, "shape")
    valid = min(sizes, default=0) >= -1 and sizes.count(-1) <= 1
    require(valid, "shape", "needs the sizes in shape to be 0 or more, except that one may be -1.")
    if not allowzero:
        require(0 not in sizes[data.ndim :], "shape", "cannot copy the size of an axis that data does not have.")
        sizes = tuple(size or data.shape[axis] for axis, size in enumerate(sizes))
    if -1 in sizes:
        require(0 not in sizes, "shape", "cannot infer the size marked -1 when another size is 0.")
        inferred = data.size // -math.prod(sizes)
        sizes = tuple(inferred if size == -1 else size for size in sizes)
    fits = math.prod(sizes) == data.size
    require(fits, "shape", f"needs shape to hold the {data.size} elements of data, of shape {list(data.shape)}.")
    return sizes


def _reshape_samples(draw: Draw) -> Sample:
    shape = draw.shape()
    sizes = draw.rng.permutation(np.array(shape + (1,) * draw.integer(0, 1), np.int64))
    if sizes.size and 0 not in shape:
        if shape and sizes[0] == shape[0]:
            sizes[0] = 0
        sizes[draw.axis(sizes.size)] = -1
    return Sample(draw.floats(shape), sizes, allowzero=0 in shape)


@op(
    "Reshape(data, shape: int64) -> reshaped",
    shape=_reshape_shape,
    decides_shape=["shape"],
    gradient=_restore_shape,
    batch=RESHAPING,
    example=Sample([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, -1]),
    samples=_reshape_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TOKENS), [8, 128, 16, -1]),
    reshapes=True,
    **VIEW,
)
def reshape(data: Array, shape: Array, *, allowzero: bool = False) -> Array:
    """The elements in row-major order under a new shape.

    shape: The new sizes. One may be -1, for whatever is left, and 0 copies the size that data has on that axis.
    reshaped: The elements under the new shape.
    allowzero: Take a 0 in shape as an empty axis.
    """
    return data.reshape(_reshape_shape(data, shape, allowzero=allowzero))


def _flatten_shape(x: Tensor, *, axis: int) -> Shape:
    require(abs(axis) <= x.ndim, "axis", f"needs an axis from {-x.ndim} to {x.ndim}.", "invalid_axis")
    return math.prod(x.shape[:axis]), math.prod(x.shape[axis:])


@op(
    "Flatten(input) -> output",
    shape=_flatten_shape,
    gradient=_restore_shape,
    batch=RESHAPING,
    example=[[[1.0, 2.0], [3.0, 4.0]]],
    samples=lambda draw: Sample(x := draw.floats(draw.shape()), axis=draw.integer(-x.ndim, x.ndim)),
    large=lambda draw: Sample(draw.floats(LARGE_IMAGES)),
    reshapes=True,
    **VIEW,
)
def flatten(x: Array, *, axis: int = 1) -> Array:
    """The input as a matrix.

    axis: The axes before this one become the rows, and the others the columns.
    """
    return x.reshape(_flatten_shape(x, axis=axis))


def _squeeze_shape(data: Tensor, axes: Array | None) -> Shape:
    if axes is None:
        return tuple(size for size in data.shape if size != 1)
    dropped = checked_axes(listed(np.atleast_1d(axes), "axes"), data.ndim)
    single = all(data.shape[axis] == 1 for axis in dropped)
    require(single, "axes", f"can only remove axes of size 1, but data has the shape {list(data.shape)}.")
    return tuple(size for axis, size in enumerate(data.shape) if axis not in dropped)


def _squeeze_samples(draw: Draw) -> Sample:
    shape = tuple(draw.choice(1, size) for size in draw.shape())
    axes = [axis - draw.choice(0, len(shape)) for axis, size in enumerate(shape) if size == 1 and draw.flag()]
    return Sample(draw.floats(shape), draw.choice(None, np.array(axes, np.int64)))


@op(
    "Squeeze(data, axes?: int64) -> squeezed",
    shape=_squeeze_shape,
    decides_shape=["axes"],
    gradient=_restore_shape,
    batch=RESHAPING,
    example=Sample([[[1.0], [2.0]]], [0]),
    samples=_squeeze_samples,
    large=lambda draw: Sample(draw.floats((1, *LARGE_TOKENS)), [0]),
    reshapes=True,
    **VIEW,
)
def squeeze(data: Array, axes: Array | None) -> Array:
    """The input without some axes of size 1.

    axes: The axes to remove. By default, all of size 1.
    squeezed: The elements under the shorter shape.
    """
    return data.reshape(_squeeze_shape(data, axes))


def _unsqueeze_shape(data: Tensor, axes: Array) -> Shape:
    rank = data.ndim + axes.size
    added, sizes = checked_axes(listed(np.atleast_1d(axes), "axes"), rank), iter(data.shape)
    return tuple(1 if axis in added else next(sizes) for axis in range(rank))


def _unsqueeze_samples(draw: Draw) -> Sample:
    x, count = draw.floats(draw.shape()), draw.integer(0, 2)
    return Sample(x, draw.rng.permutation(x.ndim + count)[:count] - draw.choice(0, x.ndim + count))


@op(
    "Unsqueeze(data, axes: int64) -> expanded",
    shape=_unsqueeze_shape,
    decides_shape=["axes"],
    gradient=_restore_shape,
    batch=RESHAPING,
    example=Sample([1.0, 2.0], [0, -1]),
    samples=_unsqueeze_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TOKENS), [1]),
    reshapes=True,
    **VIEW,
)
def unsqueeze(data: Array, axes: Array) -> Array:
    """The input with more axes of size 1.

    axes: Where the new axes stand in the result.
    expanded: The elements under the longer shape.
    """
    return data.reshape(_unsqueeze_shape(data, axes))
