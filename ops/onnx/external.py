"""Weights that lie in other files than their model's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message

from ops.core.errors import quoted
from ops.graph.model import ModelError
from ops.graph.stamps import Stamps, stamp_of
from opserve.dtypes import Array, DType


def read_external(tensor: onnx.TensorProto, dtype: DType, model_file: Path, shape: tuple[int, ...]) -> Array:
    """onnx's own reader would not do: it refuses every symbolic or hard link."""
    stored = onnx.external_data_helper.ExternalDataInfo(tensor)
    what = _what(tensor, stored.location)
    path = _resolved(stored.location, model_file, what)
    offset, needed = stored.offset or 0, math.prod(shape) * dtype.itemsize
    available = max(path.stat().st_size - offset, 0)
    length = available if stored.length is None else min(stored.length, available)
    if length != needed:
        raise ModelError(f"{what}, which has {length:,} bytes for it in place of {needed:,}.")
    array = np.empty(shape, dtype)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8).data) != needed:
            raise ModelError(f"{what}, which shrank while it was read.")
    return array


def external_files(model: onnx.ModelProto, model_file: Path, stamps: Stamps) -> list[Path]:
    """The other files that the model names. Each goes into `stamps`, even if it is yet to be copied."""
    tensors = {onnx.external_data_helper.ExternalDataInfo(tensor).location: tensor for tensor in _external_in(model)}
    tensors.pop(model_file.name, None)
    for location in tensors:
        for folder in (model_file.parent, model_file.resolve().parent):
            stamps[folder / location] = stamp_of(folder / location)
    return [_resolved(location, model_file, _what(tensor, location)) for location, tensor in tensors.items()]


def _external_in(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        if onnx.external_data_helper.uses_external_data(message):
            yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _external_in(inner)


def _what(tensor: onnx.TensorProto, location: str) -> str:
    return f"The tensor {quoted(tensor.name)} lies in {location!r}"


def _resolved(location: str, model_file: Path, what: str) -> Path:
    """Links may lead within the model's folder, as in Kubernetes' volumes, or beside the real model file, as in
    Hugging Face's cache. Anything further would let a model read any file and serve it as a weight.
    """
    relative = Path(os.path.normpath(location))
    if relative.is_absolute() or ".." in relative.parts:
        raise ModelError(f"{what}, which is outside the model's folder.")
    folder, beside = model_file.parent.resolve(), model_file.resolve().parent
    named = folder / relative if os.path.lexists(folder / relative) else beside / relative
    path = Path(os.path.realpath(named))
    if not path.is_relative_to(folder) and path.parent != beside:
        raise ModelError(f"{what}, which leads to {path}: neither in the model's folder nor beside the model's file.")
    if not path.is_file():
        raise ModelError(f"{what}, which is not a file.")
    return path
