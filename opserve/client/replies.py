"""The body of a reply as arrays and plans."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from opserve.client.requests import Spec
from opserve.dtypes import Array
from opserve.wire import from_bytes, read_dtype

# Smaller tensors get memory of their own, so that keeping one does not keep the whole reply.
_COPIED_BYTES = 16_384

Identities = dict[str, dict[str, str]]
"""The `model_version` and `model_revision` of each model, by its name."""


class OutputArrays(dict[str, Array]):
    """The outputs by name. Those of a model also say which version and revision of it answered.

    Those of a graph say so for each of its `models`. If anything was drawn at random, `seed` repeats the draw.
    """

    model_version: str | None = None
    model_revision: str | None = None
    models: Identities | None = None
    seed: int | None = None


class _Pair(NamedTuple):
    outputs: OutputArrays
    gradients: dict[str, Array]


class Result(_Pair):
    """Arrays by name, in the order asked for. A field that was not asked for is empty.

    It unpacks as `outputs, gradients`, whatever else it holds.
    """

    tangents: dict[str, Array]
    gradient_tangents: dict[str, Array]
    hessians: dict[str, Array]

    @property
    def seed(self) -> int | None:
        return self.outputs.seed

    def fields(self) -> dict[str, dict[str, Array]]:
        """The outputs, and each other field that holds anything."""
        return {name: arrays for name, arrays in (self._asdict() | vars(self)).items() if arrays or name == "outputs"}

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={arrays}' for name, arrays in self.fields().items())})"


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
    tangents: dict[str, Spec]
    gradient_tangents: dict[str, Spec]
    hessians: dict[str, Spec]


class _Header(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]


class _Tensor(_Header):
    data: memoryview


class _Answer(msgspec.Struct):
    outputs: list[_Tensor]
    gradients: list[_Tensor] = []
    tangents: list[_Tensor] = []
    gradient_tangents: list[_Tensor] = []
    hessians: list[_Tensor] = []
    model_version: str | None = None
    model_revision: str | None = None
    models: Identities | None = None
    seed: int | None = None


class _Planned(msgspec.Struct):
    outputs: list[_Header]
    cost: dict[str, int]
    memory: int
    work: int
    gradients: list[_Header] = []
    tangents: list[_Header] = []
    gradient_tangents: list[_Header] = []
    hessians: list[_Header] = []


_decode_answer = msgspec.msgpack.Decoder(_Answer).decode


def read_result(body: memoryview) -> Result:
    """Large arrays are views of `body`, which must be writable."""
    answer = _decode_answer(body)
    result = Result(_outputs(answer, body), _arrays(answer.gradients, body))
    result.tangents = _arrays(answer.tangents, body)
    result.gradient_tangents = _arrays(answer.gradient_tangents, body)
    result.hessians = _arrays(answer.hessians, body)
    return result


def read_outputs(body: memoryview) -> OutputArrays:
    return _outputs(_decode_answer(body), body)


def _outputs(answer: _Answer, body: memoryview) -> OutputArrays:
    outputs = OutputArrays(_arrays(answer.outputs, body))
    outputs.model_version, outputs.model_revision = answer.model_version, answer.model_revision
    outputs.models, outputs.seed = answer.models, answer.seed
    return outputs


def read_values(body: memoryview) -> Any:
    arrays = tuple([_array(tensor, body) for tensor in _decode_answer(body).outputs])
    return arrays[0] if len(arrays) == 1 else arrays


def read_plan(body: memoryview) -> Plan:
    planned = msgspec.msgpack.decode(body, type=_Planned)
    specs = {
        field: {header.name: Spec(read_dtype(header.dtype, ()), header.shape) for header in getattr(planned, field)}
        for field in ("outputs", "gradients", "tangents", "gradient_tangents", "hessians")
    }
    cost = Cost(*(planned.cost[name] for name in Cost._fields))
    return Plan(**specs, cost=cost, memory=planned.memory, work=planned.work)


def read_document(body: memoryview) -> dict[str, Any]:
    return msgspec.json.decode(body, type=dict[str, Any])


def _arrays(tensors: list[_Tensor], body: memoryview) -> dict[str, Array]:
    return {tensor.name: _array(tensor, body) for tensor in tensors}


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
