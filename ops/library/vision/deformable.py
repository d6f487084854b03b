"""A convolution whose taps each move by an offset of their own."""

import math
from typing import Any

from ops import Draw, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.convolution.window import Window, slide, spatial_sizes, window_counts
from ops.library.vision.blending import BLEND, cells_of, combined, counting, taps_around, transposed


def _shape(x: Spec, w: Spec, offset: Spec, b: Spec | None, mask: Spec | None, **attrs: Any) -> Shape:
    sizes, (batch, channels), group = spatial_sizes(x.shape, "X"), x.shape[:2], attrs["group"]
    for name in ("group", "offset_group"):
        divides = attrs[name] > 0 and channels % attrs[name] == 0
        require(divides, name, f"needs {name} to be positive and to divide the {channels} channels of X.")
    fits = w.ndim == x.ndim and w.shape[1] * group == channels and w.shape[0] % group == 0
    wanted = f"[a multiple of {group}, {channels // group}, and {len(sizes)} more]"
    require(fits, "W", f"needs W to have the shape {wanted}, but it has {list(w.shape)}.")
    require(attrs["kernel_shape"] in (None, w.shape[2:]), "kernel_shape", "needs kernel_shape to agree with W.")
    counts = window_counts(slide(sizes, w.shape[2:], attrs["strides"], attrs["dilations"], attrs["pads"]))
    taps = attrs["offset_group"] * math.prod(w.shape[2:])
    require_shape(offset, (batch, taps * len(sizes), *counts), "offset")
    if b is not None:
        require_shape(b, w.shape[:1], "B")
    if mask is not None:
        require_shape(mask, (batch, taps, *counts), "mask")
    return (batch, w.shape[0], *counts)


def _samples(draw: Draw) -> Sample:
    rank, batch, group, offset_group = (draw.integer(1, 2) for _ in range(4))
    kernel, strides, dilations = (tuple(draw.integer(1, 2) for _ in range(rank)) for _ in range(3))
    pads, channels = tuple(draw.integer(0, 1) for _ in range(2 * rank)), max(group, offset_group)
    counts, taps = window_counts(slide((3,) * rank, kernel, strides, dilations, pads)), offset_group * math.prod(kernel)
    return Sample(
        draw.floats((batch, channels, *[3] * rank)),
        draw.floats((2, channels // group, *kernel)),
        draw.floats((batch, taps * rank, *counts), -1, 1),
        draw.choice(None, draw.floats((2,))),
        draw.choice(None, draw.floats((batch, taps, *counts))),
        group=group, offset_group=offset_group, strides=strides, dilations=dilations, pads=pads,
    )  # fmt: skip


def _by_point(x: Lazy, images: int, axes: Window, components: int) -> Lazy:
    """Offsets or a mask as [images, components, *windows, *kernel]."""
    kernel, counts = [axis.kernel for axis in axes], window_counts(axes)
    moved = transposed(reshaped(x, (images, math.prod(kernel), components, math.prod(counts))), 0, 2, 3, 1)
    return reshaped(moved, (images, components, *counts, *kernel))


@composite(
    "DeformConv(X, W, offset, B?, mask?) -> Y",
    onnx=True,
    shape=_shape,
    params=["W", "B"],
    example=Sample([[[1.0, 2.0, 4.0]]], [[[1.0, -1.0]]], [[[0.5, 0.25], [0.25, -0.5]]]),
    samples=_samples,
    large=lambda draw: Sample(
        draw.floats((2, 64, 32, 32)), draw.floats((64, 64, 3, 3)), draw.floats((2, 18, 32, 32)), pads=[1] * 4
    ),
)
def deform_conv(
    x: Symbol,
    w: Symbol,
    offset: Symbol,
    b: Symbol | None,
    mask: Symbol | None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Lazy:
    """A deformable convolution: each tap reads X a little aside, interpolated linearly, with zeros outside.

    X: [N, C, *sizes].
    W: [M, C / group, *kernel].
    offset: [N, offset_group · taps · axes, *windows]: how far each tap of each window moves along each axis, in cells.
    B: [M], added to each output channel.
    mask: [N, offset_group · taps, *windows]: a factor for each tap of each window.
    Y: [N, M, *windows].
    dilations: The distance between taps on each spatial axis, 1 by default.
    group: The number of groups of channels that are convolved apart.
    kernel_shape: The last axes of W, if given.
    offset_group: The number of groups of channels that have offsets of their own.
    pads: The padding at the start of each spatial axis, then at the end of each, 0 by default.
    strides: The window's step on each spatial axis, 1 by default.
    """
    (batch, channels), sizes, filters = x.shape[:2], x.shape[2:], w.shape[0]
    axes = slide(sizes, w.shape[2:], strides, dilations, pads)
    rank, windows, kernel = len(axes), math.prod(window_counts(axes)), math.prod(w.shape[2:])
    images, points = batch * offset_group, windows * kernel
    offsets, taps = _by_point(offset, images, axes, rank), []
    for k, axis in enumerate(axes):
        starts = reshaped(counting(axis.windows, x.dtype) * axis.stride - axis.before, (-1, *[1] * (2 * rank - k - 1)))
        within = reshaped(counting(axis.kernel, x.dtype) * axis.dilation, (-1, *[1] * (rank - k - 1)))
        at = Node("Clip", Node("Gather", offsets, k, axis=1) + (starts + within), -2, axis.size + 1)
        taps.append(taps_around(reshaped(at, (images, 1, points)), "linear", x.dtype))
    indices, weights = combined(taps, sizes, images, points)
    if mask is not None:
        weights = weights * reshaped(_by_point(mask, images, axes, 1), (images, 1, points))
    read = Node(BLEND, cells_of(x, (images, channels // offset_group, *sizes)), indices, weights)
    read_together = transposed(reshaped(read, (batch, offset_group, points, channels // offset_group)), 0, 2, 1, 3)
    grouped = transposed(reshaped(read_together, (batch, points, group, channels // group)), 0, 2, 1, 3)
    depth = kernel * channels // group
    matrices = reshaped(
        transposed(reshaped(w, (filters, channels // group, kernel)), 0, 2, 1), (group, filters // group, depth)
    )
    y = matrices @ transposed(reshaped(grouped, (batch, group, windows, depth)), 0, 1, 3, 2)
    y_shaped = reshaped(y, (batch, filters, *window_counts(axes)))
    return y_shaped if b is None else y_shaped + reshaped(b, (filters, *[1] * rank))
