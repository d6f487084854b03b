"""Conversions between float16 and float32, with NumPy's results. NumPy's own loops branch on every element."""

import functools

import numpy as np

from opserve.dtypes import FLOAT16, FLOAT32, Array, DType, cast

_PIECE = 16_384
_WORTHWHILE = 8192
_EXPONENT, _SMALLEST_NORMAL_EXPONENT = 0x7F80_0000, 113 << 23
_DROPPED_BITS = 13


def converted(array: Array, dtype: DType) -> Array:
    """As `cast`."""
    if array.dtype == dtype or not _is_faster(array, dtype):
        return cast(array, dtype)
    convert_into(out := np.empty_like(array, dtype), array)
    return out


def convert_into(out: Array, array: Array) -> None:
    if not _is_faster(array, out.dtype):
        out[...] = cast(array, out.dtype)
        return
    convert = _widen if array.dtype == FLOAT16 else _narrow
    with np.nditer([array, out], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_PIECE) as it:
        for source, target in it:
            convert(source, target)


def _is_faster(array: Array, dtype: DType) -> bool:
    return array.size >= _WORTHWHILE and {array.dtype, dtype} == {FLOAT16, FLOAT32}


@functools.cache
def _every_half() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)


@functools.cache
def _smallest_exponents() -> Array:
    return np.full(_PIECE, _SMALLEST_NORMAL_EXPONENT, np.uint32)


def _widen(halves: Array, out: Array) -> None:
    _every_half().take(halves.view(np.uint16), out=out, mode="wrap")


def _narrow(singles: Array, out: Array) -> None:
    size = np.abs(singles)
    if not size.max() < 65536:
        out[...] = singles
        return
    # Adding 2¹³ times a number's own power of two rounds it to float16's precision and leaves its digits lowest.
    spare = size.view(np.uint32) & _EXPONENT
    np.maximum(spare, _smallest_exponents()[: spare.size], out=spare)
    spare += _DROPPED_BITS << 23
    size += spare.view(FLOAT32)
    bits = size.view(np.uint32)
    bits += np.right_shift(bits, _DROPPED_BITS, out=spare)
    bits -= (_SMALLEST_NORMAL_EXPONENT + (_DROPPED_BITS << 23)) >> _DROPPED_BITS
    np.right_shift(singles.view(np.uint32), 16, out=spare)
    spare &= 0x8000
    bits |= spare
    out.view(np.uint16)[...] = bits
