"""Python arguments as the body of a request. The server judges them, so this only writes them down."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from opserve.client.errors import ArgumentError
from opserve.dtypes import BY_NAME, NAMES
from opserve.packing import Chunks, pack_msgpack
from opserve.wire import describe_tensor


class Spec(NamedTuple):
    """A tensor without its data, as `plan` takes and gives."""

    dtype: DTypeLike
    shape: Sequence[int]


def node(
    op: str, inputs: str | Sequence[str | None], outputs: str | Sequence[str | None], /, **attrs: Any
) -> dict[str, Any]:
    """One node of a graph. `inputs` and `outputs` are each a name or a list of names."""
    return {"op": op, "inputs": listed(inputs), "outputs": listed(outputs), "attrs": attrs}


def listed(names: Any) -> Any:
    return [names] if isinstance(names, str | int) else names


def request_body(message: Mapping[str, Any]) -> Chunks:
    """The message as msgpack. Large contiguous arrays are not copied."""
    try:
        return pack_msgpack({field: _WRITERS.get(field, _plain)(value) for field, value in message.items()})
    except (TypeError, OverflowError, RuntimeError, UnicodeError) as error:
        raise ArgumentError(f"The call cannot be sent: {str(error).rstrip('.')}.") from None


def _tensors(tensors: Any) -> Any:
    if type(tensors) is tuple or type(tensors) is list:
        return [_tensor(tensor) for tensor in tensors]
    if isinstance(tensors, dict):
        return {name: _tensor(tensor) for name, tensor in tensors.items()}
    return None if tensors is None else [_tensor(tensors)]


def _tensor(value: Any) -> Any:
    if type(value) is np.ndarray and value.dtype in NAMES:
        return describe_tensor(value)
    if not hasattr(value, "__array__"):
        # Bare numbers stay bare, so that they take the dtype which the op or the model demands.
        return _plain(value._asdict() if isinstance(value, Spec) else value)
    array = np.asarray(value)
    if (native := array.dtype if array.dtype.isnative else array.dtype.newbyteorder()) not in NAMES:
        raise TypeError(f"an array is {array.dtype}, and the dtypes are {', '.join(BY_NAME)}")
    return describe_tensor(array.astype(native, order="C", copy=False))


def _attrs(attrs: Any) -> Any:
    if not isinstance(attrs, Mapping):
        return _plain(attrs)
    return {name: _tensor(value) if isinstance(value, np.ndarray) else _plain(value) for name, value in attrs.items()}


def _nodes(nodes: Any) -> Any:
    if not isinstance(nodes, list | tuple):
        return _plain(nodes)
    return [
        {field: _attrs(value) if field == "attrs" else _plain(value) for field, value in item.items()}
        if isinstance(item, Mapping)
        else _plain(item)
        for item in nodes
    ]


def _plain(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview), enc_hook=_builtin)


def _builtin(value: Any) -> Any:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, range):
        return list(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.char in "gG":
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


_WRITERS = {"inputs": _tensors, "output_grads": _tensors, "tangents": _tensors, "attrs": _attrs, "nodes": _nodes}
