"""Images read at the points of a grid: the two halves of a spatial transformer."""

import math
from typing import Literal

import numpy as np

from ops import Array, Draw, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.convolution.window import spatial_sizes
from ops.library.shape.arguments import checked_sizes, listed
from ops.library.vision.blending import BLEND, Mode, cells_of, combined, counting, taps_around, transposed
from opserve.dtypes import ALL, FLOAT32, FLOAT64, FLOATS

Padding = Literal["zeros", "border", "reflection"]


def _sampled_shape(x: Spec, grid: Spec) -> Shape:
    sizes = spatial_sizes(x.shape, "X")
    require(all(sizes), "X", f"needs X to have cells to read, but it has the shape {list(x.shape)}.")
    fits = grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(sizes))
    wanted = ", ".join([str(x.shape[0]), *["any"] * len(sizes), str(len(sizes))])
    require(fits, "grid", f"needs grid to have the shape [{wanted}], but it has {list(grid.shape)}.")
    return (*x.shape[:2], *grid.shape[1:-1])


def _grid_samples(draw: Draw) -> Sample:
    batch, rank = draw.integer(1, 2), draw.choice(1, 2, 2, 3)
    return Sample(
        draw.floats((batch, draw.integer(1, 2), *[draw.integer(1, 3) for _ in range(rank)])),
        draw.floats((batch, *[draw.integer(1, 2) for _ in range(rank)], rank), -1.5, 1.5),
        mode=draw.choice("linear", "linear", "nearest", "cubic"),
        padding_mode=draw.choice("zeros", "border", "reflection"),
        align_corners=draw.flag(),
    )


def _inside(cells: Lazy, size: int, padding: Padding, aligned: bool) -> Lazy:
    if padding == "reflection" and size > 1:
        period = 2 * (size - aligned)
        phase = cells - Node("Floor", cells / period) * period
        cells = Node("Min", phase, period - (not aligned) - phase)
    return cells if padding == "zeros" else Node("Clip", cells, 0, size - 1)


@composite(
    "GridSample(X: T1, grid: T2) -> Y: T1",
    types={"T1": ALL, "T2": FLOATS},
    onnx=True,
    shape=_sampled_shape,
    example=Sample([[[[1.0, 2.0], [3.0, 5.0]]]], [[[[0.0, 0.0], [0.25, -0.25]]]]),
    samples=_grid_samples,
    large=lambda draw: Sample(draw.floats((8, 32, 64, 64)), draw.floats((8, 64, 64, 2), -1, 1)),
)
def grid_sample(
    x: Symbol, grid: Symbol, *, mode: Mode = "linear", padding_mode: Padding = "zeros", align_corners: bool = False
) -> Lazy:
    """Images interpolated at the points of a grid, with derivatives by both.

    X: [N, C, *sizes], with any number of spatial axes.
    grid: [N, *points, axes]: coordinates from −1 to 1, that of the last axis first.
    Y: [N, C, *points].
    mode: The interpolation. `nearest` rounds halves to even.
    padding_mode: What lies outside an image: zeros, its nearest cell, or its mirror image.
    align_corners: Whether −1 and 1 are the centres of the end cells, and not their outer edges.
    """
    (batch, channels), sizes, points = x.shape[:2], x.shape[2:], math.prod(grid.shape[1:-1])
    dtype = FLOAT32 if x.dtype == grid.dtype == FLOAT32 else FLOAT64
    flat = Node("Cast", reshaped(grid, (batch, points, len(sizes))), to=dtype)
    axes = []
    for position, size in enumerate(sizes):
        unit = reshaped(Node("Gather", flat, len(sizes) - 1 - position, axis=2), (batch, 1, points))
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if padding_mode != "reflection":  # Further out nothing changes, and infinity has no distance from a cell.
            at = Node("Clip", at, -3, size + 2)
        taps = taps_around(at, mode, dtype)
        axes.append(taps._replace(cells=_inside(taps.cells, size, padding_mode, align_corners)))
    cells = cells_of(x if x.dtype == dtype else Node("Cast", x, to=dtype), x.shape)
    values = Node(BLEND, cells, *combined(axes, sizes, batch, points))
    return reshaped(transposed(values, 0, 2, 1), (batch, channels, *grid.shape[1:-1]))


def _grid_shape(theta: Spec, size: Array) -> Shape:
    sizes = checked_sizes(listed(size, "size"), "size")
    require(len(sizes) in (4, 5), "size", f"needs size to be [N, C, H, W] or [N, C, D, H, W], not {list(sizes)}.")
    require_shape(theta, (sizes[0], len(sizes) - 2, len(sizes) - 1), "theta")
    return (sizes[0], *sizes[2:], len(sizes) - 2)


def _affine_samples(draw: Draw) -> Sample:
    batch, rank = draw.size(), draw.integer(2, 3)
    size = [batch, 1, *[draw.integer(1, 3) for _ in range(rank)]]
    return Sample(draw.floats((batch, rank, rank + 1)), size, align_corners=draw.flag())


@composite(
    "AffineGrid(theta, size: int64) -> grid",
    onnx=True,
    shape=_grid_shape,
    decides_shape=["size"],
    example=Sample([[[0.0, -1.0, 0.0], [1.0, 0.0, 0.5]]], [1, 1, 2, 2]),
    samples=_affine_samples,
    large=lambda draw: Sample(draw.floats((8, 2, 3)), [8, 3, 256, 256]),
)
def affine_grid(theta: Symbol, size: Array, *, align_corners: bool = False) -> Lazy:
    """The centres of an image's cells, each moved by an affine map, as a grid for GridSample.

    theta: A matrix for each image: [N, 2, 3] or [N, 3, 4].
    size: The shape of the images to make: [N, C, H, W] or [N, C, D, H, W].
    grid: [N, H, W, 2] or [N, D, H, W, 3].
    align_corners: Whether −1 and 1 are the centres of the end cells, and not their outer edges. One cell alone lies at
        −1 then.
    """
    batch, _, *sizes = size.tolist()
    rank, columns = len(sizes), [Node("Expand", np.ones((), theta.dtype), (*sizes, 1))]
    for position, count in enumerate(sizes):
        span = max(count - align_corners, 1)
        centres = (counting(count, theta.dtype) * 2 - (span if align_corners else count - 1)) / span
        columns.append(Node("Expand", reshaped(centres, (count, *[1] * (rank - position))), (*sizes, 1)))
    points = reshaped(Node("Concat", *reversed(columns), axis=-1), (math.prod(sizes), rank + 1))
    return reshaped(points @ transposed(theta, 0, 2, 1), (batch, *sizes, rank))
