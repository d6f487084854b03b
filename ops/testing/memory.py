"""Arrays in awkward places and with awkward values, for the checks of compiled loops."""

import ctypes
import functools
import mmap

import numpy as np

from ops.core.sample import Draw
from ops.core.spec import Shape
from opserve.dtypes import BOOL, FLOATS, Array, DType, cast

SPECIAL = [0.0, 0.5, 1.0, 2.0, 3.0, 6.0, 88.0, 100.0, 720.0, 1e-40, 1e-310, 1e5, 1e20, 3e38, 1e308, np.inf, np.nan]


@np.errstate(all="ignore")
def awkward(shape: Shape, dtype: DType, draw: Draw) -> Array:
    """A mixture of ordinary numbers, special ones and random bits."""
    if dtype == BOOL:
        return draw.booleans(shape)
    size = int(np.prod(shape))
    noise = np.frombuffer(draw.rng.bytes(size * dtype.itemsize), dtype)
    ordinary = cast(draw.floats((size,), -8, 8), dtype) if dtype in FLOATS else draw.integers((size,), -9, 70)
    special = draw.rng.choice(SPECIAL, size) * draw.rng.choice([-1, 1], size)
    kind = draw.integers((size,), 0, draw.choice(2, 40))
    mixed = np.where(kind == 0, noise, ordinary.astype(dtype))
    return (np.where(kind == 1, cast(special, dtype), mixed) if dtype in FLOATS else mixed).reshape(shape)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def guarded(array: Array, draw: Draw, step: int = 1) -> Array:
    """A copy between two pages that may not be touched, against one of them or a byte off it.

    The elements of its last axis lie `step` apart.
    """
    if not array.size or not array.ndim:
        return array
    span = ((array.size - 1) * abs(step) + 1) * array.itemsize
    room = (span // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + 2 * mmap.PAGESIZE)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    for guard in (address, address + mmap.PAGESIZE + room):
        _libc().mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0)
    start = mmap.PAGESIZE + draw.choice(0, 1, room - span, room - span, room - span - 1)
    placed = np.frombuffer(pages, array.dtype, span // array.itemsize, start)[::step].reshape(array.shape)
    placed[...] = array
    return placed
