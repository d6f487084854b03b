"""What the attention ops share: tensors split into heads, masks, and the weighted sum."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ops import DType, Expression, Lazy, Node, Shape, Spec, Symbol, require
from ops.core.gradient import reshaped


def heads_shape(x: Spec | Symbol, count: int | None, name: str, counted_by: str) -> Shape:
    """(batch, heads, length, size), of a tensor that has this shape or is (batch, length, heads · size)."""
    require(x.ndim in (3, 4), name, f"needs {name} to have 3 or 4 axes, but it has the shape {list(x.shape)}.")
    if x.ndim == 4:
        require(not count or count == x.shape[1], counted_by, f"needs {counted_by} to match {name}'s axis 1.")
        return x.shape
    batch, length, width = x.shape
    count = count or 0
    require(count > 0 and width % count == 0, counted_by, f"needs {counted_by} to divide {name}'s last axis, {width}.")
    return batch, count, length, width // count


class Heads(NamedTuple):
    term: Lazy
    shape: Shape
    """(batch, heads, length, size)."""

    @classmethod
    def split(cls, rows: Lazy, shape: Shape) -> "Heads":
        batch, count, length, size = shape
        return cls(Node("Transpose", reshaped(rows, (batch, length, count, size)), perm=[0, 2, 1, 3]), shape)

    @classmethod
    def of(cls, x: Symbol, count: int | None) -> "Heads":
        return cls(x, x.shape) if x.ndim == 4 else cls.split(x, heads_shape(x, count, "", ""))

    @property
    def length(self) -> int:
        return self.shape[2]

    def joined(self) -> Lazy:
        """As (batch, length, heads · size)."""
        batch, count, length, size = self.shape
        return reshaped(Node("Transpose", self.term, perm=[0, 2, 1, 3]), (batch, length, count * size))

    def after(self, past: "Heads | Symbol | None") -> "Heads":
        if past is None:
            return self
        joined = Node("Concat", past.term if isinstance(past, Heads) else past, self.term, axis=2)
        return Heads(joined, (*self.shape[:2], past.shape[2] + self.length, self.shape[3]))


def check_heads(q: Shape, k: Shape, v: Shape, names: tuple[str, str] = ("K", "V")) -> None:
    key, value = names
    fits = (k[0], k[3]) == (q[0], q[3]) and k[1] > 0 and q[1] % k[1] == 0
    message = f"needs {key} to have the queries' batch and head size, and a number of heads that divides theirs."
    require(fits, key, f"{message} By heads it is {list(k)}, and they are {list(q)}.")
    require(v[:3] == k[:3], value, f"needs {value} to have the batch, heads and length of {key}, {list(k[:3])}.")


def total_length(new: Shape, past: Spec | None, name: str) -> int:
    fits = past is None or (past.ndim == 4 and (*past.shape[:2], past.shape[3]) == (*new[:2], new[3]))
    require(fits, name, f"needs {name} to have the shape [{new[0]}, {new[1]}, any, {new[3]}].")
    return new[2] + (0 if past is None else past.shape[2])


def require_broadcast(shape: Shape, to: Shape, name: str) -> None:
    fits = len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))
    require(fits, name, f"needs {name} to broadcast to {list(to)}, but it has the shape {list(shape)}.")


def part(x: Expression, start: int, end: int, axis: int = -1) -> Lazy:
    return Node("Slice", x, [start], [end], [axis])


def positions(count: int) -> Lazy:
    return Node("Range", np.array(0), count, 1)


def all_of(conditions: Iterable[Lazy | None]) -> Lazy | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, given) if given else None


def within_window(queries: int, keys: int, offset: Expression, left: int, right: int) -> Lazy | None:
    """Which keys each query sees, if the first query stands at `offset`. A side that is negative has no bound."""
    ahead = positions(keys) - (reshaped(positions(queries), (queries, 1)) + offset)
    return all_of([ahead >= -left if left >= 0 else None, ahead <= right if right >= 0 else None])


def bias_of(allowed: Lazy | None, added: Lazy | None, dtype: DType, otherwise: float = -math.inf) -> Lazy | None:
    """What to add to the scores."""
    if allowed is None:
        return added
    return Node("Where", allowed, np.zeros((), dtype) if added is None else added, otherwise)


def scores_of(q: Heads, k: Heads, scale: float | None) -> Lazy:
    """Queries that share their keys go through one product, so no key is repeated."""
    batch, count, length, size = q.shape
    scaled = q.term * (1 / math.sqrt(size or 1) if scale is None else scale)
    keys = Node("Transpose", k.term, perm=[0, 1, 3, 2])
    if count == k.shape[1]:
        return scaled @ keys
    grouped = reshaped(scaled, (batch, k.shape[1], count // k.shape[1] * length, size))
    return reshaped(grouped @ keys, (batch, count, length, k.length))


def capped(scores: Lazy, softcap: float) -> Lazy:
    return Node("Tanh", scores / softcap) * softcap if softcap else scores


def weighted(weights: Lazy, q: Heads, v: Heads) -> Heads:
    batch, count, length, _ = q.shape
    shape = (batch, count, length, v.shape[3])
    if count == v.shape[1]:
        return Heads(weights @ v.term, shape)
    grouped = reshaped(weights, (batch, v.shape[1], count // v.shape[1] * length, v.length))
    return Heads(reshaped(grouped @ v.term, shape), shape)
