"""Weights that lie in other files than their model's."""

import math
import os
from pathlib import Path

import numpy as np
import onnx

from ops.core.errors import quoted
from ops.graph.model import ModelError
from opserve.dtypes import Array, DType


def read_external(tensor: onnx.TensorProto, dtype: DType, model_file: Path) -> Array:
    """onnx's own reader would not do: it refuses every symbolic or hard link."""
    stored = onnx.external_data_helper.ExternalDataInfo(tensor)
    what = f"The tensor {quoted(tensor.name)} lies in {stored.location!r}"
    path = _resolved(stored.location, model_file, what)
    offset, needed = stored.offset or 0, math.prod(tensor.dims) * dtype.itemsize
    available = max(path.stat().st_size - offset, 0)
    length = available if stored.length is None else min(stored.length, available)
    if length != needed:
        raise ModelError(f"{what}, which has {length:,} bytes for it in place of {needed:,}.")
    array = np.empty(tuple(tensor.dims), dtype)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8).data) != needed:
            raise ModelError(f"{what}, which shrank while it was read.")
    return array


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
