"""One checked convolution: what it costs, and which method computes it."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ops import Array, DType, Shape, Spec
from ops.core.methods import Method, Packer, Setting
from ops.formula.loop import scratch_of_rows
from ops.library.convolution import columns, depthwise, ties, winograd
from ops.library.convolution.window import Window, is_pointwise, window_counts
from ops.runtime.acts import do
from ops.runtime.parallel import most_threads, threads_for
from opserve.dtypes import FLOAT32, widened

_TINY = 256
_WORK_TO_UNIFY = 8000
"""For each window."""


class Convolution(NamedTuple):
    """A checked convolution from `image` to `features`, or the other way if `transposed`."""

    image: Shape
    filters: Shape
    axes: Window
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
        elements = images * self._padded + 2 * math.prod(self.features) + 3 * math.prod(self.filters) + piece
        longest_row = min(self.flops, max(self.filters[1], depthwise.LONGEST_SUM))
        return itemsize * elements + scratch_of_rows(self.flops, longest_row)

    def method(self, dtype: DType, setting: Setting) -> Method:
        """The way to compute the result from the source, the filters and perhaps a bias."""
        packed = setting.stored.get(1, Packer())
        # Some choices depend on the numbers in the filters.
        return self._method(dtype, setting, packed)._replace(replays=packed.is_stored)

    def _method(self, dtype: DType, setting: Setting, packed: Packer) -> Method:
        if not self.flops:
            return _with_bias(Method("zeros", lambda source, _: np.zeros(self.result, source.dtype)))
        # A formula treats every window alike, so its ties are exact as they are.
        if depthwise.applies(self.filters, self.group):
            if self.transposed:
                return _with_bias(Method("depthwise", partial(self._depthwise_transposed, packed)))
            return Method("depthwise", partial(self._depthwise, packed))
        if setting.ties_matter and self._is_tiny:
            return _with_bias(Method("tiny", partial(depthwise.convolve_tiny, axes=self.axes, group=self.group)))
        method = self._by_products(widened(dtype), packed)
        return _with_bias(self._with_exact_ties(method) if setting.ties_matter and all(self.image) else method)

    def _by_products(self, dtype: DType, packed: Packer) -> Method:
        if self.group == 1 and is_pointwise(self.axes):
            source = Spec(dtype, self.features if self.transposed else self.image)
            return Method("pointwise", columns.channel_mixer(source, self.filters, packed, self.transposed))
        batch = self.image[0]
        if packed.is_stored and dtype == FLOAT32 and self.group == 1 and winograd.pays(batch, self.filters, self.axes):
            pieces = most_threads(self.flops) * winograd.scratch(batch, self.filters, self.axes)
            scratch = dtype.itemsize * (pieces + 2 * math.prod(self.result))
            return Method("winograd", partial(self._winograd, packed), scratch)
        return Method("columns", partial(self._mirrored if self._gathers(packed.is_stored) else self._columns, packed))

    def _with_exact_ties(self, method: Method) -> Method:
        def kernel(source: Array, w: Array) -> Array:
            result = method.kernel(source, w)
            do(ties.unify, source, result, self.axes, self.group, self.transposed)
            return result

        windows = self.group * math.prod(self.result) // self.result[1]
        cells = self.group * self._padded // self.image[1]
        scratch = method.scratch + 128 * windows + 32 * cells + 8 * math.prod(self.result)
        return Method(f"{method.name} with exact ties", kernel, scratch, _WORK_TO_UNIFY * windows)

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
    def _mirror(self) -> Window:
        return tuple(axis.mirrored() for axis in self.axes)

    def _gathers(self, is_stored: bool) -> bool:
        """Whether to transpose by convolving with flipped filters, which copies windows where spreading adds them."""
        same_size = all(axis.stride == 1 and axis.size == axis.windows for axis in self.axes)
        cheap_to_flip = is_stored or 4 * math.prod(self.filters) < math.prod(self.features)
        return self.transposed and same_size and cheap_to_flip and self.features[1] <= 2 * self.image[1]

    def _columns(self, packed: Packer, source: Array, w: Array) -> Array:
        run = columns.spread if self.transposed else columns.convolve
        return run(source, w, packed, self.axes, self.group, threads_for(self.flops))

    def _mirrored(self, packed: Packer, y: Array, w: Array) -> Array:
        if not packed(_is_finite, w):
            return self._columns(packed, y, w)
        return columns.convolve(y, w, packed, self._mirror, self.group, threads_for(self.flops), flipped=True)

    def _depthwise(self, packed: Packer, x: Array, w: Array, bias: Array | None = None) -> Array:
        return depthwise.convolve(x, packed(depthwise.pack, w), self.axes, bias)

    def _depthwise_transposed(self, packed: Packer, y: Array, w: Array) -> Array:
        if not packed(_is_finite, w):
            return self._columns(packed, y, w)
        return depthwise.spread(y, packed(depthwise.pack, w), self.axes)

    def _winograd(self, packed: Packer, source: Array, w: Array) -> Array:
        filters, axes = packed(winograd.pack, w, self.transposed), self._mirror if self.transposed else self.axes
        result = winograd.convolve(source, filters, axes, threads_for(self.flops))
        do(self._mend_infinities, packed, source, w, result)
        return result

    def _mend_infinities(self, packed: Packer, source: Array, w: Array, result: Array) -> None:
        """Only the direct sum tells an infinity from NaN, and it overflows later."""
        flat = result.ravel("K")
        if not math.isfinite(flat.dot(flat)):
            np.copyto(result, self._columns(packed, source, w), where=~np.isfinite(result))


def _with_bias(method: Method) -> Method:
    def kernel(source: Array, w: Array, bias: Array | None = None) -> Array:
        result = method.kernel(source, w)
        if bias is not None:
            do(np.add, result, bias.reshape(-1, *[1] * (result.ndim - 2)), result)
        return result

    return method._replace(kernel=kernel, bias=2)


def _is_finite(w: Array) -> np.bool_:
    """Gathering a transposed convolution pads its source, and the padding would make NaN of an infinite weight."""
    return np.isfinite(w).all()
