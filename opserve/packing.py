"""Messages to JSON or msgpack. Tensor data is spliced in afterwards, so large arrays are never copied by an encoder."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import orjson
import pybase64

from opserve.dtypes import FLOAT64, FLOATS, Array
from opserve.numbers import nested_lists

Chunks = list[bytes | memoryview]
Piece = TypeVar("Piece")

# Up to this size, copying is quicker than handling one more chunk.
JOINED_BYTES = 16_384
# Number lists are written in pieces of this many items, which bounds the memory, and the wait of other threads.
ITEMS_AT_ONCE = 50_000
# Holds the place of tensor data in an encoded message, and is never sent.
_MARK = os.urandom(16).hex().encode()


class Gap:
    """Stands in a message for the data of an array that is not known yet."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Form(NamedTuple):
    """An encoded message with its tensor data left out. It can be filled again and again."""

    first: bytes
    following: list[bytes]
    """What comes after each gap."""
    encode: Callable[[Array], bytes | memoryview]

    def splice(self, data: Iterable[Piece]) -> list[bytes | Piece]:
        pieces: list[bytes | Piece] = [self.first]
        for pair in zip(data, self.following):  # noqa: B905
            pieces += pair
        return pieces

    def fill(self, arrays: Sequence[Array]) -> Chunks:
        return self.splice(map(self.encode, arrays))


def raw_bytes(array: Array) -> bytes | memoryview:
    """The bytes in C order: the array's own memory if it is large and contiguous."""
    if array.nbytes <= JOINED_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def msgpack_form(message: Any, as_lists: bool = False, found: list[Array] | None = None) -> Form:
    """Each Gap or array in the message becomes a gap, and is added to `found`."""

    def mark(data: Any) -> msgspec.Raw:
        if found is not None:
            found.append(data)
        return msgspec.Raw(_MARK if as_lists else b"\xc6" + data.nbytes.to_bytes(4) + _MARK)

    first, *following = msgspec.msgpack.encode(message, enc_hook=mark).split(_MARK)
    return Form(first, following, _msgpack_lists if as_lists else raw_bytes)


def json_form(message: Any, as_lists: bool = False, found: list[Array] | None = None) -> Form:
    """Each Gap or array in the message becomes a gap, and is added to `found`."""

    def mark(data: Any) -> orjson.Fragment:
        if found is not None:
            found.append(data)
        return orjson.Fragment(_MARK if as_lists else b'"%b"' % _MARK)

    first, *following = orjson.dumps(message, mark).split(_MARK)
    return Form(first, following, _json_lists if as_lists else _base64)


def pack_msgpack(message: Any, as_lists: bool = False) -> Chunks:
    arrays: list[Array] = []
    return msgpack_form(message, as_lists, arrays).fill(arrays)


def pack_json(message: Any, as_lists: bool = False) -> Chunks:
    arrays: list[Array] = []
    return json_form(message, as_lists, arrays).fill(arrays)


def _base64(array: Array) -> bytes:
    return pybase64.b64encode(raw_bytes(array))


def _rows_at_once(shape: tuple[int, ...]) -> int:
    """How many items of the outermost list make a piece: 0 if even one is too long."""
    items = 1
    for size in shape[:0:-1]:
        items = 1 + size * items
    return ITEMS_AT_ONCE // items


def _joined(pieces: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, it never holds the pieces and the whole at once."""
    whole = io.BytesIO()
    whole.writelines(pieces)
    return whole.getvalue()


def _msgpack_lists(array: Array) -> bytes:
    return _joined(_msgpack_pieces(array))


def _msgpack_pieces(array: Array) -> Iterator[bytes]:
    if not array.ndim or len(array) <= (step := _rows_at_once(array.shape)):
        yield msgspec.msgpack.encode(nested_lists(array))
        return
    yield b"\xdd" + len(array).to_bytes(4)
    for start in range(0, len(array), step or 1):
        if step:  # Each group loses the header of its own list.
            rows = nested_lists(array[start : start + step])
            yield msgspec.msgpack.encode(rows)[1 if len(rows) < 16 else 3 :]
        else:
            yield from _msgpack_pieces(array[start])


def _json_lists(array: Array) -> bytes:
    return _joined(_json_pieces(array))


def _json_pieces(array: Array) -> Iterator[bytes]:
    if not array.ndim or len(array) <= (step := _rows_at_once(array.shape)):
        yield _short_json_lists(array)
        return
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"["
        if step:
            yield _short_json_lists(array[start : start + step])[1:-1]
        else:
            yield from _json_pieces(array[start])
    yield b"]"


@np.errstate(invalid="ignore")
def _short_json_lists(array: Array) -> bytes:
    if array.ndim and array.size:
        # Floats are written as float64, which every reader parses to exactly the value computed.
        plain = np.array(array, FLOAT64 if array.dtype in FLOATS else array.dtype, order="C")
        text = orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" not in text:  # orjson writes null for what is not finite.
            return text
    return orjson.dumps(nested_lists(array))
