"""Exact steps run by NumPy, on one block of each array. This alone knows how to keep NumPy fast."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.spec import Shape
from ops.formula.lowering import Scheduled, scheduled
from ops.formula.term import ALONG_AXES, Term, numpy_step, ordered
from ops.formula.walk import SUM_LANES
from opserve.dtypes import Array

# From this many elements, three passes without a branch beat `np.where`.
_BRANCHLESS = 2048


class Block(NamedTuple):
    shape: Shape
    reduced: int = 0
    """How many axes make a row: the last ones if `along`, and else the first."""
    along: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-self.reduced, 0) if self.along else range(self.reduced))


def _select(mask: Array, chosen: Array, otherwise: Array) -> Any:
    if mask.size < _BRANCHLESS:
        return np.where(mask, chosen, otherwise)
    if chosen.dtype.kind == "b":
        return mask & chosen | ~mask & otherwise
    integers = f"i{chosen.itemsize}"
    base = otherwise.view(integers)
    return (np.bitwise_xor(chosen.view(integers), base) * mask ^ base).view(chosen.dtype)


def _folded(combine: np.ufunc, block: Block, x: Array) -> Any:
    """Reduce in the same order as the compiled loop. This relies on NumPy adding a matrix's rows one after another."""
    x = np.broadcast_to(x, block.shape)
    if not block.along:
        kept = block.shape[block.reduced :]
        # With a lone column, NumPy would add pairwise.
        rows = np.empty((*block.shape[: block.reduced], *kept[:-1], max(kept[-1], 2)), x.dtype)
        rows[...] = x
        return combine.reduce(rows, block.axes, keepdims=True, initial=combine.identity)[..., : kept[-1]]
    kept, length = block.shape[: -block.reduced], block.shape[-1]
    padded = x
    if length % SUM_LANES or not x.flags.c_contiguous:
        padded = np.empty((*block.shape[:-1], length + -length % SUM_LANES), x.dtype)
        padded[..., :length], padded[..., length:] = x, combine.identity
    lanes = combine.reduce(padded.reshape(*kept, -1, SUM_LANES), -2, initial=combine.identity)
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = combine(lanes[..., :half], lanes[..., half:])
    return lanes.reshape(*kept, *[1] * block.reduced)


def _scanned(combine: np.ufunc, block: Block, x: Array) -> Any:
    return combine.accumulate(np.broadcast_to(x, block.shape), block.axes[0], x.dtype)


def _max(block: Block, x: Array) -> Any:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    # Adding 0 turns −0 into 0, so the result does not depend on the order of the comparisons.
    return np.maximum.reduce(np.broadcast_to(x, block.shape), block.axes, keepdims=True, initial=lowest) + 0


def _count(block: Block) -> Any:
    return np.float64(math.prod(block.shape[axis] for axis in block.axes))


def _opaque(term: Term) -> Callable[..., Array]:
    def run(block: Block, *arrays: Array) -> Array:
        out = np.empty(block.shape or (1,), term.dtype)
        term.data.kernel(*[x if x.shape == out.shape else np.broadcast_to(x, out.shape) for x in arrays], out=out)
        return out.reshape(block.shape)

    return run


def _function_of(term: Term) -> Callable[..., Any]:
    own: dict[str, Callable[..., Any]] = {
        "where": _select,
        "rarely": _select,
        "sum": functools.partial(_folded, np.add),
        "prod": functools.partial(_folded, np.multiply),
        "cumsum": functools.partial(_scanned, np.add),
        "cumprod": functools.partial(_scanned, np.multiply),
        "max": _max,
        "count": _count,
    }
    return own.get(term.kind) or (_opaque(term) if term.kind == "opaque" else numpy_step(term))


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    reads: tuple[int, ...]
    writes: int
    careful: "list[_Instruction] | None"


class Evaluator:
    """Registers hold the block, the inputs, the numbers, and then each value until its last use."""

    def __init__(self, results: Sequence[Term], inputs: int, parameters: Sequence[Array]) -> None:
        self._register: dict[Term, int] = {}
        self._numbers: list[Array | None] = []
        for term in ordered(results):
            if term.kind == "input":
                self._register[term] = 1 + term.data
            elif term.kind in ("constant", "parameter"):
                self._register[term] = 1 + inputs + len(self._numbers)
                self._numbers.append(term.value if term.kind == "constant" else parameters[term.data])
        steps = scheduled(results, self._register)
        self._last_reader = {arg: term for term in _in_running_order(steps) for arg in term.args}
        for term in (*self._register, *results):
            self._last_reader.pop(term, None)
        self._first = 1 + inputs + len(self._numbers)
        self._idle: list[int] = []
        self.most_alive = 0
        self._instructions = self._assemble(steps)
        self._numbers += [None] * self.most_alive
        self._results = [self._register[term] for term in results]
        del self._register, self._last_reader

    def _assemble(self, steps: Sequence[Scheduled]) -> list[_Instruction]:
        instructions = []
        for term, careful in steps:
            branch = self._assemble(careful) if term.kind == "rarely" else None
            reads = tuple([self._register[x] for x in term.args])
            self._idle += [self._register[x] for x in set(term.args) if self._last_reader.get(x) is term]
            if not self._idle:
                self._idle.append(self._first + self.most_alive)
                self.most_alive += 1
            self._register[term] = self._idle.pop()
            function = _function_of(term)
            if term.kind in (*ALONG_AXES, "opaque"):
                reads = (0, *reads)
            instructions.append(_Instruction(function, reads, self._register[term], branch))
        return instructions

    def run(self, block: Block, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        registers: list[Any] = [block, *inputs, *self._numbers]
        _run(self._instructions, registers)
        results = [registers[index] for index in self._results]
        if len(results) > 1:
            # A result may be a view of an input, whose memory an earlier output takes over.
            results = [x if x.base is None and not any(x is given for given in inputs) else x.copy() for x in results]
        for output, result in zip(outputs, results, strict=True):
            output[...] = result


def _run(instructions: Sequence[_Instruction], registers: list[Any]) -> None:
    fetch = registers.__getitem__
    for function, reads, writes, careful in instructions:
        if careful is not None:
            if not np.count_nonzero(registers[reads[0]]):
                registers[writes] = registers[reads[2]]
                continue
            _run(careful, registers)
        registers[writes] = function(*map(fetch, reads))


def _in_running_order(steps: Sequence[Scheduled]) -> Iterator[Term]:
    for term, careful in steps:
        yield from _in_running_order(careful)
        yield term
