"""Conversions between masks and positions."""

import math
from collections.abc import Iterable

import numpy as np

from ops import Array, Draw, Ints, Sample, Shape, Spec, op, require
from ops.core.batching import Site, Stack, along, past_the_stack
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node, reshaped
from ops.core.spec import checked_axis, require_shape, spec_of
from ops.library.adjoints import adjoint, alike
from ops.library.indexing.gathering import gather
from ops.library.shape.arguments import checked_sizes, require_single, with_size
from ops.runtime.summation import accurate_sum
from opserve.dtypes import ALL, BOOL, FLOAT64, FLOATS, INT64, NUMBERS


def _mask(x: Array) -> Array:
    return x if x.dtype == BOOL else x != 0


@op(
    "NonZero(X) -> Y: int64",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=lambda x: (x.ndim, np.count_nonzero(_mask(x))),
    decides_shape=["X"],
    no_gradient=["X"],
    scratch=lambda x: 26 * x.size,
    work=lambda x: 200 * x.size * (x.ndim + 1),
    example=[[1.0, 0.0], [0.0, 2.0]],
    samples=lambda draw: Sample(draw.integers(draw.shape(), -1, 1).astype(FLOAT64)),
    large=lambda draw: Sample(np.maximum(draw.floats((1024, 1024)), 0)),
)
def non_zero(x: Array) -> Array:
    """The coordinates of the elements that are not 0, in row-major order. NaN is not 0.

    Y: A row for each axis of X and a column for each such element.
    """
    rest = np.flatnonzero(_mask(x))
    coordinates = np.empty((x.ndim, rest.size), INT64)
    coordinates[-1] = rest
    for axis in range(x.ndim - 1, 0, -1):
        np.floor_divide(coordinates[axis], x.shape[axis], out=coordinates[axis - 1])
        coordinates[axis] -= np.multiply(coordinates[axis - 1], x.shape[axis], out=rest)
    return coordinates


def _compressed_shape(shape: Shape, condition: Array, axis: int | None) -> Shape:
    require(shape, "input", "needs input to have at least one axis.")
    vector = condition.ndim == 1
    require(vector, "condition", f"needs condition to have one axis, but it has the shape {list(condition.shape)}.")
    shape, axis = ((math.prod(shape),), 0) if axis is None else (shape, checked_axis(axis, len(shape)))
    beyond = condition[shape[axis] :].any()
    require(not beyond, "condition", f"can only choose among {shape[axis]} places.", "index_out_of_range")
    return with_size(shape, axis, int(np.count_nonzero(condition)))


def _compress_stack(call: Stack) -> list[Lazy]:
    (x, _), (y,), axis = call.inputs, call.outputs, call.attrs["axis"]
    before, after = ((x.size,), (y.size,)) if axis is None else (x.shape, y.shape)
    shape = {"shape": (call.count, *after)} if "shape" in call.attrs else {}
    return call.again({0: reshaped(I(0), (call.count, *before))}, axis=past_the_stack([axis or 0])[0], **shape)


def _compressed_axes(call: Site) -> Iterable[int]:
    return range(max(call.inputs[0].ndim, call.outputs[0].ndim)) if call.attrs["axis"] is None else [call.attrs["axis"]]


_COMPRESS_BATCH = along(acts_on=_compressed_axes)._replace(stack=_compress_stack)


def _compress_samples(draw: Draw) -> Sample:
    x = draw.floats(draw.shape(1))
    axis = draw.choice(None, draw.axis(x.ndim))
    size = x.size if axis is None else x.shape[axis]
    return Sample(x, draw.booleans((draw.choice(size, draw.integer(0, size)),)), axis=axis)


@op(
    "Compress(input, condition: bool) -> output",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=lambda x, condition, *, axis: _compressed_shape(x.shape, condition, axis),
    decides_shape=["condition"],
    scratch=lambda x, condition: x.nbytes + 8 * condition.size,
    gradient=lambda call: Node("CompressGradient", GO(0), I(1), shape=call.inputs[0].shape),
    batch=_COMPRESS_BATCH,
    example=Sample([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], [False, True, True], axis=0),
    samples=_compress_samples,
    large=lambda draw: Sample(draw.floats((4096, 256)), draw.booleans((4096,)), axis=0),
)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """The slices of the input for which a condition holds.

    condition: A vector that says of each slice whether to keep it. Slices past its end are dropped.
    axis: The axis to choose along. By default single elements are chosen, in row-major order.
    """
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis=axis or 0)


def _compress_gradient_shape(dy: Spec, condition: Array, *, shape: Ints, axis: int | None) -> Shape:
    require_shape(dy, _compressed_shape(checked_sizes(shape, "shape"), condition, axis), "dY")
    return shape


