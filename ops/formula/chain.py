"""Formulas that feed one another, joined into one kernel."""

from collections.abc import Hashable
from typing import NamedTuple

from ops.formula.loop import Kernel
from ops.formula.term import Term, inputs_of, ordered, remembered, substituted
from ops.runtime.budget import checkpoint
from ops.runtime.cache import BoundedCache
from opserve.dtypes import DType

# The cache's capacity is counted in steps, each of which takes about a kilobyte.
_kernels: BoundedCache[Kernel] = BoundedCache(40_000)


class Link(NamedTuple):
    """Registers number the chain's inputs and then the result of each link."""

    formula: Term
    reads: tuple[int | Term | None, ...]
    """For each input of the formula: a register, a constant, or None if it is left out."""


class Extent(NamedTuple):
    steps: int
    is_opaque: bool


@remembered
def extent_of(formula: Term) -> Extent:
    kinds = [term.kind for term in ordered([formula])]
    return Extent(len(kinds), "opaque" in kinds)


def kernel_of(dtypes: tuple[DType, ...], links: tuple[Link, ...], writes: tuple[int, ...]) -> Kernel:
    key: Hashable = (dtypes, links, writes)
    if (kernel := _kernels.get(key)) is None:
        registers = inputs_of(dtypes)
        for formula, reads in links:
            checkpoint()
            inputs = {k: registers[x] if isinstance(x, int) else x for k, x in enumerate(reads) if x is not None}
            registers.append(substituted(formula, inputs))
        kernel = Kernel([registers[index] for index in writes], len(dtypes))
        if not any(link.formula.holds_array for link in links):
            _kernels.put(key, kernel, kernel.steps + len(links) + 4)
    return kernel
