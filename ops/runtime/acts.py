"""What a kernel does to data, in a form that can be recorded, and then repeated without the code around it.

A kernel that declares `replays` allocates, reads and writes data only through this file, `layout.py` and formulas. The
rest of its code may look at shapes and strides, but never at a request's numbers.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, Protocol

import numpy as np

from opserve.dtypes import Array


class Listener(Protocol):
    def allocated(self, array: Array) -> None: ...

    def fixed(self, array: Array) -> None: ...

    def called(self, function: Callable[..., object], args: tuple[Any, ...]) -> None: ...

    def abreast(self, parts: Sequence[Callable[[], None]]) -> None:
        """Run parts that may later run on a thread each."""

    def too_early(self) -> None:
        """A loop is not compiled yet."""


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def heard_by(chosen: Listener | None) -> Iterator[None]:
    token = listener.set(chosen)
    try:
        yield
    finally:
        listener.reset(token)


def do(function: Callable[..., object], *args: Any) -> None:
    """Call a function that works in place on the arrays among its arguments, alone or in tuples. It may read data."""
    if (heard := listener.get()) is None:
        function(*args)
        return
    heard.called(function, args)
    with heard_by(None):
        function(*args)


def made(function: Callable[..., Any], *args: Any) -> Array:
    """The new array that a NumPy function gives, whose next parameter after `args` is `out`."""
    result = np.asarray(function(*args))
    if heard := listener.get():
        heard.allocated(result)
        heard.called(function, (*args, result))
    return result


def fresh(array: Array) -> Array:
    """Declares an array that was just allocated, and holds nothing yet."""
    if heard := listener.get():
        heard.allocated(array)
    return array


def fixed(array: Array) -> Array:
    """Declares an array whose numbers are the same for every request."""
    if heard := listener.get():
        heard.fixed(array)
    return array


def assign(target: Array, value: Any) -> None:
    do(operator.setitem, target, ..., value)


def copy_of(x: Array, order: Literal["C", "K"] = "C") -> Array:
    assign(copy := fresh(np.empty_like(x, order=order)), x)
    return copy


def contiguous(x: Array) -> Array:
    return x if x.flags.c_contiguous else copy_of(x)


def reshape(x: Array, *shape: int) -> Array:
    """`x.reshape`, for where that may copy."""
    result = x.reshape(shape)
    if (heard := listener.get()) and not np.may_share_memory(result, x):
        heard.allocated(result)
        heard.called(operator.setitem, (result.reshape(x.shape), ..., x))
    return result
