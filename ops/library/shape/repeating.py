"""Tensors stretched or repeated."""

import math

import numpy as np

from ops import GO, Array, Draw, Forward, Gradients, Ints, Node, Sample, Shape, Spec, Tensor, op, require
from ops.core.batching import Batching, Site, Stack, along, broadcast_lanes
from ops.core.spec import broadcast_shape
from ops.library.shape.arguments import COPY_WORK, SUM_WORK, checked_sizes, listed
from ops.library.shape.reshaping import VIEW
from ops.runtime.summation import sum_to_shape
from opserve.dtypes import ALL, FLOAT32, FLOAT64


def _expand_shape(x: Tensor, shape: Array) -> Shape:
    sizes = checked_sizes(listed(np.atleast_1d(shape), "shape"), "shape")
    fits = all(own == size or 1 in (own, size) for own, size in zip(x.shape[::-1], sizes[::-1], strict=False))
    require(fits, "shape", f"needs shape to broadcast with that of input, {list(x.shape)}.")
    return broadcast_shape(x.shape, sizes, "shape")


def _expand_samples(draw: Draw) -> Sample:
    shape = draw.shape()
    return Sample(draw.floats(draw.broadcastable(shape)), np.array(draw.broadcastable(shape), np.int64))


def _expand_stack(call: Stack) -> Node:
    result = call.outputs[0]
    return Node("Expand", call.aligned(0, result.ndim), (call.count, *result.shape))


@op(
    "Expand(input, shape: int64) -> output",
    shape=_expand_shape,
    decides_shape=["shape"],
    gradient=GO(0),
    as_formula=lambda x, shape: np.positive if x.dtype in (FLOAT32, FLOAT64) else None,
    batch=Batching(_expand_stack, lambda call: broadcast_lanes([call.inputs[0].shape], call.outputs[0].shape)),
    example=Sample([[1.0], [2.0]], [2, 3]),
    samples=_expand_samples,
    large=lambda draw: Sample(draw.floats((1, 128, 1024)), [8, 128, 1024]),
    **VIEW,
)
def expand(x: Array, shape: Array) -> Array:
    """The input broadcast against a shape.

    shape: The sizes to broadcast against. Where one is 1 or missing, the input keeps its own.
    """
    return np.broadcast_to(x, _expand_shape(x, shape))


def _tile_shape(x: Tensor, repeats: Array) -> Shape:
    counts = checked_sizes(listed(repeats, "repeats"), "repeats")
    require(len(counts) == x.ndim, "repeats", f"needs a count for each of {x.ndim} axes, but got {len(counts)}.")
    return tuple(size * count for size, count in zip(x.shape, counts, strict=True))


def _interleaved(tile: Shape, whole: Shape) -> tuple[Shape, Shape]:
    """Both shapes with each axis split in two, so that tiling is broadcasting."""
    pairs = [(total // size, size) for size, total in zip(tile, whole, strict=True) if total > 1]
    return tuple(n for _, size in pairs for n in (1, size)), tuple(n for pair in pairs for n in pair)


def _repeated_axes(call: Site) -> list[int]:
    return [axis for axis, size in enumerate(call.inputs[0].shape) if size != call.outputs[0].shape[axis]]


@op(
    "Tile(input, repeats: int64) -> output",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=_tile_shape,
    decides_shape=["repeats"],
    scratch=lambda x, repeats: 0,
    work=lambda x, repeats: COPY_WORK * math.prod(_tile_shape(x, repeats)),
    gradient=lambda call: Node("TileGradient", GO(0), shape=call.inputs[0].shape),
    batch=along(acts_on=_repeated_axes)._replace(stack=lambda call: call.again({1: [1, *call.inputs[1].tolist()]})),
    example=Sample([[1.0, 2.0]], [2, 2]),
    samples=lambda draw: Sample(x := draw.floats(draw.shape(0, 3)), np.array(draw.shape(x.ndim, x.ndim), np.int64)),
    large=lambda draw: Sample(draw.floats((256, 256)), [4, 4]),
)
def tile(x: Array, repeats: Array) -> Array:
    """Copies of the input laid side by side.

    repeats: The number of copies along each axis.
    """
    result = np.empty(_tile_shape(x, repeats), x.dtype)
    single, repeated = _interleaved(x.shape, result.shape)
    result.reshape(repeated)[...] = x.reshape(single)
    return result


def _tile_gradient_shape(dy: Spec, *, shape: Ints) -> Shape:
    fits = len(checked_sizes(shape, "shape")) == dy.ndim and not any(
        total % size if size else total for size, total in zip(shape, dy.shape, strict=True)
    )
    require(fits, "shape", f"needs a shape that tiles that of dY, {list(dy.shape)}.")
    return shape


def _tiled_again(call: Forward) -> Gradients:
    sizes = zip(call.inputs[0].shape, call.attrs["shape"], strict=True)
    return Node("Tile", GO(0), [total // max(size, 1) for total, size in sizes])


@op(
    "TileGradient(dY) -> dX",
    shape=_tile_gradient_shape,
    work=lambda dy: SUM_WORK * dy.size,
    gradient=_tiled_again,
    batch=along(shape="shape", acts_on=_repeated_axes),
    gradient_of="Tile",
)
def tile_gradient(dy: Array, *, shape: Ints) -> Array:
    """The sum of the tiles of dY.

    shape: The shape of one tile.
    """
    if not dy.size:
        return np.zeros(shape, dy.dtype)
    single, repeated = _interleaved(shape, dy.shape)
    return sum_to_shape(dy.reshape(repeated), single).reshape(shape)
