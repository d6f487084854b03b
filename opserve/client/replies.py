"""The body of a reply as arrays and plans."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from opserve.client.requests import Spec
from opserve.dtypes import Array
from opserve.wire import from_bytes, read_dtype

# Smaller tensors get memory of their own, so that keeping one does not keep the whole reply.
_COPIED_BYTES = 16_384


class Result(NamedTuple):
    """Arrays by name, in the order asked for."""

    outputs: dict[str, Array]
    gradients: dict[str, Array]


class Cost(NamedTuple):
    flops: int
    bytes_read: int
    bytes_written: int
    params_bytes: int


class Plan(NamedTuple):
    """What a call would give and cost. `memory` and `work` are what the server holds against its limits."""

    outputs: dict[str, Spec]
    gradients: dict[str, Spec]
    cost: Cost
    memory: int
    work: int


class _Header(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]


class _Tensor(_Header):
    data: memoryview


class _Answer(msgspec.Struct):
    outputs: list[_Tensor]
    gradients: list[_Tensor] = []


class _Planned(msgspec.Struct):
    outputs: list[_Header]
    cost: dict[str, int]
    memory: int
    work: int
    gradients: list[_Header] = []


_decode_answer = msgspec.msgpack.Decoder(_Answer).decode


def read_result(body: memoryview) -> Result:
    """Large arrays are views of `body`, which must be writable."""
    answer = _decode_answer(body)
    return Result(
        {tensor.name: _array(tensor, body) for tensor in answer.outputs},
        {tensor.name: _array(tensor, body) for tensor in answer.gradients},
    )


def read_outputs(body: memoryview) -> dict[str, Array]:
    return read_result(body).outputs


def read_values(body: memoryview) -> Any:
    arrays = tuple([_array(tensor, body) for tensor in _decode_answer(body).outputs])
    return arrays[0] if len(arrays) == 1 else arrays


def read_plan(body: memoryview) -> Plan:
    planned = msgspec.msgpack.decode(body, type=_Planned)
    outputs, gradients = (
        {header.name: Spec(read_dtype(header.dtype, ()), header.shape) for header in headers}
        for headers in (planned.outputs, planned.gradients)
    )
    return Plan(outputs, gradients, Cost(*(planned.cost[name] for name in Cost._fields)), planned.memory, planned.work)


def read_document(body: memoryview) -> dict[str, Any]:
    return msgspec.json.decode(body, type=dict[str, Any])


def _array(tensor: _Tensor, body: memoryview) -> Array:
    dtype, data = read_dtype(tensor.dtype, ()), tensor.data
    if (size := len(data)) <= _COPIED_BYTES:
        return from_bytes(bytearray(data), dtype, tensor.shape, ())
    address = _address(data)
    start = address - _address(body)
    if shift := address % dtype.itemsize:
        # The data moves back over its own header, which is longer than any element. That beats filling fresh pages.
        start -= shift
        body[start : start + size] = data
    return from_bytes(body[start : start + size], dtype, tensor.shape, ())


def _address(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data
