"""One checked convolution: what it costs, and which method computes it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ops import Array, DType, Shape, Spec
from ops.core.methods import Method, Packer, Setting
from ops.formula.loop import scratch_of_rows
from ops.library.convolution import columns, depthwise, ties, winograd
from ops.library.convolution.window import Axes, is_pointwise, window_counts
from ops.runtime.parallel import most_threads, threads_for
from opserve.dtypes import FLOAT32, widened

_TINY = 256
_WORK_TO_UNIFY = 8000
"""For each window."""


class Convolution(NamedTuple):
    """A checked convolution from `image` to `features`, or the other way if `transposed`."""

    image: Shape
    filters: Shape
    axes: Axes
    group: int
    transposed: bool = False

    @property
    def features(self) -> Shape:
        return (self.image[0], self.filters[0], *window_counts(self.axes))

    @property
    def result(self) -> Shape:
        return self.image if self.transposed else self.features

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.features) * math.prod(self.filters[1:])

    @property
    def _padded(self) -> int:
        return math.prod(self.image[:2]) * math.prod(axis.covered for axis in self.axes)

    @property
    def work(self) -> int:
        places = max(math.prod(window_counts(self.axes)), 1)
        unfolded = math.prod(self.image[:2]) * places * math.prod(self.filters[2:])
        return self.flops + 256 * unfolded + 64 * self._padded

    def scratch(self, itemsize: int) -> int:
        piece = 2 * min(columns.piece_size(self.filters), self.flops) * most_threads(self.flops)
        by_tap = self.transposed and columns.spreads_in_two_steps(self.filters, self.axes, self.group)
        images = 2 + by_tap * self.filters[-1]
        return itemsize * (images * self._padded + 2 * math.prod(self.features) + 3 * math.prod(self.filters) + piece)

    def method(self, dtype: DType, setting: Setting) -> Method:
        """The way to compute the result from the source, the filters and perhaps a bias."""
        packed = setting.stored.get(1, Packer())
        product: Callable[[Array, Array, Packer], Array]
        scratch, work, threads = 0, 0, most_threads(self.flops)
        formulas = scratch_of_rows(self.flops, min(self.flops, max(self.filters[1], depthwise.LONGEST_SUM)))
        if not self.flops:
            name, product = "zeros", lambda x, *_: np.zeros(self.result, x.dtype)
        elif depthwise.applies(self.filters, self.group):
            name, product, scratch = "depthwise", self._depthwise, formulas
        elif setting.ties_matter and self._is_tiny:
            name, product, scratch = "tiny", self._tiny, formulas
        elif self.group == 1 and is_pointwise(self.axes):
            source = Spec(widened(dtype), self.features if self.transposed else self.image)
            mix = columns.channel_mixer(source, self.filters, packed, self.transposed)
            name, product = "pointwise", lambda x, w, _: mix(x, w)
        elif packed.is_stored and widened(dtype) == FLOAT32 and self._suits_winograd:
            name, product = "winograd", self._winograd
            scratch = formulas + 4 * (
                threads * winograd.scratch(self.image[0], self.filters, self.axes) + 2 * math.prod(self.result)
            )
        else:
            name, product = "columns", self._mirrored if self._gathers(packed.is_stored) else self._columns
        # A formula treats every window alike, and so needs no help with ties.
        unifies = setting.ties_matter and all(self.image) and name not in ("zeros", "depthwise", "tiny")
        if unifies:
            name += " with exact ties"
            work = _WORK_TO_UNIFY * self.group * math.prod(self.result) // self.result[1]
            scratch += formulas + 128 * self.group * self._padded // self.image[1] + 8 * math.prod(self.result)

        def kernel(source: Array, w: Array, bias: Array | None = None) -> Array:
            result = product(source, w, packed)
            if unifies:
                ties.unify(source, result, self.axes, self.group, self.transposed)
            if bias is not None:
                result += bias.reshape(-1, *[1] * len(self.axes))
            return result

        return Method(name, kernel, scratch, work)

    def __call__(self, source: Array, w: Array, bias: Array | None = None) -> Array:
        return self.method(source.dtype, Setting()).kernel(source, w, bias)

    def weight_gradient(self, x: Array, dy: Array) -> Array:
        if not dy.size:
            return np.zeros(self.filters, x.dtype)
        if depthwise.applies(self.filters, self.group):
            return depthwise.correlate(x, dy, self.axes)
        return columns.correlate(x, dy, self.filters, self.axes, self.group)

    @property
    def _is_tiny(self) -> bool:
        """Whether a formula takes less time than a matrix product whose ties must then be made exact."""
        few_weights = math.prod(self.filters) <= _TINY * self.group
        return few_weights and not self.transposed and len(self.axes) <= 3 and all(self.image)

    @property
    def _suits_winograd(self) -> bool:
        return self.group == 1 and winograd.pays(self.image[0], self.filters, self.axes)

    @property
    def _mirror(self) -> Axes:
        return tuple(axis.mirrored() for axis in self.axes)

    def _gathers(self, is_stored: bool) -> bool:
        """Whether to transpose by convolving with flipped filters, which copies windows where spreading adds them."""
        same_size = all(axis.stride == 1 and axis.size == axis.windows for axis in self.axes)
        cheap_to_flip = is_stored or 4 * math.prod(self.filters) < math.prod(self.features)
        return self.transposed and same_size and cheap_to_flip and self.features[1] <= 2 * self.image[1]

    def _columns(self, source: Array, w: Array, packed: Packer) -> Array:
        run = columns.spread if self.transposed else columns.convolve
        return run(source, w, packed, self.axes, self.group, threads_for(self.flops))

    def _mirrored(self, y: Array, w: Array, packed: Packer) -> Array:
        if not packed(_is_finite, w):
            return self._columns(y, w, packed)
        return columns.convolve(y, w, packed, self._mirror, self.group, threads_for(self.flops), flipped=True)

    def _depthwise(self, source: Array, w: Array, packed: Packer) -> Array:
        if self.transposed and not packed(_is_finite, w):
            return self._columns(source, w, packed)
        return (depthwise.spread if self.transposed else depthwise.convolve)(
            source, packed(depthwise.pack, w), self.axes
        )

    def _tiny(self, x: Array, w: Array, _: Packer) -> Array:
        return depthwise.convolve_tiny(x, w, self.axes, self.group)

    def _winograd(self, source: Array, w: Array, packed: Packer) -> Array:
        filters, axes = packed(winograd.pack, w, self.transposed), self._mirror if self.transposed else self.axes
        result = winograd.convolve(source, filters, axes, threads_for(self.flops))
        flat = result.ravel("K")
        if not math.isfinite(flat.dot(flat)):
            np.copyto(result, self._columns(source, w, packed), where=~np.isfinite(result))
        return result


def _is_finite(w: Array) -> np.bool_:
    """Gathering a transposed convolution pads its source, and the padding would make NaN of an infinite weight."""
    return np.isfinite(w).all()
