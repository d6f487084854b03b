"""One checked convolution: what it costs, and which method computes it."""

import math
from typing import NamedTuple

import numpy as np

from ops import Array, Shape
from ops.library.convolution import columns, winograd
from ops.library.convolution.window import Axes, window_counts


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
        return math.prod(self.image[:2]) * math.prod(max(axis.extent, axis.size + axis.kernel) for axis in self.axes)

    @property
    def work(self) -> int:
        places = max(math.prod(window_counts(self.axes)), 1)
        unfolded = math.prod(self.image[:2]) * places * math.prod(self.filters[2:])
        return self.flops + 256 * unfolded + 64 * self._padded

    @property
    def _tiled(self) -> bool:
        return self.group == 1 and winograd.pays(self.image[0], self.filters, self.axes)

    def scratch(self, itemsize: int) -> int:
        piece = 2 * min(columns.piece_size(self.filters), self.flops)
        if self._tiled:
            piece = max(piece, winograd.scratch(self.image[0], self.filters, self.axes))
        return itemsize * (2 * self._padded + 2 * math.prod(self.features) + 4 * math.prod(self.filters) + piece)

    def apply(self, x: Array, w: Array, bias: Array | None = None, transposed: bool = False) -> Array:
        """The features of the image `x`, or if `transposed` the image that the features `x` spread into."""
        if not self.flops:
            y = np.zeros(self.image if transposed else self.features, x.dtype)
            return y if bias is None else y + bias.reshape(-1, *[1] * len(self.axes))
        if (
            winograd.allowed(w)
            and self._tiled
            and (finite := winograd.convolve(x, w, bias, self.axes, transposed)) is not None
        ):
            return finite
        return (columns.spread if transposed else columns.convolve)(x, w, bias, self.axes, self.group)
