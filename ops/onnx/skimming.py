"""An ONNX file parsed without its large tensors, which are later read straight into their arrays.

Parsing it whole would hold each weight three times: in the file's bytes, in the message and in its array.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

_LARGE = 1 << 16
_MOST_DEPTH = 100  # As protobuf has it.
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_TENSOR = onnx.TensorProto.DESCRIPTOR
# A packed list of floats has the same bytes as raw data.
_RAW_FIELDS = {_TENSOR.fields_by_name[name].number for name in ("raw_data", "float_data", "double_data")}


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, where its contents start and where it stops."""
    while (start := file.tell()) < end:
        tag, size = _read_varint(file), 0
        if tag & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[tag & 7]
        elif tag & 7 == _DELIMITED:
            size = _read_varint(file)
        elif tag & 7 == _VARINT:
            _read_varint(file)
        else:
            raise DecodeError
        contents = file.tell()
        if tag < 8 or contents + size > end:
            raise DecodeError
        yield tag, start, contents, contents + size
        file.seek(contents + size)


def _skimmed(file: BinaryIO, end: int, message: Descriptor, name: str, depth: int = 0) -> bytes:
    """The message that starts here, in which each large tensor names its place in this file as external data."""
    if depth > _MOST_DEPTH:
        raise DecodeError
    fields, parts = list(_fields(file, end)), []
    is_whole = message is _TENSOR and sum(tag >> 3 in _RAW_FIELDS for tag, *_ in fields) == 1
    for tag, start, contents, stop in fields:
        field = message.fields_by_number.get(tag >> 3) if stop - contents >= _LARGE else None
        if field and is_whole and field.number in _RAW_FIELDS:
            place = {"location": name, "offset": contents, "length": stop - contents}
            entries = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
            reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=entries)
            parts.append(reference.SerializeToString())
        elif field and field.message_type:
            file.seek(contents)
            inner = _skimmed(file, stop, field.message_type, name, depth + 1)
            parts += [_varint(tag), _varint(len(inner)), inner]
        else:
            file.seek(start)
            parts.append(file.read(stop - start))
    return b"".join(parts)


def skimmed_model(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        return onnx.load_model_from_string(
            _skimmed(file, os.fstat(file.fileno()).st_size, onnx.ModelProto.DESCRIPTOR, path.name)
        )
