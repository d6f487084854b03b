"""Ways around NumPy's float16 conversions, which branch on every element. The results are the same."""

import functools
from collections.abc import Callable

import numpy as np

from opserve.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, cast

_PIECE = 49_152
_WORTHWHILE = 8192
_PATTERNS = np.arange(1 << 16, dtype=np.uint16)
TABLE_SIZE = _PATTERNS.size
_FRACTION_BITS, _SMALLEST_EXPONENT, _INFINITY, _SIGN = 10, -14, 0x7C00, 0x8000


def conversion_scratch(size: int) -> int:
    """The most bytes that converting `size` elements to or from float16 holds beyond the result."""
    return 32 * min(size, _PIECE)


def converted(array: Array, dtype: DType) -> Array:
    """As `cast`."""
    if not _is_faster(array, dtype):
        return cast(array, dtype)
    convert_into(out := np.empty_like(array, dtype), array)
    return out


def convert_into(out: Array, array: Array) -> None:
    if not _is_faster(array, out.dtype):
        out[...] = cast(array, BFLOAT16) if out.dtype == BFLOAT16 else array
        return
    # Other dtypes pass through float32, which holds every float16. Only from float64 could that round twice.
    wide = FLOAT64 if array.dtype == FLOAT64 else FLOAT32
    convert, dtypes = (_widen, (FLOAT16, wide)) if array.dtype == FLOAT16 else (_narrow, (wide, FLOAT16))
    with np.nditer(
        [array, out],
        ["external_loop", "buffered"],
        [["readonly", "aligned"], ["writeonly", "aligned"]],
        dtypes,
        casting="unsafe",
        buffersize=_PIECE,
    ) as pieces:
        for source, target in pieces:
            convert(source, target)


# Room for every kernel of the longest chain, in 16 MiB.
@functools.lru_cache(maxsize=128)
def _table(kernel: Callable[..., None], dtype: DType) -> Array:
    kernel(_PATTERNS.view(dtype), out=(table := np.empty(TABLE_SIZE, dtype)))
    return table.view(np.uint16)


def look_up(kernel: Callable[..., None], x: Array, *, out: Array) -> None:
    """A unary kernel on 16-bit floats, from a table of all its results."""
    _table(kernel, x.dtype).take(x.view(np.uint16), out=out.view(np.uint16), mode="wrap")


def _is_faster(array: Array, dtype: DType) -> bool:
    # From bfloat16, ml_dtypes has a faster loop of its own.
    return array.size >= _WORTHWHILE and array.dtype != BFLOAT16 and (array.dtype == FLOAT16) != (dtype == FLOAT16)


@functools.cache
def _every_half() -> Array:
    return _PATTERNS.view(FLOAT16).astype(FLOAT32)


def _widen(halves: Array, out: Array) -> None:
    signed, unsigned, bits = halves.view(np.int16), halves.view(np.uint16), out.view(np.int32)
    if signed.max() >= _INFINITY or unsigned.max() >= _SIGN | _INFINITY:
        _every_half().take(unsigned, out=out, mode="wrap")
        return
    # With its fields moved into place, a finite number is too small by just the difference of the exponents' biases.
    bits[...] = signed
    bits <<= 13
    bits &= ~0x7000_0000
    out *= 2.0**112


@functools.cache
def _smallest_normals(dtype: DType) -> Array:
    """`maximum` is several times slower against a scalar."""
    return np.full(_PIECE, 2.0**_SMALLEST_EXPONENT, dtype).view(f"u{dtype.itemsize}")


def _narrow(floats: Array, out: Array) -> None:
    size = np.abs(floats)
    if not size.max() < 65536:
        out[...] = floats
        return
    info, smallest = np.finfo(size.dtype), _smallest_normals(size.dtype)
    bits, halves = size.view(smallest.dtype), out.view(np.uint16)
    # Adding a large enough multiple of a number's own power of two rounds it to float16's precision and leaves its
    # digits lowest. That addend has float16's exponent just above them, so the sum ends in the 16 bits wanted.
    addend = np.maximum(bits, smallest[: bits.size])
    addend >>= info.nmant
    addend *= (1 << info.nmant) + (1 << _FRACTION_BITS)
    addend += ((info.nmant - _FRACTION_BITS) << info.nmant) - ((info.maxexp - 1 + _SMALLEST_EXPONENT) << _FRACTION_BITS)
    size += addend.view(size.dtype)
    signs = np.signbit(floats).view(np.uint8).astype(np.uint16)
    signs *= _SIGN
    halves[...] = bits
    halves |= signs
