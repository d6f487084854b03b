"""One checked convolution: what it costs, and which method computes it."""

import math
from typing import NamedTuple

import numpy as np

from ops import Array, Shape
from ops.library.convolution import columns, depthwise, winograd
from ops.library.convolution.window import Axes, window_counts
from ops.runtime.parallel import most_threads, threads_for


class Convolution(NamedTuple):
    """A checked convolution from `image` to `features`. A transposed one runs the other way."""

    image: Shape
    filters: Shape
    axes: Axes
    group: int

    @property
    def features(self) -> Shape:
        return (self.image[0], self.filters[0], *window_counts(self.axes))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.features) * math.prod(self.filters[1:])

    @property
    def _padded(self) -> int:
        return math.prod(self.image[:2]) * math.prod(max(axis.extent, axis.size) for axis in self.axes)

    @property
    def work(self) -> int:
        places = max(math.prod(window_counts(self.axes)), 1)
        unfolded = math.prod(self.image[:2]) * places * math.prod(self.filters[2:])
        return self.flops + 256 * unfolded + 64 * self._padded

    @property
    def _block_side(self) -> int:
        return winograd.best_side(self.image[0], self.filters, self.axes) if self.group == 1 else 0

    def _by_blocks(self, x: Array, w: Array, bias: Array | None, transposed: bool) -> Array | None:
        side = self._block_side if winograd.allowed(w) else 0
        return winograd.convolve(x, w, bias, self.axes, side, transposed, threads_for(self.flops)) if side else None

    def scratch(self, itemsize: int) -> int:
        piece = 2 * min(columns.piece_size(self.filters), self.flops)
        if side := self._block_side:
            piece = max(piece, winograd.scratch(self.image[0], self.filters, self.axes, side))
        piece *= most_threads(self.flops)
        return itemsize * (2 * self._padded + 2 * math.prod(self.features) + 3 * math.prod(self.filters) + piece)

    def forward(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        """The features of the image `x`."""
        if not self.flops:
            return _biased(np.zeros(self.features, x.dtype), bias)
        if (y := self._by_blocks(x, w, bias, transposed=False)) is not None:
            return y
        if depthwise.applies(w.shape, self.group):
            return depthwise.convolve(x, w, bias, self.axes, threads_for(depthwise.SLOWDOWN * self.flops))
        return columns.convolve(x, w, bias, self.axes, self.group, threads_for(self.flops))

    def transposed(self, y: Array, w: Array, bias: Array | None = None) -> Array:
        """The image that the features `y` spread into."""
        if not self.flops:
            return _biased(np.zeros(self.image, y.dtype), bias)
        if (x := self._by_blocks(y, w, bias, transposed=True)) is not None:
            return x
        if self._gathers(w):
            flipped = np.flip(w, tuple(range(2, w.ndim))).reshape(self.group, -1, *w.shape[1:]).swapaxes(1, 2)
            flipped = flipped.copy().reshape(self.image[1], -1, *w.shape[2:])
            mirror = Convolution(y.shape, flipped.shape, tuple(axis.mirrored() for axis in self.axes), self.group)
            return mirror.forward(y, flipped, bias)
        if depthwise.applies(w.shape, self.group):
            return _biased(depthwise.spread(y, w, self.axes), bias)
        return _biased(columns.spread(y, w, self.axes, self.group, threads_for(self.flops)), bias)

    def _gathers(self, w: Array) -> bool:
        """Whether to transpose by convolving with flipped filters, which copies windows where spreading adds them."""
        same_size = all(axis.stride == 1 and axis.size == axis.windows for axis in self.axes)
        cheap = self.features[1] <= 2 * self.image[1] and 4 * w.size < math.prod(self.features)
        # The padding that it adds would make NaN of an infinite weight.
        return same_size and cheap and bool(np.isfinite(w).all())


def _biased(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        y += bias.reshape(-1, *[1] * (y.ndim - 2))
    return y
