"""Regions of images pooled to one size."""

import itertools
from typing import Literal

import numpy as np

from ops import Array, Draw, I, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, Tensor, checkpoint, composite, require
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.convolution.window import listed
from ops.library.vision.blending import BLEND, Taps, combined, counting, taps_around, transposed, with_zero_row
from opserve.dtypes import INT64


def _check_regions(x: Spec, rois: Tensor, width: int) -> None:
    fits = x.ndim == 4 and all(x.shape[2:])
    require(fits, "X", f"needs X to be [N, C, H, W] with cells to read, but it has the shape {list(x.shape)}.")
    fits = rois.ndim == 2 and rois.shape[1] == width
    require(fits, "rois", f"needs rois to have the shape [any, {width}], but it has {list(rois.shape)}.")


def _aligned_shape(
    x: Spec, rois: Array, batch_indices: Spec, *, output_height: int, output_width: int, sampling_ratio: int
) -> Shape:
    _check_regions(x, rois, 4)
    require_shape(batch_indices, rois.shape[:1], "batch_indices")
    require(output_height > 0, "output_height", "needs output_height to be 1 or more.")
    require(output_width > 0, "output_width", "needs output_width to be 1 or more.")
    require(sampling_ratio >= 0, "sampling_ratio", "needs sampling_ratio to be 0 or more.")
    return (len(rois), x.shape[1], output_height, output_width)


def _boxes(draw: Draw, count: int, size: int) -> Array:
    corners = draw.floats((count, 2), -1, size * 0.6)
    return np.hstack([corners, corners + draw.floats((count, 2), 0.2, size * 0.6)])


def _align_samples(draw: Draw) -> Sample:
    count = draw.integer(1, 3)
    return Sample(
        draw.floats((2, draw.integer(1, 2), 3, 4)),
        _boxes(draw, count, 4),
        draw.integers((count,), 0, 1),
        mode=draw.choice("avg", "avg", "max"),
        coordinate_transformation_mode=draw.choice("half_pixel", "output_half_pixel"),
        output_height=draw.integer(1, 2),
        output_width=draw.integer(1, 2),
        sampling_ratio=draw.integer(0, 2),
        spatial_scale=draw.choice(1.0, 0.5),
    )


@np.errstate(all="ignore")
def _sample_counts(starts: Array, ends: Array, bins: int, least: float) -> Array:
    """One sample or more for each cell that a bin spans."""
    counts: Array = np.ceil(np.maximum(ends - starts, least) / bins)
    require(np.isfinite(counts).all(), "rois", "needs finite rois unless sampling_ratio is given.", "invalid_value")
    return counts


def _bin_taps(start: Lazy, step: Lazy, bin_of: Lazy, counts: Array, size: int, averaged: bool) -> Taps:
    """Along one axis, the two taps of each sample of each bin of each region: [1, samples · 2, regions · bins]."""
    dtype, most = counts.dtype, int(min(counts.max(initial=1), 2**40))
    shares = np.maximum(counts, 1)[:, None]
    numbers = reshaped(counting(most, dtype), (most, 1, 1))
    # A region with fewer samples than the most repeats its last, which a mean then leaves out.
    at = start + bin_of * step + (Node("Min", numbers, shares - 1) + 0.5) * step / shares
    counted = numbers < counts[:, None] if averaged else counts[:, None] > 0
    inside = reshaped((at >= -1) & (at <= size) & counted, (most, 1, -1))
    taps = taps_around(reshaped(Node("Clip", at, 0, size - 1), (most, 1, -1)), "linear", dtype)
    cells = Node("Where", inside, Node("Min", taps.cells, size - 1), -1)
    return Taps(reshaped(cells, (1, 2 * most, -1)), reshaped(taps.weights, (1, 2 * most, -1)), 2 * most)


