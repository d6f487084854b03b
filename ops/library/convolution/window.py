"""Where a sliding window stands on each spatial axis: the geometry that convolution and pooling share."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops import Array, Draw, DType, Ints, Shape, require

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]

WINDOW_DOC = """
auto_pad: NOTSET uses `pads` and VALID pads nothing. The SAME modes pad so that the stride alone scales each axis,
    with any odd cell at the end (UPPER) or the start (LOWER).
dilations: The distance between the window's cells on each spatial axis, 1 by default.
kernel_shape: The number of the window's cells on each spatial axis.
pads: The padding at the start of each spatial axis, then at the end of each, 0 by default.
strides: The window's step on each spatial axis, 1 by default.
input_shape: The shape of X.
"""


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

    def mirrored(self) -> "Axis":
        """The window that gathers what this one spreads, at a stride of 1."""
        reach = (self.kernel - 1) * self.dilation
        return self._replace(size=self.windows, windows=self.size, before=reach - self.before, after=reach - self.after)


Axes = tuple[Axis, ...]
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
) -> Axes:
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


def window_counts(axes: Axes) -> Shape:
    return tuple(axis.windows for axis in axes)


def overlap(axes: Axes) -> tuple[Index, Index]:
    """Where an image and its padded form, both (..., *spatial, channel), hold the same cells."""
    inner, outer = [], []
    for axis in axes:
        start = max(-axis.before, 0)
        stop = max(min(axis.size, axis.extent - axis.before), start)
        inner.append(slice(start, stop))
        outer.append(slice(start + axis.before, stop + axis.before))
    return (..., *inner, slice(None)), (..., *outer, slice(None))


def window_view(padded: Array, axes: Axes) -> Array:
    """A padded image of (..., *spatial, channel) seen as (..., *windows, channel, *kernel)."""
    lead = padded.ndim - len(axes) - 1
    spatial = list(zip(axes, padded.strides[lead:-1], strict=True))
    between = [axis.stride * step for axis, step in spatial]
    within = [axis.dilation * step for axis, step in spatial]
    shape = (*padded.shape[:lead], *window_counts(axes), padded.shape[-1], *(axis.kernel for axis in axes))
    return as_strided(padded, shape, (*padded.strides[:lead], *between, padded.strides[-1], *within))


def memory_order(x: Array) -> list[int]:
    """The axes of `x` from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]) if x.shape[axis] > 1 else -np.inf)


def allocate(shape: Shape, dtype: DType, order: Sequence[int], zeroed: bool = False) -> Array:
    """A new array whose axes lie in memory in the given order."""
    memory = (np.zeros if zeroed else np.empty)([shape[axis] for axis in order], dtype)
    return memory.transpose(sorted(range(len(order)), key=order.__getitem__))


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
