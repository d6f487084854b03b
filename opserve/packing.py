"""Messages to JSON or msgpack. Arrays anywhere in a message are written as tensor data, large ones without a copy."""

import os
from typing import Any

import msgspec
import numpy as np
import orjson
import pybase64

from opserve.dtypes import FLOAT64, FLOATS, Array
from opserve.numbers import nested_lists

Chunks = list[bytes | memoryview]

# Data past this size is left out of the encoder's buffer. A mark holds its place, and is never sent.
_SPLICED_BYTES = 16_384
_MARK = os.urandom(16).hex().encode()


def raw_bytes(array: Array) -> bytes | memoryview:
    """The bytes in C order: the array's own memory if it is large and contiguous."""
    if array.nbytes <= _SPLICED_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _spliced(encoded: bytes, held: Chunks) -> Chunks:
    if not held:
        return [encoded]
    chunks: Chunks = [b""] * (2 * len(held) + 1)
    chunks[::2], chunks[1::2] = encoded.split(_MARK), held
    return chunks


def pack_msgpack(message: Any, as_lists: bool = False) -> Chunks:
    held: Chunks = []

    def write(array: Array) -> Any:
        if as_lists:
            return nested_lists(array)
        if array.nbytes <= _SPLICED_BYTES:
            return array.tobytes()
        held.append(raw_bytes(array))
        return msgspec.Raw(b"\xc6" + array.nbytes.to_bytes(4) + _MARK)

    return _spliced(msgspec.msgpack.encode(message, enc_hook=write), held)


def pack_json(message: Any, as_lists: bool = False) -> Chunks:
    held: Chunks = []

    def write(array: Array) -> Any:
        if array.nbytes <= (256 if as_lists else _SPLICED_BYTES):
            return nested_lists(array) if as_lists else pybase64.b64encode_as_string(array.tobytes())
        held.append(_json_lists(array) if as_lists else pybase64.b64encode(raw_bytes(array)))
        return orjson.Fragment(_MARK if as_lists else b'"%b"' % _MARK)

    return _spliced(orjson.dumps(message, write), held)


@np.errstate(invalid="ignore")
def _json_lists(array: Array) -> bytes:
    # Floats are written as float64, which every reader parses to exactly the value computed.
    plain = np.require(array, FLOAT64 if array.dtype in FLOATS else array.dtype, ["C", "A"])
    if plain.dtype == FLOAT64 and not np.isfinite(plain).all():
        return orjson.dumps(nested_lists(plain))
    return orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