@composite(
    "RoiAlign(X, rois, batch_indices: int64) -> Y",
    onnx=True,
    shape=_aligned_shape,
    decides_shape=["rois"],
    example=Sample([[[[1.0, 2.0], [3.0, 5.0]]]], [[0.25, 0.5, 1.5, 1.75]], [0]),
    samples=_align_samples,
    large=lambda draw: Sample(
        draw.floats((2, 256, 50, 50)), _boxes(draw, 100, 50), draw.integers((100,), 0, 1),
        output_height=7, output_width=7, sampling_ratio=2,
    ),
)  # fmt: skip
def roi_align(
    x: Symbol,
    rois: Array,
    batch_indices: Symbol,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Lazy:
    """Each region of an image cut into bins, and each bin pooled from samples that are interpolated linearly.

    X: [N, C, H, W].
    rois: [regions, 4]: x₁, y₁, x₂, y₂.
    batch_indices: The image that each region lies in.
    Y: [regions, C, output_height, output_width].
    coordinate_transformation_mode: `half_pixel` has the centre of the first cell at 0.5. The other has it at 0, and
        makes a region at least one cell wide.
    mode: The mean of the samples, or the greatest of the weighted cells that they are summed from.
    output_height: The number of bins down.
    output_width: The number of bins across.
    sampling_ratio: The number of samples along each axis of a bin. With 0 it is the bin's size, rounded up.
    spatial_scale: The factor that turns the coordinates of rois into cells of X.
    """
    (images, channels, *sizes), bins = x.shape, (output_height, output_width)
    is_shifted, cells = coordinate_transformation_mode == "half_pixel", sizes[0] * sizes[1]
    each, regions = output_height * output_width, len(rois)
    corners, places = I(1) * spatial_scale - 0.5 * is_shifted, counting(each, INT64)
    with np.errstate(all="ignore"):
        known = rois.astype(x.dtype) * x.dtype.type(spatial_scale) - x.dtype.type(0.5 * is_shifted)
    axes, samples = [], np.ones(regions, x.dtype)
    for k, bin_of in enumerate((places / output_width, Node("Mod", places, output_width))):
        start, end = (Node("Gather", corners, [column], axis=1) for column in (1 - k, 3 - k))
        step = (end - start if is_shifted else Node("Max", end - start, 1)) / bins[k]
        if sampling_ratio:
            counts = np.full(regions, sampling_ratio, x.dtype)
        else:
            counts = _sample_counts(known[:, 1 - k], known[:, 3 - k], bins[k], 0 if is_shifted else 1)
        with np.errstate(over="ignore"):
            samples = samples * np.maximum(counts, 1)
        axes.append(_bin_taps(start, step, Node("Cast", bin_of, to=x.dtype), counts, sizes[k], mode == "avg"))
    within, weights = combined(axes, tuple(sizes), 1, regions * each, images * cells)
    taps = axes[0].width * axes[1].width
    firsts = reshaped(Node("Gather", counting(images, INT64) * cells, batch_indices), (regions, 1))
    indices = reshaped(Node("Cast", within, to=INT64), (taps, regions, each)) + firsts
    table = with_zero_row(reshaped(transposed(x, 0, 2, 3, 1), (1, images * cells, channels)))
    if mode == "avg":
        shares = reshaped(weights, (taps, regions, each)) / samples[:, None]
        pooled = Node(BLEND, table, *(reshaped(part, (1, taps, regions * each)) for part in (indices, shares)))
    else:
        terms = Node(BLEND, table, *(reshaped(part, (1, 1, taps * regions * each)) for part in (indices, weights)))
        pooled = Node("ReduceMax", reshaped(terms, (taps, regions * each, channels)), [0])
    return transposed(reshaped(pooled, (regions, *bins, channels)), 0, 3, 1, 2)


def _spans(first: int, last: int, bins: int, size: int) -> list[tuple[int, int]]:
    """The cells of each bin along one axis, with the edges rounded in float32 as Caffe's are."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(bins))
    starts, ends = (np.clip(x.astype(INT64) + first, 0, size).tolist() for x in (np.floor(edges), np.ceil(edges)))
    return list(zip(starts, ends[1:], strict=False))


def _greatest_cells(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float) -> Array:
    """The flat position in X of each bin's maximum, or −1 for a bin with no cell."""
    images, channels, height, width = x.shape
    is_known = ((rois[:, 0] >= 0) & (rois[:, 0] < images)).all()
    require(is_known, "rois", f"needs each region to name one of the {images} images.", "index_out_of_range")
    scaled = rois[:, 1:] * rois.dtype.type(spatial_scale)
    require((abs(scaled) < 2**31).all(), "rois", "needs corners within 2³¹ cells of the image.", "invalid_value")
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(INT64).tolist()
    found = np.full((len(rois), *pooled_shape, channels), -1)
    cells, planes = np.ascontiguousarray(x.transpose(0, 2, 3, 1)), np.arange(channels) * height * width
    for places, image, (left, top, right, bottom) in zip(found, rois[:, 0].astype(INT64), corners, strict=True):
        rows, columns = _spans(top, bottom, pooled_shape[0], height), _spans(left, right, pooled_shape[1], width)
        for place, ((y0, y1), (x0, x1)) in zip(
            places.reshape(-1, channels), itertools.product(rows, columns), strict=True
        ):
            checkpoint()
            if y0 < y1 and x0 < x1:
                down, across = np.divmod(cells[image, y0:y1, x0:x1].reshape(-1, channels).argmax(0), x1 - x0)
                place[:] = down * width + across + (planes + ((image * channels * height + y0) * width + x0))
    return found.transpose(0, 3, 1, 2)


def _pooled_shape(x: Spec, rois: Spec, *, pooled_shape: Ints) -> Shape:
    _check_regions(x, rois, 5)
    return (rois.shape[0], x.shape[1], *listed(pooled_shape, 2, 1, "pooled_shape"))


def _pooling_work(x: Spec, rois: Spec, *, pooled_shape: Ints) -> int:
    (down, across), (_, channels, height, width) = pooled_shape, x.shape
    return rois.shape[0] * (50 * channels * (height + 2 * down) * (width + 2 * across) + 500_000 * down * across)


_GREATEST_CELLS = unlisted(
    "RoiArgMax(X, rois) -> Y: int64", _greatest_cells, shape=_pooled_shape, work=_pooling_work, breaks_ties=True
)


def _numbered_boxes(draw: Draw, count: int, size: int) -> Array:
    return np.hstack([draw.integers((count, 1), 0, 1), np.floor(_boxes(draw, count, size)) + 0.25])


@composite(
    "MaxRoiPool(X, rois) -> Y",
    onnx=True,
    shape=_pooled_shape,
    no_gradient=["rois"],
    example=Sample([[[[1.0, 2.0, 0.0], [3.0, 5.0, 4.0]]]], [[0.0, 0.0, 0.0, 2.0, 1.0]], pooled_shape=[1, 3]),
    samples=lambda draw: Sample(
        draw.floats((2, 2, 3, 4)), _numbered_boxes(draw, draw.size(), 5), pooled_shape=[draw.integer(1, 2), 2]
    ),
    large=lambda draw: Sample(draw.floats((2, 256, 50, 50)), _numbered_boxes(draw, 32, 50), pooled_shape=[7, 7]),
)
def max_roi_pool(x: Symbol, rois: Symbol, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Lazy:
    """Each region of an image rounded to whole cells and cut into bins, and the maximum of each bin, or 0 if empty.

    X: [N, C, H, W].
    rois: [regions, 5]: the image's number, x₁, y₁, x₂, y₂. Both corners are included.
    Y: [regions, C, *pooled_shape].
    pooled_shape: The number of bins down and across.
    spatial_scale: The factor that turns the coordinates of rois into cells of X.
    """
    places = Node(_GREATEST_CELLS, x, rois, pooled_shape=pooled_shape, spatial_scale=spatial_scale)
    return Node("Gather", Node("Pad", reshaped(x, (x.size,)), [0, 1]), places)
