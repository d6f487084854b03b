"""Example calls, and the seeded source of random ones that declarations describe themselves with."""

from typing import Any, TypeVar

import numpy as np

from ops.core.spec import Shape
from opserve.dtypes import Array

Choice = TypeVar("Choice")


class Sample:
    """The arguments of one call. Inputs are arrays, numbers, nested lists, or None for one that is left out."""

    def __init__(self, /, *inputs: Any, output_count: int | None = None, **attrs: Any) -> None:
        self.inputs = inputs
        self.output_count = output_count
        self.attrs = attrs

    def with_inputs(self, inputs: list[Any]) -> "Sample":
        return Sample(*inputs, output_count=self.output_count, **self.attrs)

    def __repr__(self) -> str:
        inputs = [f"{x.dtype.name}{list(x.shape)}" if isinstance(x, np.ndarray) else repr(x) for x in self.inputs]
        return f"({', '.join([*inputs, *(f'{name}={value!r}' for name, value in self.attrs.items())])})"


class Draw:
    """Random parts of a call. Bounds on whole numbers are inclusive."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def integer(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high, endpoint=True))

    def number(self, low: float = -2.0, high: float = 2.0) -> float:
        return float(self.rng.uniform(low, high))

    def flag(self) -> bool:
        return bool(self.integer(0, 1))

    def choice(self, *options: Choice) -> Choice:
        return options[self.integer(0, len(options) - 1)]

    def axis(self, rank: int) -> int:
        return self.integer(-rank, rank - 1)

    def size(self, smallest: int = 0) -> int:
        """The length of an axis: short, and now and then 0 if that is allowed."""
        return 0 if smallest == 0 and self.integer(0, 15) == 0 else self.integer(max(smallest, 1), smallest + 4)

    def shape(self, min_rank: int = 0, max_rank: int = 4, smallest: int = 0) -> Shape:
        return tuple(self.size(smallest) for _ in range(self.integer(min_rank, max_rank)))

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        if self.flag():
            return shape
        return tuple(self.choice(size, size, 1) for size in shape[self.integer(0, len(shape)) :])

    def floats(self, shape: Shape, low: float = -2.0, high: float = 2.0) -> Array:
        return np.asarray(self.rng.uniform(low, high, shape))

    def integers(self, shape: Shape, low: int, high: int) -> Array:
        return np.asarray(self.rng.integers(low, max(low, high), shape, endpoint=True))

    def booleans(self, shape: Shape) -> Array:
        return np.asarray(self.rng.random(shape) < 0.5)
