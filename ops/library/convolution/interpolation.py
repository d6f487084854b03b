"""Resampling along one axis: where each output cell falls in the input, and the weights of its neighbours there."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ops import Array, DType, checkpoint
from ops.core.products import with_zero_winning
from ops.runtime.layout import memory_order
from opserve.dtypes import FLOAT64, INT64

_LONG_SUM = 256
_BAND = 32
_LONGEST_BANDED = 2048
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Sampling(NamedTuple):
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

    def coordinates(self, sampling: Sampling) -> Array:
        cells: NDArray[np.float64] = np.arange(self.length, dtype=np.float64)
        last = self.size - 1
        centred = (cells + 0.5) * self.per / self.gain - 0.5
        match sampling.coordinate_transformation_mode:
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

    def outside(self, sampling: Sampling) -> Array:
        """The output cells that take the extrapolation value."""
        if sampling.coordinate_transformation_mode != "tf_crop_and_resize":
            return np.empty(0, INT64)
        at = self.coordinates(sampling)
        return np.flatnonzero((at < 0) | (at > self.size - 1))

    def nearest(self, sampling: Sampling) -> Array:
        return _ROUNDINGS[sampling.nearest_mode](self.coordinates(sampling)).clip(0, self.size - 1).astype(INT64)

    def _narrowing(self, sampling: Sampling) -> float:
        return min(self.gain / self.per, 1.0) if sampling.antialias else 1.0

    def taps(self, sampling: Sampling) -> int:
        """How many input cells one output cell reads."""
        if sampling.mode == "nearest" or not self.length:
            return 1
        return 2 * math.ceil((1 if sampling.mode == "linear" else 2) / self._narrowing(sampling))

    def _weights(self, sampling: Sampling) -> tuple[Array, Array]:
        if sampling.mode == "nearest":
            return self.nearest(sampling)[:, None], np.ones((self.length, 1))
        at, reach = self.coordinates(sampling).clip(-1, self.size)[:, None], self.taps(sampling) // 2
        cells = np.floor(at) + np.arange(1 - reach, 1 + reach)
        distance = np.abs(cells - at) * self._narrowing(sampling)
        if sampling.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            # Keys' cubic, factored so that it is exactly 0 at whole distances.
            a = sampling.cubic_coeff_a
            near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
            weights = np.where(distance <= 1, near, a * (distance - 1) * np.minimum(distance - 2, 0) ** 2)
        inside = cells.clip(0, self.size - 1)
        if sampling.exclude_outside:
            weights *= inside == cells
        return inside.astype(INT64), weights / weights.sum(1, keepdims=True)

    def matrix(self, sampling: Sampling, transposed: bool) -> Any:
        """The sparse (length, size) matrix of the weights. It stores no zeros, which would spread an infinity."""
        from scipy.sparse import csr_array

        cells, weights = self._weights(sampling)
        weights[self.outside(sampling)] = 0
        rows = np.arange(0, cells.size + 1, cells.shape[1])
        matrix = csr_array((weights.ravel(), cells.ravel(), rows), (self.length, self.size))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix.T.tocsr() if transposed else matrix


def take_along(cells: Array, x: Array, axis: int) -> Array:
    """`x.take`, keeping the order in memory."""
    order = memory_order(x.strides)
    return x.transpose(order).take(cells, order.index(axis)).transpose(np.argsort(order))


_short_matrix = functools.lru_cache(maxsize=32)(Stretch.matrix)


@functools.lru_cache(maxsize=32)
def _bands(stretch: Stretch, sampling: Sampling, transposed: bool, dtype: DType) -> list[tuple[slice, slice, Array]]:
    """The matrix as dense blocks, each with its rows and columns. There are none if BLAS would round too long a sum."""
    matrix, bands = stretch.matrix(sampling, transposed), []
    for start in range(0, matrix.shape[0], _BAND):
        band = matrix[start : start + _BAND]
        columns = slice(int(band.indices.min()), int(band.indices.max()) + 1) if band.nnz else slice(0, 1)
        if columns.stop - columns.start > _LONG_SUM:
            return []
        bands.append((slice(start, start + _BAND), columns, band[:, columns].toarray().astype(dtype)))
    return bands


def _band_product(band: Array, lines: Array, out: Array | None = None) -> Array:
    """`lines` is (outer, cell, inner)."""
    if lines.shape[2] > 1:
        return np.matmul(band, lines, out=out)
    return np.matmul(lines[..., 0], band.T.copy(), out=None if out is None else out[..., 0])[..., None]


def resample(
    x: Array, stretch: Stretch, sampling: Sampling, transposed: bool = False, exact_ties: bool = False
) -> Array:
    """The stretch's matrix, or its transpose, times each line of `x` along its axis.

    Dense bands are faster than the sparse product, but BLAS may round equal cells differently.
    """
    checkpoint()
    order, is_short = memory_order(x.strides), max(stretch.size, stretch.length) <= _LONGEST_BANDED
    if not (bands := is_short and not exact_ties and _bands(stretch, sampling, transposed, x.dtype)):
        matrix = (_short_matrix if is_short else Stretch.matrix)(stretch, sampling, transposed)
        dtype = FLOAT64 if np.diff(matrix.indptr).max() > _LONG_SUM else x.dtype
        order = [stretch.axis, *(other for other in order if other != stretch.axis)]
        lines = np.ascontiguousarray(x.transpose(order), dtype)
        product: Array = matrix.astype(dtype) @ lines.reshape(len(lines), -1)
        return product.reshape(-1, *lines.shape[1:]).transpose(np.argsort(order))
    moved, position = x.transpose(order), order.index(stretch.axis)
    before, after = moved.shape[:position], moved.shape[position + 1 :]
    lines = moved.reshape(math.prod(before), -1, math.prod(after))
    y = np.empty((len(lines), stretch.size if transposed else stretch.length, lines.shape[2]), x.dtype)
    for rows, columns, band in bands:
        _band_product(band, lines[:, columns], y[:, rows])
    if np.isnan(np.vdot(y, y)):
        # A band holds zeros, which must not spread an infinity or a NaN.
        for rows, columns, band in bands:
            y[:, rows] = with_zero_winning(_band_product, _band_product, (0, 1), ())(band, lines[:, columns])
    return y.reshape(*before, -1, *after).transpose(np.argsort(order))
