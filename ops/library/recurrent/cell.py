"""One round of a recurrence as a formula, and the formula of the recurrence that gives its gradient."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from ops import DType, Values
from ops.formula.derivative import gradients
from ops.formula.loop import Kernel
from ops.formula.lowering import chained
from ops.formula.term import Term, constant, make, ordered, substituted
from ops.formula.tracing import Tracer, term_of

Blocks = tuple[Term, ...]


class Operand(NamedTuple):
    """A tensor whose last axis holds some blocks side by side, as the gates of a layer lie."""

    dtype: DType
    blocks: int
    is_derivative: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Cell:
    """The operands are the first state times a matrix, the states, and then those that each round is given."""

    operands: tuple[Operand, ...]
    results: tuple[Blocks, ...]
    """The next states. Their terms number the blocks of all the operands in one row."""
    kept: int | None = None
    """The state that holds the product, which saves the gradient from multiplying again."""
    absorbed: frozenset[int] = frozenset()
    """The given blocks that are only ever added to the product. That state holds the sums, so they count as 0 after."""

    @functools.cached_property
    def read(self) -> list[int]:
        """The blocks that the results depend on."""
        return _inputs_in(itertools.chain(*self.results))

    @functools.cached_property
    def kernel(self) -> Kernel:
        """Its inputs are the blocks that are read."""
        owners = [operand for operand in self.operands for _ in range(operand.blocks)]
        own = {block: make("input", owners[block].dtype, (), k) for k, block in enumerate(self.read)}
        derivatives = tuple(k for k, block in enumerate(self.read) if owners[block].is_derivative)
        return Kernel([chained(substituted(x, own), derivatives) for x in itertools.chain(*self.results)], len(own))


def _inputs_in(terms: Iterable[Term]) -> list[int]:
    return sorted(term.data for term in ordered(terms) if term.kind == "input")


def _blocks_of(operands: Sequence[Operand], first: int = 0) -> list[Blocks]:
    numbers = itertools.count(first)
    return [tuple(make("input", x.dtype, (), next(numbers)) for _ in range(x.blocks)) for x in operands]


def _with_addend(block: Term, results: Sequence[Term], given: Blocks) -> Term:
    """The sum of a block of the product and a given one, if neither is used in any other way. Or else the block."""
    terms = ordered(results)
    match [term for term in terms if block in term.args]:
        case [total] if total.kind == "add":
            (other,) = {*total.args} - {block} or {block}
            if other in given and sum(other in term.args for term in terms) == 1 and {block, other}.isdisjoint(results):
                return total
    return block


def cell_of(formula: Callable[..., Sequence[Values]], operands: Sequence[Operand], states: int) -> Cell:
    """The formula takes a list of blocks for each operand, and gives one block for each state.

    The cell has one more state, after those, which keeps the product.
    """
    wider = (*operands[: 1 + states], operands[0], *operands[1 + states :])
    blocks = _blocks_of(wider)
    del blocks[1 + states]
    results = [term_of(x, operands[0].dtype) for x in formula(*[[*map(Tracer, some)] for some in blocks])]
    given = tuple(itertools.chain(*blocks[1 + states :]))
    kept = tuple(_with_addend(block, results, given) for block in blocks[0])
    absorbed = frozenset(x.data for total in kept for x in total.args if x in given)
    return _shared(Cell(wider, (*((x,) for x in results), kept), states, absorbed))


@functools.lru_cache(maxsize=256)
def _shared(cell: Cell) -> Cell:
    """Equal cells are one object, with one kernel."""
    return cell


class Source(NamedTuple):
    role: Literal["operand", "arriving"]
    position: int


class Adjoint(NamedTuple):
    cell: Cell
    """It runs the other way, with the transposed matrix."""
    given: list[Source]
    """What each round is given: operands of the forward round, and gradients that arrive at its results."""
    states: dict[int, int]
    """For an operand of the forward cell, the state that holds its gradient. A state's lacks what the product adds."""


@functools.lru_cache(maxsize=256)
def adjoint_of(cell: Cell, flowing: tuple[bool, ...], wanted: tuple[int, ...]) -> Adjoint:
    """`flowing` says at which states a gradient arrives from outside. `wanted` are operands that rounds are given."""
    operands, count, dtype = cell.operands, len(cell.results), cell.operands[0].dtype
    blocks, size = _blocks_of(operands), sum(x.blocks for x in operands)
    # The whole gradient of each result stands as a further input at first.
    upstream = _blocks_of(operands[1 : count + 1], size)
    pairs = zip(itertools.chain(*upstream), itertools.chain(*cell.results), strict=True)
    total = functools.reduce(operator.add, [Tracer(weight) * Tracer(result) for weight, result in pairs])
    found = gradients(total.term, make("input", dtype, (), -1))

    groups: dict[Blocks, int] = {}
    states = {}
    for k in (*range(count + 1), *wanted):
        if k == 0 or any(x.data in found for x in blocks[k]):
            states[k] = groups.setdefault(tuple(found.get(x.data, constant(0, dtype)) for x in blocks[k]), len(groups))
    read = set(_inputs_in(itertools.chain(*groups))) - cell.absorbed
    given = [Source("operand", k) for k in range(len(operands)) if read.intersection(x.data for x in blocks[k])]
    given += [Source("arriving", k) for k in range(count) if flowing[k]]
    own = [Operand(dtype, operands[1].blocks, True), *(Operand(dtype, len(group), True) for group in groups)]
    own += [operands[k] if role == "operand" else Operand(dtype, operands[k + 1].blocks, True) for role, k in given]
    inner = _blocks_of(own)
    sources = dict(zip(given, inner[1 + len(groups) :], strict=True))

    inputs = {-1: constant(1, dtype)}
    for (role, k), new in sources.items():
        if role == "operand":
            inputs.update(zip([x.data for x in blocks[k]], new, strict=True))
    inputs.update(dict.fromkeys(cell.absorbed, constant(-0.0, dtype)))
    for k, weights in enumerate(upstream):
        parts = [inner[0] if k == 0 else None, sources.get(Source("arriving", k))]
        parts.append(inner[1 + states[k + 1]] if k + 1 in states else None)
        for block, weight in enumerate(weights):
            terms = [Tracer(part[block]) for part in parts if part]
            inputs[weight.data] = functools.reduce(operator.add, terms).term if terms else constant(0, dtype)
    results = tuple(tuple(substituted(x, inputs) for x in group) for group in groups)
    return Adjoint(_shared(Cell(tuple(own), results)), given, states)
