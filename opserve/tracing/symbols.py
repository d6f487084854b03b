"""The stand-in for an array, and the graph that its uses are recorded in."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opserve.client.errors import TraceError
from opserve.client.requests import node
from opserve.dtypes import INT64, NAMES, Array, DType

Shape = tuple[int, ...]
Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}
"""For each of NumPy's functions and ufuncs that can be traced, what records it."""

# A larger constant travels as an input, so that the server need not keep it with the plan.
_WRITTEN_ELEMENTS = 64
_METHODS = {
    "all", "any", "argmax", "argmin", "clip", "copy", "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min",
    "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
}  # fmt: skip


def untraceable(what: str, hint: str = "") -> TraceError:
    return TraceError(f"{what} cannot be traced. {hint}".rstrip())


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    """The rule takes the recording, and then those of the function's own arguments that can be traced."""

    def declare(record: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, record))
        return record

    return declare


def hollow(shape: Sequence[int]) -> Array:
    """An array that takes no memory, on which NumPy itself works out a shape or words an error."""
    return np.empty(tuple(shape), np.dtype([]))


class Recording:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.constants: dict[str, Any] = {}
        """The graph's inputs that are not the function's."""
        self.is_open = True
        self._count = 0
        self._large: dict[tuple[DType, Shape, bytes], Symbol] = {}

    def fresh(self) -> str:
        """No parameter of a function can have such a name."""
        self._count += 1
        return f"%{self._count}"

    def emit(self, op: str, inputs: Sequence[Any], dtype: DType, shape: Sequence[int], **attrs: Any) -> "Symbol":
        """One node with one output. A list among the inputs holds sizes or axes."""
        names = [self.lifted(x, INT64 if isinstance(x, list) else None).name for x in inputs]
        self.nodes.append(node(op, names, name := self.fresh(), **attrs))
        return Symbol(self, name, dtype, shape)

    def lifted(self, x: Any, dtype: DType | None = None) -> "Symbol":
        """Whatever NumPy would take for an array, as a value of the graph."""
        if holds_symbols(x) and not isinstance(x, Symbol):
            x = RULES[np.stack](self, x)
        if not isinstance(x, Symbol):
            return self._constant(np.array(x, dtype))
        x.check(self)
        return x if dtype is None or dtype == x.dtype else self.emit("Cast", [x], dtype, x.shape, to=named(dtype))

    def _constant(self, array: Array) -> "Symbol":
        array = array.astype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype, copy=False)
        named(array.dtype)
        if array.size <= _WRITTEN_ELEMENTS:
            return self.emit("Constant", [], array.dtype, array.shape, value=array)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._large:
            self._large[key] = Symbol(self, self.fed(array), array.dtype, array.shape)
        return self._large[key].copy()

    def fed(self, constant: Any) -> str:
        self.constants[name := self.fresh()] = constant
        return name


def named(dtype: DType) -> str:
    if dtype not in NAMES:
        raise untraceable(f"A value of dtype {dtype}")
    return NAMES[dtype]


def holds_symbols(x: Any) -> bool:
    return isinstance(x, Symbol) or (isinstance(x, list | tuple) and any(map(holds_symbols, x)))


def _refusing(what: str, hint: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise untraceable(what, hint)

    return refuse


class Symbol(NDArrayOperatorsMixin):
    """It has a dtype and a shape, but no values."""

    is_bare = False
    """Whether it is an argument that was given as Python numbers, and so takes the dtype that a model demands."""

    def __init__(self, recording: Recording, name: str, dtype: DType, shape: Sequence[int]) -> None:
        self.recording, self.name, self.dtype, self.shape = recording, name, dtype, tuple(map(int, shape))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        # All that NumPy may hold in the same memory share a count of the writes to it.
        self._writes, self._seen = [0], 0

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def check(self, recording: Recording) -> None:
        if recording is not self.recording or not recording.is_open:
            raise untraceable("A value that was kept from another trace")
        if self._seen != self._writes[0]:
            raise untraceable("A change in place that another view of the array sees", "Write x = x + y for x += y.")

    def viewing(self, source: "Symbol") -> "Symbol":
        view = self.copy()
        view._writes, view._seen = source._writes, source._seen
        return view

    def copy(self) -> "Symbol":
        self.check(self.recording)
        return Symbol(self.recording, self.name, self.dtype, self.shape)

    def _overwritten(self, value: "Symbol") -> "Symbol":
        if not np.can_cast(value.dtype, self.dtype, "same_kind") or value.shape != self.shape:
            raise ValueError(f"{value} does not fit into {self} in place.")
        value = self.recording.lifted(value, self.dtype)
        if not self.ndim:  # NumPy's sums and elements are scalars, which never change.
            return value
        self._writes[0] += 1
        self.name, self._seen = value.name, self._writes[0]
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        (out, *_) = keywords.pop("out", [None])
        if out is not None and not isinstance(out, Symbol):
            raise untraceable(f"{name} into an array of NumPy's own", "Write x = x + y for x += y.")
        result = _recorded(self.recording, ufunc if method == "__call__" else (ufunc, method), name, inputs, keywords)
        return result if out is None else out._overwritten(result)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        return _recorded(self.recording, function, name, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *arguments, **keywords: getattr(np, name)(self, *arguments, **keywords)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise untraceable(f"An array's .{name}")
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> "Symbol":
        result: Symbol = RULES[np.ndarray.__getitem__](self.recording, self, key)
        return result

    def __len__(self) -> int:
        return len(hollow(self.shape))

    def __iter__(self) -> Iterator["Symbol"]:
        return (self[index] for index in range(len(self)))

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        cast = self.recording.lifted(self, np.dtype(dtype))
        return cast.copy() if copy else cast

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **keywords)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return self.reshape(-1).copy()

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    __bool__ = _refusing("A branch on a traced value", "Use np.where, and & or | between conditions.")
    __float__ = __int__ = __index__ = __complex__ = _refusing(
        "A traced value as a Python number", "Use NumPy's functions in place of math's, and keep sizes constant."
    )
    __array__ = _refusing(
        "A traced value as an array of NumPy's own",
        "np.array, np.asarray, indexing a constant, other libraries and a target's other verbs all need one. "
        "Use np.stack, or client.op('Gather') on a constant.",
    )
    __setitem__ = _refusing("Assignment to elements", "Build the array with np.where, np.stack or np.concatenate.")


def _recorded(recording: Recording, key: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if key not in RULES:
        raise untraceable(name, "If the server has an op for it, call that with client.op.")
    if keywords.get("out") is None:
        keywords.pop("out", None)
    try:
        inspect.signature(RULES[key]).bind(recording, *arguments, **keywords)
    except TypeError as error:
        raise untraceable(f"{name} with these arguments", f"{str(error).capitalize()}.") from None
    return RULES[key](recording, *arguments, **keywords)
