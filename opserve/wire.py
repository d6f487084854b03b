"""A tensor on the wire, `{"dtype": …, "shape": …, "data": …}` or bare numbers, to an array and back."""

import binascii
import math
from typing import Any

import numpy as np
import pybase64

from opserve.dtypes import BOOL, MAX_RANK, NAMES, SPELLINGS, Array, DType, parse_dtype
from opserve.numbers import DECIMAL, NON_FINITE, Numbers, Place, WireError, rank_error, short_floats

# A reply's tensors carry a name, and may be sent back as they are.
_FIELDS = frozenset({"dtype", "shape", "data", "name"})
_MAX_ELEMENTS = 2**56


class Base64:
    """Base64 text that still lies in the message, so that it is never copied into a string."""

    __slots__ = ("text",)

    def __init__(self, text: memoryview) -> None:
        self.text = text


def describe_tensor(array: Array) -> dict[str, Any]:
    """The wire form, ready for `opserve.packing`, which writes the data."""
    return {"dtype": NAMES[array.dtype], "shape": array.shape, "data": array}


def is_bytes(tensor: Any) -> bool:
    """Whether a wire tensor, whose header has been checked, holds bytes rather than numbers."""
    if type(tensor) is not dict:
        return False
    if type(data := tensor.get("data")) is not str:
        return type(data) in (bytes, memoryview, Base64)
    # Text such as "1234" is a number if there is one element, whose base64 would end in "=". Otherwise it is base64.
    reads_as_number = len(data) < 22 and (data in NON_FINITE or DECIMAL.fullmatch(data))
    return not reads_as_number or math.prod(tensor.get("shape") or ()) > 1


def read_header(tensor: dict[str, Any], loc: Place) -> tuple[DType | None, tuple[int, ...] | None]:
    """The dtype and the shape, where they are given."""
    if not _FIELDS.issuperset(tensor):
        unknown = str(next(key for key in tensor if key not in _FIELDS))[:80]
        detail = f"A tensor has no field {unknown!r}. Its fields are dtype, shape and data."
        raise WireError("unknown_field", detail, (*loc, unknown))
    name, shape = tensor.get("dtype"), tensor.get("shape")
    if type(name) is not str or (dtype := SPELLINGS.get(name)) is None:
        dtype = None if name is None else read_dtype(name, (*loc, "dtype"))
    if type(shape) is list and len(shape) <= MAX_RANK:
        for size in shape:
            if type(size) is not int or size < 1:
                break
        else:
            if math.prod(shape) < _MAX_ELEMENTS:
                return dtype, tuple(shape)
    return dtype, None if shape is None else _read_shape(shape, (*loc, "shape"))


def read_dtype(name: Any, loc: Place) -> DType:
    if type(name) is not str:
        raise WireError("invalid_dtype", 'A dtype is a name, such as "float32".', loc)
    try:
        return parse_dtype(name)
    except ValueError as error:
        raise WireError("invalid_dtype", str(error), loc) from None


def _read_shape(shape: Any, loc: Place) -> tuple[int, ...]:
    if type(shape) not in (list, tuple):
        raise WireError("invalid_shape", "A shape is a list of whole numbers.", loc)
    if len(shape) > MAX_RANK:
        raise rank_error(loc)
    extent = 1
    for size in shape:
        if type(size) is not int and not (type(size) is float and size.is_integer()):
            raise WireError("invalid_shape", "A shape is a list of whole numbers.", loc)
        if size < 0:
            raise WireError("invalid_shape", "A shape cannot have a negative dimension.", loc)
        extent *= int(size) or 1
    if extent >= _MAX_ELEMENTS:
        raise WireError("invalid_shape", "The shape is too large: its dimensions must multiply to less than 2^56.", loc)
    return tuple(map(int, shape))


def read_tensor(tensor: Any, loc: Place = ()) -> Array | Numbers:
    """An array, which may view the message's memory, or `Numbers` if no dtype is given."""
    if type(tensor) is not dict:
        return tensor if isinstance(tensor, np.ndarray) else Numbers(tensor, loc)
    dtype, shape = read_header(tensor, loc)
    data, at = tensor.get("data"), (*loc, "data")
    if data is None:
        raise WireError("missing_field", "The tensor has no data.", at)
    if type(data) is not list and is_bytes(tensor):
        if dtype is None or shape is None:
            missing = "dtype" if dtype is None else "shape"
            raise WireError("missing_field", f"A tensor whose data is bytes needs a {missing}.", (*loc, missing))
        if type(data) in (str, Base64):
            data = decode_base64(data if type(data) is str else data.text, at)
        return from_bytes(data, dtype, shape, at)
    if dtype is not None and shape is not None and (array := short_floats(data, dtype, shape)) is not None:
        return array
    numbers = Numbers(data, at)
    if shape is not None and shape != numbers.shape:
        found = numbers.shape
        cut_short = 0 in found and shape[: len(found)] == found
        if not cut_short and (len(found) > 1 or math.prod(found) != math.prod(shape)):
            has = f"is nested as {list(found)}" if len(found) > 1 else f"has {math.prod(found)}"
            detail = f"The shape {list(shape)} holds {math.prod(shape)} elements, but the data {has}."
            raise WireError("size_mismatch", detail, at)
        numbers.shape = shape
    return numbers if dtype is None else numbers.typed(dtype)


def from_bytes(data: bytes | bytearray | memoryview, dtype: DType, shape: tuple[int, ...], loc: Place = ()) -> Array:
    """A view of little-endian bytes in C order."""
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        detail = f"{NAMES[dtype]} of shape {list(shape)} takes {needed} bytes, but the data has {len(data)}."
        raise WireError("size_mismatch", detail, loc)
    array: Array = np.ndarray(shape, dtype, data)
    if dtype is BOOL and array.view(np.uint8).max(initial=0) > 1:
        raise WireError("invalid_value", "Each byte of a bool tensor must be 0 or 1.", loc)
    return array


def decode_base64(text: str | memoryview, loc: Place = ()) -> bytearray:
    try:
        if isinstance(text, str) and ("\n" in text or "\r" in text):
            text = text.replace("\n", "").replace("\r", "")
        return pybase64.b64decode_as_bytearray(text, validate=True)
    except (binascii.Error, ValueError):
        detail = "The data is not base64: it may hold only A-Z, a-z, 0-9, + and /, padded with =, and line breaks."
        raise WireError("invalid_base64", detail, loc) from None
