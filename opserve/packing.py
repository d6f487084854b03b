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
from opserve.numbers import SHORT_LIST, nested_lists

Chunks = list[bytes | memoryview]
Piece = TypeVar("Piece")

# Up to this size, copying is quicker than handling one more chunk.
JOINED_BYTES = 16_384
# Number lists are written in pieces of this many items, which bounds the memory, and the wait of other threads.
ITEMS_AT_ONCE = 50_000
# Holds the place of tensor data in an encoded message, and is never sent.
_NULL = ord("n")
_MARK = os.urandom(16).hex().encode()


class Format(NamedTuple):
    """One way to write messages. A message with a gap for each tensor's data gives a frame, which arrays then fill."""

    dump: Callable[..., bytes]
    gap: Callable[[int], Any]
    """What stands in a message for an array of so many bytes."""
    encode: Callable[[Array], bytes | memoryview]

    def frame(self, message: Any) -> list[bytes]:
        """The encoded message, cut at its gaps."""
        return self.dump(message).split(_MARK)

    def pack(self, message: Any) -> Chunks:
        """For a message that holds the arrays themselves."""
        arrays: list[Array] = []

        def mark(array: Array) -> Any:
            arrays.append(array)
            return self.gap(array.nbytes)

        return spliced(self.dump(message, mark).split(_MARK), [*map(self.encode, arrays)])


def spliced(frame: Sequence[bytes], data: Sequence[Piece]) -> list[bytes | Piece]:
    if len(data) == 1:
        return [frame[0], data[0], frame[1]]
    pieces: list[Any] = [None] * (2 * len(data) + 1)
    pieces[::2], pieces[1::2] = frame, data
    return pieces


def raw_bytes(array: Array) -> bytes | memoryview:
    """The bytes in C order: the array's own memory if it is large and contiguous."""
    if array.nbytes <= JOINED_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def pack_msgpack(message: Any, as_lists: bool = False) -> Chunks:
    return FORMATS[True, as_lists].pack(message)


def pack_json(message: Any, as_lists: bool = False) -> Chunks:
    return FORMATS[False, as_lists].pack(message)


def _dump_msgpack(message: Any, hook: Callable[[Any], Any] | None = None) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=hook)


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
    if 0 < array.size <= SHORT_LIST // 4 and _NULL not in (text := orjson.dumps(array.tolist())):
        return text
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
        if _NULL not in text:  # orjson writes null for what is not finite.
            return text
    return orjson.dumps(nested_lists(array))


_BARE_GAP, _QUOTED_GAP = orjson.Fragment(_MARK), orjson.Fragment(b'"%b"' % _MARK)
FORMATS = {
    (True, False): Format(_dump_msgpack, lambda nbytes: msgspec.Raw(b"\xc6" + nbytes.to_bytes(4) + _MARK), raw_bytes),
    (True, True): Format(_dump_msgpack, lambda _: msgspec.Raw(_MARK), _msgpack_lists),
    (False, False): Format(orjson.dumps, lambda _: _QUOTED_GAP, _base64),
    (False, True): Format(orjson.dumps, lambda _: _BARE_GAP, _json_lists),
}
"""By whether it is msgpack rather than JSON, and whether tensors are number lists rather than bytes."""
