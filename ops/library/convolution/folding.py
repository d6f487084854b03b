"""Col2Im, and its adjoint, which cuts an image into its blocks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ops import GO, Array, Draw, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, checkpoint, composite, folding, require
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.schema import Op
from ops.library.convolution.window import Axis, Index, Window, slide, window_counts
from ops.library.shape.arguments import checked_sizes, listed
from opserve.dtypes import ALL


def _meetings(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    """Each tap that meets the image, with the windows in which it does, and the cells that it meets there."""
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.before
        first, stop = max(-(shift // axis.stride), 0), min(-((shift - axis.size) // axis.stride), axis.windows)
        if first < stop:
            start = first * axis.stride + shift
            yield tap, slice(first, stop), slice(start, start + (stop - first - 1) * axis.stride + 1, axis.stride)


def _pairs(axes: Window) -> Iterator[tuple[Index, Index]]:
    """Parts of the blocks [N, C, *kernel, *windows], each with the part of the image that it lies on."""
    for chosen in itertools.product(*map(_meetings, axes)):
        checkpoint()
        taps, windows, cells = zip(*chosen, strict=True)
        yield (..., *taps, *windows), (..., *cells)


def _axes(geometry: Ints) -> Window:
    width = len(Axis._fields)
    return tuple(Axis(*geometry[start : start + width]) for start in range(0, len(geometry), width))


def _image_shape(x: Spec | Array, *, geometry: Ints) -> Shape:
    return (*x.shape[:2], *[axis.size for axis in _axes(geometry)])


def _blocks_shape(x: Spec | Array, *, geometry: Ints) -> Shape:
    return (*x.shape[:2], *[axis.kernel for axis in _axes(geometry)], *window_counts(_axes(geometry)))


def _fold(blocks: Array, *, geometry: Ints) -> Array:
    image = np.zeros(_image_shape(blocks, geometry=geometry), blocks.dtype)
    for part, cells in _pairs(_axes(geometry)):
        np.add(image[cells], blocks[part], out=image[cells])
    return image


def _unfold(image: Array, *, geometry: Ints) -> Array:
    blocks = np.zeros(_blocks_shape(image, geometry=geometry), image.dtype)
    for part, cells in _pairs(_axes(geometry)):
        blocks[part] = image[cells]
    return blocks


def _work(x: Spec, *, geometry: Ints) -> int:
    taps = math.prod(axis.kernel for axis in _axes(geometry))
    return 200 * math.prod(_blocks_shape(x, geometry=geometry)) + 250_000 * taps


_OPTIONS: dict[str, Any] = {"types": {"T": ALL}, "batch": folding(), "work": _work, "scratch": lambda x: x.nbytes}
_FOLD = unlisted(
    "Fold(X) -> Y", _fold, shape=_image_shape, gradient=lambda call: Node(_UNFOLD, GO(0), **call.attrs), **_OPTIONS
)
_UNFOLD: Op = unlisted(
    "Unfold(X) -> Y", _unfold, shape=_blocks_shape, gradient=lambda call: Node(_FOLD, GO(0), **call.attrs), **_OPTIONS
)


def _geometry(image_shape: Array, block_shape: Array, **attrs: Any) -> Window:
    sizes, block = (
        checked_sizes(listed(image_shape, "image_shape", 8), "image_shape"),
        listed(block_shape, "block_shape"),
    )
    require(sizes, "image_shape", "needs image_shape to have an axis.")
    fits = len(block) == len(sizes) and min(block) > 0
    require(fits, "block_shape", f"needs block_shape to hold {len(sizes)} positive numbers.")
    return slide(sizes, block, attrs["strides"], attrs["dilations"], attrs["pads"])


def _shape(columns: Spec, image_shape: Array, block_shape: Array, **attrs: Any) -> Shape:
    axes = _geometry(image_shape, block_shape, **attrs)
    taps, count = math.prod(axis.kernel for axis in axes), math.prod(window_counts(axes))
    fits = columns.ndim == 3 and columns.shape[1] % taps == 0 and columns.shape[2] == count
    require(fits, "input", f"needs input to be [N, a multiple of {taps}, {count}], but it has {list(columns.shape)}.")
    return (columns.shape[0], columns.shape[1] // taps, *[axis.size for axis in axes])


def _samples(draw: Draw) -> Sample:
    rank = draw.choice(1, 2, 2, 3)
    block, strides, dilations = (tuple(draw.integer(1, 2) for _ in range(rank)) for _ in range(3))
    sizes, pads = tuple(draw.integer(3, 4) for _ in block), tuple(draw.integer(0, 1) for _ in block * 2)
    count = math.prod(window_counts(slide(sizes, block, strides, dilations, pads)))
    columns = draw.floats((draw.integer(1, 2), draw.integer(1, 2) * math.prod(block), count))
    return Sample(columns, sizes, block, strides=strides, dilations=dilations, pads=pads)


@composite(
    "Col2Im(input, image_shape: int64, block_shape: int64) -> output",
    types={"T": ALL},
    onnx=True,
    shape=_shape,
    decides_shape=["image_shape", "block_shape"],
    example=Sample([[[1.0, 2.0], [3.0, 4.0]]], [1, 3], [1, 2]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((4, 16 * 9, 64 * 64)), [64, 64], [3, 3], pads=[1] * 4),
)
def col2im(
    columns: Symbol,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Lazy:
    """The blocks of a sliding window put back into images, and added up where they overlap.

    input: [N, C · cells of a block, blocks].
    image_shape: The spatial sizes of the result.
    block_shape: The number of a block's cells on each spatial axis.
    output: [N, C, *image_shape].
    dilations: The distance between a block's cells on each spatial axis, 1 by default.
    pads: The padding at the start of each spatial axis, then at the end of each, 0 by default.
    strides: The step from block to block on each spatial axis, 1 by default.
    """
    axes = _geometry(image_shape, block_shape, dilations=dilations, pads=pads, strides=strides)
    blocks = reshaped(columns, (columns.shape[0], -1, *block_shape.tolist(), *window_counts(axes)))
    return Node(_FOLD, blocks, geometry=[number for axis in axes for number in axis])
