"""Where a sliding window stands on each spatial axis: the geometry that convolution and pooling share."""

import functools
import itertools
import math
from typing import Any, Literal, NamedTuple

from numpy.lib.stride_tricks import as_strided

from ops import Array, Draw, DType, Ints, Shape, Values, require
from ops.formula import fused
from ops.runtime.acts import assign
from ops.runtime.layout import empty

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]

FEW_CHANNELS = 8
_SHORT_ROW = 16

WINDOW_DOC = """
auto_pad: NOTSET uses `pads` and VALID pads nothing. The SAME modes pad so that the stride alone scales each axis,
    with any odd cell at the end (UPPER) or the start (LOWER).
dilations: The distance between the window's cells on each spatial axis, 1 by default.
kernel_shape: The number of the window's cells on each spatial axis.
pads: The padding at the start of each spatial axis, then at the end of each, 0 by default.
strides: The window's step on each spatial axis, 1 by default.
input_shape: The shape of X.
"""


def _clipped(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """Which terms of an arithmetic sequence lie in range(size), and where."""
    first = max(-(start // step), 0)
    stop = max(min(-((start - size) // step), count), first)
    begin = start + first * step
    return slice(first, stop), slice(begin, begin + (stop - first) * step, step)


class Axis(NamedTuple):
    """Cell `tap` of window `k` lies at `k * stride + tap * dilation - before`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    windows: int

    @property
    def extent(self) -> int:
        """The distance from the first window's start to the last one's end."""
        return (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def covered(self) -> int:
        """The length of the image together with the padding that the windows reach."""
        return max(self.before, 0) + max(self.size, self.extent - self.before)

    def reach(self, tap: int) -> tuple[slice, slice]:
        """The windows that have this tap in the image, and its cells."""
        return _clipped(tap * self.dilation - self.before, self.stride, self.windows, self.size)

    def held(self, window: int) -> tuple[slice, slice]:
        """The taps that this window has in the image, and their cells."""
        return _clipped(window * self.stride - self.before, self.dilation, self.kernel, self.size)

    def mirrored(self) -> "Axis":
        """The window that gathers what this one spreads, at a stride of 1."""
        reach = (self.kernel - 1) * self.dilation
        return self._replace(size=self.windows, windows=self.size, before=reach - self.before, after=reach - self.after)


Window = tuple[Axis, ...]
Index = tuple[Any, ...]


def spatial_sizes(shape: Shape, at: str) -> Shape:
    require(len(shape) >= 3, at, f"needs {at} to have a batch, a channel and a spatial axis, but it has {list(shape)}.")
    require(min(shape) >= 0, at, f"needs {at} to have no negative size.")
    return shape[2:]


def listed(values: Ints | None, length: int, least: int, at: str, signed: bool = False) -> Ints:
    """A list attribute, whose entries default to the least that they may be."""
    if values is None:
        return (least,) * length
    require(len(values) == length, at, f"needs {length} numbers in {at}, but there are {len(values)}.")
    require(signed or min(values) >= least, at, f"needs each of {at} to be at least {least}.")
    return values


def padding_before(total: int, auto_pad: str) -> int:
    return max(total, 0) // 2 if auto_pad == "SAME_UPPER" else (max(total, 0) + 1) // 2


@functools.lru_cache(maxsize=256)
def slide(
    sizes: Shape,
    kernel: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    cropping: bool = False,
) -> Window:
    """The checked geometry of a window over `sizes`. With `cropping`, pads may be negative."""
    rank = len(sizes)
    kernel = listed(kernel, rank, 1, "kernel_shape")
    strides, dilations = listed(strides, rank, 1, "strides"), listed(dilations, rank, 1, "dilations")
    pads = listed(pads, 2 * rank, 0, "pads", signed=cropping)
    require(auto_pad == "NOTSET" or not any(pads), "pads", "takes pads or auto_pad, but not both.")
    axes = []
    for size, cells, stride, dilation, before, after in zip(
        sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = (cells - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            windows = -(-size // stride)
            total = max((windows - 1) * stride + span - size, 0)
            before = padding_before(total, auto_pad)
            after = total - before
        else:
            room = before + size + after - span
            windows = room // stride + 1
            if ceil_mode and auto_pad == "NOTSET":
                windows += room % stride > 0
                windows -= (windows - 1) * stride >= before + size
            require(windows > 0, "X", f"cannot fit a window that spans {span} in a padded axis of {room + span}.")
        require(span + abs(before) + abs(after) < 2**56, "pads", "needs pads and a window that span less than 2^56.")
        # A step that is never taken may be too large for an array's strides.
        axes.append(
            Axis(size, cells, stride if windows > 1 else 1, dilation if cells > 1 else 1, before, after, windows)
        )
    return tuple(axes)


def window_counts(axes: Window) -> Shape:
    return tuple(axis.windows for axis in axes)


def is_pointwise(axes: Window) -> bool:
    return all(axis.kernel == 1 and axis.size == axis.windows == axis.extent and not axis.before for axis in axes)


def is_planar(x: Array) -> bool:
    """Whether each channel of (batch, channel, *spatial) lies apart in memory, and not each position."""
    return x.strides[1] != x.itemsize


def stays_planar(x: Array) -> bool:
    """Whether a convolution keeps that order for its result. Otherwise it turns to channels-last, which is faster.

    So a network turns at its first layer, unless another op, such as a reshape into groups, keeps turning it back.
    """
    return is_planar(x) and x.shape[1] >= FEW_CHANNELS and x.shape[-1] >= _SHORT_ROW


def channels_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Array) -> Array:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def new_image(shape: Shape, dtype: DType, planar: bool) -> Array:
    """An empty array of (outer, ..., channel). If `planar`, the channels come second in memory."""
    return channels_last(empty((shape[0], shape[-1], *shape[1:-1]), dtype)) if planar else empty(shape, dtype)


@functools.lru_cache(maxsize=256)
def overlap(axes: Window) -> tuple[Index, Index, list[Index]]:
    """Where an image and its padded form, both (..., *spatial, channel), hold the same cells, and the padding."""
    inner, outer, borders = [], [], []
    for position, axis in enumerate(axes):
        start = max(-axis.before, 0)
        stop = max(min(axis.size, axis.extent - axis.before), start)
        inner.append(slice(start, stop))
        outer.append(slice(start + axis.before, stop + axis.before))
        sides = ((0, start + axis.before), (stop + axis.before, axis.extent))
        borders += [(..., slice(a, b), *[slice(None)] * (len(axes) - position)) for a, b in sides if a < b]
    return (..., *inner, slice(None)), (..., *outer, slice(None)), borders


def padded(image: Array, axes: Window, planar: bool) -> Array:
    """The cells of (outer, ..., *spatial, channel) that the windows cover, with zeros for those outside it."""
    inner, outer, borders = overlap(axes)
    if not borders and planar == (image.strides[-1] != image.itemsize):
        return image[inner]
    lead = image.shape[: -len(axes) - 1]
    result = new_image((*lead, *[axis.extent for axis in axes], image.shape[-1]), image.dtype, planar)
    for border in borders:
        assign(result[border], 0)
    assign(result[outer], image[inner])
    return result


class Phase(NamedTuple):
    """Cells of an image that lie whole strides apart, and so meet the same taps. Each field covers all axes."""

    cells: tuple[slice, ...]
    taps: tuple[slice, ...]
    windows: tuple[slice, ...]
    """The part of the padded grid of windows from which the cells gather."""
    axes: Window
    """How they gather from it."""


def _phases_along(axis: Axis) -> tuple[Axis, list[tuple[slice, slice, slice, Axis]]]:
    common = math.gcd(axis.stride, axis.dilation)
    period, gap = axis.stride // common, axis.dilation // common
    found = []
    for last_tap in range(max(axis.kernel - period, 0), axis.kernel):
        window, cell = divmod(last_tap * axis.dilation - axis.before, axis.stride)
        if count := len(range(cell, axis.size, axis.stride)):
            taps = last_tap // period + 1
            gathering = Axis(axis.windows, taps, 1, gap if taps > 1 else 1, window, 0, count)
            found.append((slice(cell, None, axis.stride), slice(last_tap, None, -period), gathering))
    before = max([own.before for *_, own in found], default=0)
    extent = max([before - own.before + own.extent for *_, own in found], default=0)
    whole = Axis(axis.windows, 1, 1, 1, before, 0, extent)
    return whole, [(cells, taps, slice(before - own.before, None), own) for cells, taps, own in found]


@functools.lru_cache(maxsize=256)
def phases(axes: Window) -> tuple[Window, list[Phase]]:
    """A transposed convolution as plain ones: how to pad the grid of windows, and each phase that meets a tap."""
    whole, parts = zip(*map(_phases_along, axes), strict=True)
    return whole, [Phase(*zip(*chosen, strict=True)) for chosen in itertools.product(*parts)]


def window_view(padded: Array, axes: Window) -> Array:
    """A padded image of (..., *spatial, channel) seen as (..., *windows, channel, *kernel)."""
    lead = padded.ndim - len(axes) - 1
    spatial = list(zip(axes, padded.strides[lead:-1], strict=True))
    between = [axis.stride * step for axis, step in spatial]
    within = [axis.dilation * step for axis, step in spatial]
    shape = (*padded.shape[:lead], *window_counts(axes), padded.shape[-1], *(axis.kernel for axis in axes))
    return as_strided(padded, shape, (*padded.strides[:lead], *between, padded.strides[-1], *within))


@fused
def added(a: Values, b: Values) -> Values:
    """For a window's taps, whose runs in memory are too short for NumPy's own loop."""
    return a + b


@fused
def copied(x: Values) -> Values:
    return x


def draw_window(draw: Draw) -> tuple[Shape, dict[str, Any]]:
    """Spatial sizes, and the attributes of a window that always holds a cell of them."""
    rank = draw.choice(1, 2, 2, 3)
    kernel = [draw.integer(1, 3) for _ in range(rank)]
    attrs: dict[str, Any] = {"kernel_shape": kernel}
    for name in ("strides", "dilations"):
        if draw.flag():
            attrs[name] = [draw.integer(1, 3) for _ in range(rank)]
    if draw.flag():
        attrs["pads"] = [draw.integer(0, cells - 1) for cells in kernel * 2]
    else:
        attrs["auto_pad"] = draw.choice("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
    dilations = attrs.get("dilations", [1] * rank)
    return tuple((cells - 1) * gap + draw.integer(1, 5) for cells, gap in zip(kernel, dilations, strict=True)), attrs
