"""Tensors without their data, and the shape arithmetic that ops share."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ops.core.errors import require
from opserve.dtypes import Array, DType

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """The dtype and shape of a tensor. It reads like an array, so one helper can serve a shape rule and a kernel."""

    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


Tensor = Spec | Array


class Untyped(Protocol):
    """Numbers written without a dtype. They take the one that their first use demands, and `repr` shows them all."""

    shape: Shape
    boolean: bool

    def typed(self, dtype: DType) -> Array: ...


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor.dtype, tensor.shape)


def checked_axis(axis: int, rank: int, at: str = "axis") -> int:
    """`axis` counted from the front. Refuses one that is out of range."""
    accepted = f"an axis from {-rank} to {rank - 1}" if rank else "an input with at least one axis"
    require(-rank <= axis < rank, at, f"needs {accepted}, but {at} is out of range for rank {rank}.", "invalid_axis")
    return axis % rank


def checked_axes(axes: Iterable[int], rank: int, at: str = "axes") -> tuple[int, ...]:
    """`axes` counted from the front, in their order. Refuses any that is out of range or repeated."""
    checked: list[int] = []
    for axis in axes:
        position = checked_axis(int(axis), rank, at)
        require(position not in checked, at, f"needs distinct {at}, but one is repeated.", "invalid_axis")
        checked.append(position)
    return tuple(checked)


def broadcast_shape(first: Shape, second: Shape, at: str) -> Shape:
    """The shape that both broadcast to. `at` names the input that has the second."""
    if first == second:
        return first
    rank = max(len(first), len(second))
    pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True))
    require(
        all(left == right or 1 in (left, right) for left, right in pairs),
        at,
        f"cannot broadcast {at}, of shape {list(second)}, with the shape {list(first)}.",
    )
    return tuple(right if left == 1 else left for left, right in pairs)


def require_broadcasts_to(shape: Shape, target: Shape, at: str) -> None:
    fits = broadcast_shape(target, shape, at) == target
    require(fits, at, f"needs {at} to broadcast to {list(target)}, but it has the shape {list(shape)}.")


def require_shape(tensor: Tensor, shape: Shape, at: str) -> None:
    require(tensor.shape == shape, at, f"needs {at} to have the shape {list(shape)}, but it has {list(tensor.shape)}.")
