"""Resampling along one axis: where each output cell falls in the input, and the weights of its neighbours there."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ops import Array, checkpoint
from ops.runtime.layout import memory_order
from opserve.dtypes import FLOAT64, INT64

_LONG_SUM = 256
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Method(NamedTuple):
    """The attributes of Resize that say how to sample."""

    antialias: bool
    coordinate_transformation_mode: str
    cubic_coeff_a: float
    exclude_outside: bool
    mode: str
    nearest_mode: str


class Stretch(NamedTuple):
    """One axis going from `size` cells to `length`. Its scale is `gain / per`, kept apart so that ties stay exact."""

    axis: int
    size: int
    length: int
    gain: float
    per: float
    start: float
    end: float

    @property
    def idle(self) -> bool:
        return self.size == self.length and self.gain == self.per and (self.start, self.end) == (0, 1)

    def coordinates(self, method: Method) -> Array:
        cells: NDArray[np.float64] = np.arange(self.length, dtype=np.float64)
        last = self.size - 1
        centred = (cells + 0.5) * self.per / self.gain - 0.5
        match method.coordinate_transformation_mode:
            case "asymmetric":
                return cells * self.per / self.gain
            case "align_corners":
                return cells * last / max(self.length - 1, 1)
            case "half_pixel_symmetric":
                return centred + (self.size - self.length * self.per / self.gain) / 2
            case "pytorch_half_pixel" if self.length == 1:
                return cells
            case "tf_crop_and_resize" if self.length == 1:
                return cells + (self.start + self.end) * last / 2
            case "tf_crop_and_resize":
                return self.start * last + cells * (self.end - self.start) * last / (self.length - 1)
        return centred

    def outside(self, method: Method) -> Array:
        """The output cells that take the extrapolation value."""
        if method.coordinate_transformation_mode != "tf_crop_and_resize":
            return np.empty(0, INT64)
        at = self.coordinates(method)
        return np.flatnonzero((at < 0) | (at > self.size - 1))

    def nearest(self, method: Method) -> Array:
        return _ROUNDINGS[method.nearest_mode](self.coordinates(method)).clip(0, self.size - 1).astype(INT64)

    def _narrowing(self, method: Method) -> float:
        return min(self.gain / self.per, 1.0) if method.antialias else 1.0

    def taps(self, method: Method) -> int:
        """How many input cells one output cell reads."""
        if method.mode == "nearest" or not self.length:
            return 1
        return 2 * math.ceil((1 if method.mode == "linear" else 2) / self._narrowing(method))

    def _weights(self, method: Method) -> tuple[Array, Array]:
        if method.mode == "nearest":
            return self.nearest(method)[:, None], np.ones((self.length, 1))
        at, reach = self.coordinates(method).clip(-1, self.size)[:, None], self.taps(method) // 2
        cells = np.floor(at) + np.arange(1 - reach, 1 + reach)
        distance = np.abs(cells - at) * self._narrowing(method)
        if method.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            # Keys' cubic, factored so that it is exactly 0 at whole distances.
            a = method.cubic_coeff_a
            near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
            weights = np.where(distance <= 1, near, a * (distance - 1) * np.minimum(distance - 2, 0) ** 2)
        inside = cells.clip(0, self.size - 1)
        if method.exclude_outside:
            weights *= inside == cells
        return inside.astype(INT64), weights / weights.sum(1, keepdims=True)

    def matrix(self, method: Method) -> Any:
        """The sparse (length, size) matrix of the weights. It stores no zeros, which would spread an infinity."""
        from scipy.sparse import csr_array

        cells, weights = self._weights(method)
        weights[self.outside(method)] = 0
        rows = np.arange(0, cells.size + 1, cells.shape[1])
        matrix = csr_array((weights.ravel(), cells.ravel(), rows), (self.length, self.size))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix


def take_along(cells: Array, x: Array, axis: int) -> Array:
    """`x.take`, keeping the order in memory."""
    order = memory_order(x.strides)
    return x.transpose(order).take(cells, order.index(axis)).transpose(np.argsort(order))


def multiply_along(matrix: Any, x: Array, axis: int) -> Array:
    """A sparse matrix in rows times each line of `x` along `axis`."""
    checkpoint()
    dtype = FLOAT64 if np.diff(matrix.indptr).max() > _LONG_SUM else x.dtype
    order = [axis, *(other for other in memory_order(x.strides) if other != axis)]
    lines = np.ascontiguousarray(x.transpose(order), dtype)
    product: Array = matrix.astype(dtype) @ lines.reshape(len(lines), -1)
    return product.reshape(-1, *lines.shape[1:]).transpose(np.argsort(order))
