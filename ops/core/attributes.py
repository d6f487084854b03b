"""Typed attributes, read off a kernel's keyword-only parameters."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from ops.core.errors import quoted
from opserve.dtypes import ALL, BY_ONNX_NUMBER, Array, DType, parse_dtype

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def _read_float(value: Any) -> float:
    if isinstance(value, str):
        return _NON_FINITE[value]
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError
    return float(value)


def _read_int(value: Any) -> int:
    if not _read_float(value).is_integer() or not -(2**63) <= int(value) < 2**63:
        raise ValueError
    return int(value)


def _read_bool(value: Any) -> bool:
    return bool(value) if isinstance(value, bool | np.bool_) else {0: False, 1: True}[_read_int(value)]


def _read_dtype(value: Any) -> DType:
    if isinstance(value, np.dtype):
        value = value.name
    return parse_dtype(value) if isinstance(value, str) else BY_ONNX_NUMBER[_read_int(value)]


def _instance_of(*kinds: type, value: Any) -> Any:
    if not isinstance(value, kinds):
        raise TypeError
    return value


def _read_tensor(value: Any) -> Any:
    if _instance_of(np.ndarray, value=value).dtype not in ALL:
        raise ValueError
    return value


def _list_of(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(map(read, _instance_of(list, tuple, value=value)))


_KINDS: dict[str, tuple[Any, Callable[[Any], Any], str]] = {
    "float": (float, _read_float, "a number"),
    "int": (int, _read_int, "a whole number that fits int64"),
    "bool": (bool, _read_bool, "0, 1, false or true"),
    "string": (str, lambda value: _instance_of(str, value=value), "text"),
    "ints": (Ints, _list_of(_read_int), "a list of whole numbers that fit int64"),
    "floats": (Floats, _list_of(_read_float), "a list of numbers"),
    "strings": (Strings, _list_of(lambda value: _instance_of(str, value=value)), "a list of texts"),
    "dtype": (DType, _read_dtype, "the name of a dtype with its width, such as 'float32', or ONNX's number for it"),
    "tensor": (Array, _read_tensor, "a tensor"),
}


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str
    doc: str
    required: bool
    default: Any
    choices: tuple[Any, ...] = ()

    @classmethod
    def from_parameter(cls, parameter: inspect.Parameter, doc: str) -> "Attribute":
        annotation = parameter.annotation
        if get_origin(annotation) in (Union, UnionType):
            annotation = next(member for member in get_args(annotation) if member is not NoneType)
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        if choices:
            annotation = type(choices[0])
        kind = next((kind for kind, (known, _, _) in _KINDS.items() if known == annotation), None)
        if kind is None:
            raise TypeError(
                f"Annotate the attribute {parameter.name} as float, int, bool, str, a Literal, Ints, Floats, "
                "Strings, DType or Array."
            )
        required = parameter.default is parameter.empty
        return cls(parameter.name, kind, doc, required, None if required else parameter.default, choices)

    def read(self, value: Any) -> Any:
        """`value` in the attribute's type. Raises ValueError with what would have been accepted."""
        if value is None and self.default is None and not self.required:
            return None
        _, read, accepted = _KINDS[self.kind]
        if self.choices:
            accepted = "one of " + ", ".join(map(repr, self.choices))
        try:
            typed = read(value)
            if self.choices and typed not in self.choices:
                raise ValueError
        except (TypeError, ValueError, KeyError, OverflowError):
            raise ValueError(accepted + (f", not {quoted(value)}" if isinstance(value, str) else "")) from None
        return typed


class Unchecked(Attribute):
    """Of an op that no request can name. Its value is any object, told from others by its `repr`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "", "", True, None)

    def read(self, value: Any) -> Any:
        return value
