"""Number lists as tensors, in both directions, with no silent cast."""

import itertools
import math
import re
import struct
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from opserve.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, MAX_RANK, NAMES, Array, DType, cast

Place = tuple[str | int, ...]

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
DECIMAL = re.compile(r"-?[0-9]{1,20}")
SHORT_LIST = 256
"""Up to this length, Python handles a list in less time than NumPy takes to start."""
_PLAIN = frozenset({int, float})
_STRUCT_CODES = {FLOAT32: "f", FLOAT64: "d"}
_KIND_NAMES = {type(None): "null", dict: "an object", bool: "true or false"}


class WireError(ValueError):
    """A tensor is malformed. `loc` is its place in the message."""

    def __init__(self, code: str, detail: str, loc: Place) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.loc = loc


def rank_error(loc: Place) -> WireError:
    return WireError("rank_limit", f"The tensor's rank is past the fixed limit of {MAX_RANK}.", loc)


def _if_all_floats(items: list[Any]) -> Array | None:
    """A long list of nothing but floats as an array. msgpack's encoder checks and packs them ten times faster than
    Python can, as a tag and eight big-endian bytes each."""
    if len(items) < 64 or type(items[0]) is not float:
        return None
    try:
        packed = msgspec.msgpack.encode(items)
    except (TypeError, OverflowError, RecursionError):
        return None
    start = 3 if len(items) < 1 << 16 else 5
    if packed[start::9] != b"\xcb" * len(items):
        return None
    return np.ndarray(len(items), ">f8", packed, start + 1, (9,))


def short_floats(data: Any, dtype: DType, shape: tuple[int, ...]) -> Array | None:
    """A short flat list of plain numbers as floats of this shape. None for anything else, which `Numbers` reads."""
    if type(data) is not list or len(data) > SHORT_LIST or len(data) != math.prod(shape) or dtype not in _STRUCT_CODES:
        return None
    try:
        packed = struct.pack(f"<{len(data)}{_STRUCT_CODES[dtype]}", *data)
    except (OverflowError, struct.error):
        return None
    return np.ndarray(shape, dtype, packed) if _PLAIN.issuperset(map(type, data)) else None


class Numbers:
    """A number or nested lists of them, flattened and waiting for a dtype."""

    __slots__ = ("_flat", "_kinds", "_loc", "_wide", "boolean", "shape")

    def __init__(self, data: Any, loc: Place) -> None:
        shape: list[int] = []
        level = [data]
        while (floats := _if_all_floats(level)) is None and list in (kinds := set(map(type, level))):
            if len(kinds) > 1 or len(set(map(len, level))) > 1:
                detail = f"The list is ragged: at depth {len(shape)} its items are not all lists of one length."
                raise WireError("ragged_list", detail, loc)
            if len(shape) == MAX_RANK:
                raise rank_error(loc)
            shape.append(len(level[0]))
            level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
        if floats is not None:
            kinds = {float}
        self._flat, self._wide, self._kinds, self._loc = level, floats, kinds, loc
        self.shape = tuple(shape)
        self.boolean = kinds == {bool}
        if not kinds <= _PLAIN:
            self._refuse_kinds(kinds - {int, float, bool, str})

    def __repr__(self) -> str:
        return repr(self._flat)

    def _refuse_kinds(self, kinds: set[type]) -> None:
        if kinds:
            index = next(index for index, item in enumerate(self._flat) if type(item) in kinds)
            raise self._error(index, f"is {_KIND_NAMES.get(type(self._flat[index]), 'something else')}, not a number")

    def _error(self, index: int, complaint: str) -> WireError:
        return WireError("invalid_value", f"Element {index} (counted flat, from 0) {complaint}.", self._loc)

    def typed(self, dtype: DType) -> Array:
        if (array := short_floats(self._flat, dtype, self.shape)) is not None:
            return array
        if dtype != BOOL:
            self._refuse_kinds(self._kinds & {bool})
        return (self._floats(dtype) if dtype in FLOATS else self._integers(dtype)).reshape(self.shape)

    def _floats(self, dtype: DType) -> Array:
        flat = self._flat
        if str in self._kinds:
            flat = [NON_FINITE.get(item) if type(item) is str else item for item in flat]
            if None in flat:
                complaint = (
                    'is text. A float is a number, "NaN", "Infinity" or "-Infinity"; bytes need a dtype and shape'
                )
                raise self._error(flat.index(None), complaint)
        too_large = f"is too large for {NAMES[dtype]}"
        try:
            wide = np.fromiter(flat, FLOAT64, len(flat)) if self._wide is None else self._wide.astype(FLOAT64)
        except OverflowError:
            raise self._error(
                next(k for k, x in enumerate(flat) if type(x) is int and abs(x) > 1e308), too_large
            ) from None
        with np.errstate(over="ignore", invalid="ignore"):
            array = cast(wide, dtype)
        overflowed = array is not wide and np.count_nonzero(infinite := np.isinf(array))
        if overflowed and (lost := infinite & np.isfinite(wide)).any():
            raise self._error(int(lost.argmax()), too_large)
        return array

    def _integers(self, dtype: DType) -> Array:
        flat = self._flat
        if not self._kinds <= {int, bool}:
            flat = [self._whole(index, item, dtype) for index, item in enumerate(flat)]
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if flat and not low <= min(flat) <= max(flat) <= high:
            index = next(index for index, item in enumerate(flat) if not low <= item <= high)
            raise self._error(index, f"is outside the range of {NAMES[dtype]}, {low} to {high}")
        return np.fromiter(flat, dtype, len(flat))

    def _whole(self, index: int, item: Any, dtype: DType) -> int:
        if not (DECIMAL.fullmatch(item) if type(item) is str else type(item) is not float or item.is_integer()):
            raise self._error(index, f"is not a whole number, as {NAMES[dtype]} needs")
        if type(item) is float and 2**53 <= abs(item) < 2**64:
            # Up to 15 digits survive parsing as a float, so 1e18 is safe. More may have been rounded already.
            if float(digits := f"{item:.15g}") != item:
                raise self._error(index, "has too many digits for a float: write it with no point, or as decimal text")
            return int(Decimal(digits))
        return int(item)


def nested_lists(array: Array) -> Any:
    """The array as nested Python numbers, with text for the values that JSON cannot hold."""
    if array.dtype not in FLOATS:
        return array.tolist()
    with np.errstate(invalid="ignore"):
        wide = array.astype(FLOAT64, copy=False)
    if np.isfinite(wide).all():
        return wide.tolist()
    items = wide.astype(object)
    items[np.isnan(wide)], items[wide == math.inf], items[wide == -math.inf] = NON_FINITE
    return items.tolist()