@op(
    "CompressGradient(dY, condition: bool) -> dX",
    moves_data=True,
    shape=_compress_gradient_shape,
    decides_shape=["condition"],
    scratch=lambda dy, condition: 8 * condition.size,
    gradient=adjoint("Compress", I(1)),
    batch=_COMPRESS_BATCH,
    gradient_of="Compress",
)
def compress_gradient(dy: Array, condition: Array, *, shape: Ints, axis: int | None = None) -> Array:
    """Zeros, with dY in the slices that Compress kept.

    condition: As given to Compress.
    shape: The shape of Compress's input.
    axis: As given to Compress.
    """
    dx = np.zeros(shape, dy.dtype)
    (dx.ravel() if axis is None else dx.swapaxes(0, axis))[np.flatnonzero(condition)] = dy.swapaxes(0, axis or 0)
    return dx


def _one_hot_shape(indices: Spec, depth: Array, values: Spec, *, axis: int) -> Shape:
    require_single(depth, "depth")
    require(1 <= depth.item() < math.inf, "depth", "needs a finite depth of 1 or more.", "invalid_value")
    require_shape(values, (2,), "values")
    axis = checked_axis(axis, indices.ndim + 1)
    return (*indices.shape[:axis], int(depth.item()), *indices.shape[axis:])


def _hot_places(indices: Array, shape: Shape, axis: int) -> Array:
    """The row-major positions, in a result of `shape`, that the indices within range mark."""
    depth, inner = shape[axis], math.prod(shape[axis % len(shape) + 1 :])
    classes = np.trunc(indices.ravel().astype(FLOAT64)) if indices.dtype in FLOATS else indices.ravel()
    valid = np.flatnonzero((classes >= -depth) & (classes < depth))
    chosen = classes[valid].astype(INT64)
    chosen += depth * (chosen < 0)
    places: Array = (valid // inner * (depth - 1) + chosen) * inner + valid
    return places


def _one_hot_samples(draw: Draw) -> Sample:
    indices = draw.integers(draw.shape(0, 3), -5, 5).astype(draw.choice(np.int64, np.int8, np.float64))
    depth = np.full(draw.choice((), (1,)), draw.integer(1, 5), draw.choice(np.int64, np.float64))
    return Sample(indices, depth, draw.floats((2,)), axis=draw.axis(indices.ndim + 1))


@op(
    "OneHot(indices: T1, depth: T2, values) -> output",
    types={"T": ALL, "T1": NUMBERS, "T2": NUMBERS},
    onnx=True,
    moves_data=True,
    shape=_one_hot_shape,
    decides_shape=["depth"],
    no_gradient=["indices", "depth"],
    scratch=lambda indices, *_: 56 * indices.size,
    work=lambda indices, *_: 2000 * indices.size,
    gradient=[None, None, Node("OneHotGradient", GO(0), I(0))],
    batch=along(axes="axis"),
    example=Sample([2, 0], 3, [0.0, 1.0]),
    samples=_one_hot_samples,
    large=lambda draw: Sample(draw.integers((1024,), 0, 999), 1000, [0.0, 1.0]),
)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    """A new axis of classes, along which each index marks its own.

    indices: The classes, negative from the end. Floats round towards 0, and one out of range marks nothing.
    depth: The number of classes.
    values: Two values: that of the unmarked places, then that of the marked.
    axis: Where the new axis stands in the result.
    """
    shape = _one_hot_shape(spec_of(indices), depth, spec_of(values), axis=axis)
    result = np.full(shape, values[0], values.dtype)
    result.ravel()[_hot_places(indices, shape, axis)] = values[1]
    return result


def _one_hot_gradient_shape(dy: Spec, indices: Spec, *, axis: int) -> Shape:
    require_shape(indices, with_size(dy.shape, checked_axis(axis, dy.ndim)), "indices")
    return (2,)


def _marked_again(call: Forward) -> Gradients:
    depth = call.inputs[0].shape[call.attrs["axis"]]
    return alike(call, "OneHot", I(1), np.array(depth), GO(0)) if depth else []


@op(
    "OneHotGradient(dY, indices: T1) -> dvalues",
    types={"T1": NUMBERS},
    shape=_one_hot_gradient_shape,
    scratch=lambda dy, indices: dy.nbytes + 56 * indices.size,
    work=lambda dy, indices: 2000 * indices.size,
    no_gradient=["indices"],
    gradient=_marked_again,
    gradient_of="OneHot",
)
def one_hot_gradient(dy: Array, indices: Array, *, axis: int = -1) -> Array:
    """The sums of dY over the unmarked places and over the marked ones.

    indices: As given to OneHot.
    dvalues: The gradient with respect to OneHot's values.
    axis: As given to OneHot.
    """
    if not dy.size:
        return np.zeros(2, dy.dtype)
    places, unmarked = _hot_places(indices, dy.shape, axis), dy.flatten()
    marked = unmarked[places]
    unmarked[places] = 0
    return np.stack([accurate_sum(unmarked, (0,)), accurate_sum(marked, (0,))])
