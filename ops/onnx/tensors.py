"""ONNX's tensors, types and attributes as arrays and Python values."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ops.core.errors import quoted
from ops.graph.graph import Declared
from ops.graph.model import ModelError
from ops.graph.weights import read_only
from ops.library.quantization.formats import NARROW, UINT8
from ops.onnx.external import read_external
from opserve.dtypes import BY_ONNX_NUMBER, Array, DType

READABLE = BY_ONNX_NUMBER.keys() | NARROW.keys()
"""The types that a weight may have."""


def dtype_of(number: int, what: str) -> DType:
    if number not in BY_ONNX_NUMBER:
        raise ModelError(f"{what} has the type {onnx.TensorProto.DataType.Name(number)}, which opserve lacks.")
    return BY_ONNX_NUMBER[number]


def narrow_types(tensors: Mapping[str, onnx.TensorProto]) -> dict[str, int]:
    return {name: tensor.data_type for name, tensor in tensors.items() if tensor.data_type in NARROW}


def _widened(tensor: onnx.TensorProto, model_file: Path) -> Array:
    narrow = NARROW[tensor.data_type]
    if onnx.external_data_helper.uses_external_data(tensor):
        packed = read_external(tensor, UINT8, model_file, (-(-math.prod(tensor.dims) * narrow.bits // 8),))
        tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=packed.tobytes())
    return onnx.numpy_helper.to_array(tensor).astype(narrow.held_as)


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, model_file: Path) -> Array:
    if isinstance(tensor, onnx.TensorProto) and tensor.data_type in NARROW:
        return read_only(_widened(tensor, model_file))
    if isinstance(tensor, onnx.TensorProto):
        dtype = dtype_of(tensor.data_type, f"The tensor {quoted(tensor.name)}")
        external = onnx.external_data_helper.uses_external_data(tensor)
        return read_only(
            read_external(tensor, dtype, model_file, tuple(tensor.dims))
            if external
            else onnx.numpy_helper.to_array(tensor)
        )
    values, indices = array_of(tensor.values, model_file), array_of(tensor.indices, model_file)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    return read_only(dense)


def declared_of(name: str, type_: onnx.TypeProto) -> Declared:
    if not type_.HasField("tensor_type"):
        raise ModelError(f"{quoted(name)} is not declared as a tensor, and opserve has only tensors.")
    tensor = type_.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Declared(dtype_of(tensor.elem_type, quoted(name)), shape if tensor.HasField("shape") else None)


def attribute_of(attribute: onnx.AttributeProto, model_file: Path) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return array_of(value, model_file)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value
