"""From a traced formula to the exact steps that a loop runs, and the order in which it runs them."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from ops.formula.casts import canonical
from ops.formula.derivative import zero_wins
from ops.formula.term import Term, make, ordered, remade, remembered, rewritten, substituted
from ops.formula.tracing import Tracer, zero_wins_product, zero_wins_quotient
from opserve.dtypes import FLOAT32, FLOAT64, Array


@remembered
def inlined(result: Term) -> Term:
    """The term with each applied function replaced by its steps."""

    def rule(term: Term, args: tuple[Term, ...]) -> Term:
        return substituted(inlined(term.data.body), args) if term.kind == "apply" else remade(term, args)

    return rewritten([result], rule)[0]


@remembered
def chained(result: Term, derivatives: tuple[int, ...]) -> Term:
    """The inlined term, with zero winning wherever it multiplies the inputs at these positions."""
    result = inlined(result)
    carriers = [x for x in ordered([result]) if x.kind == "input" and x.data in derivatives] if derivatives else []
    return zero_wins([result], carriers)[0] if carriers else result


def _spelled_out(term: Term, args: tuple[Term, ...]) -> Term:
    if term.kind not in ("times", "over"):
        return remade(term, args)
    # If one operand is a finite constant other than 0, then 0 · ∞ cannot arise and the plain step is enough.
    if any(x.number and math.isfinite(x.number) for x in args):
        return make("multiply" if term.kind == "times" else "divide", term.dtype, args)
    step = zero_wins_product if term.kind == "times" else zero_wins_quotient
    spelled: Term = step(*map(Tracer, args)).term
    return spelled


def _with_canonical_nans(results: Sequence[Term]) -> list[Term]:
    moved: set[Term] = set()
    for term in ordered(results):
        if term.kind in ("input", "constant") or (term.kind == "where" and moved.issuperset(term.args[1:])):
            moved.add(term)
    return [x if x in moved or x.dtype not in (FLOAT32, FLOAT64) else canonical(Tracer(x)).term for x in results]


def lowered(results: Sequence[Term]) -> tuple[tuple[Term, ...], list[Array]]:
    """Inlined terms as exact steps, and their float constants as parameters: other values share the same code."""
    parameters: list[Array] = []

    def lifted(term: Term, args: tuple[Term, ...]) -> Term:
        if term.number is None or not any(term.data):
            return remade(term, args)
        parameters.append(term.value)
        return make("parameter", term.dtype, (), len(parameters) - 1)

    return tuple(rewritten(_with_canonical_nans(rewritten(results, _spelled_out)), lifted)), parameters


# The steps whose result is NaN whenever an operand is.
_SPREAD_NAN = ("add", "subtract", "multiply", "divide", "negative", "sqrt")


def usual_path(results: Sequence[Term], known: Container[Term]) -> tuple[list[Term], list[Term]]:
    """The results with the usual side of each `rarely`, and masks. Where any mask is true, the results are invalid."""
    new: dict[Term, Term] = {}
    masks = []
    for term in ordered(results, known, lambda x: x.args[::2] if x.kind == "rarely" else x.args):
        args = tuple([new.get(x, x) for x in term.args])
        new[term] = args[2] if term.kind == "rarely" else remade(term, args)
        if term.kind == "rarely":
            masks.append(args[0])
    # A test for NaN is needless if the NaN would reach another such test.
    tested = {mask: mask.args[0] for mask in masks if mask.kind == "not_equal" and mask.args[0] is mask.args[1]}
    behind = ordered(tested.values(), known, lambda x: x.args if x.kind in _SPREAD_NAN else ())
    implied = {x for term in behind if term.kind in _SPREAD_NAN for x in term.args}
    return [new.get(x, x) for x in results], [x for x in dict.fromkeys(masks) if tested.get(x) not in implied]


class Scheduled(NamedTuple):
    term: Term
    careful: list["Scheduled"]
    """For `rarely`, the steps that only its first choice needs."""


def scheduled(
    results: Iterable[Term], known: Container[Term] = (), args: Callable[[Term], Sequence[Term]] = lambda x: x.args
) -> list[Scheduled]:
    """The steps that give the results from the `known` terms. A step that only a `rarely` needs is nested in it."""
    branches: dict[Term, tuple[Term, ...]] = dict.fromkeys(results, ())
    order = ordered(branches, known, args)
    for term in reversed(order):
        for position, arg in enumerate(args(term)):
            use = (*branches[term], term) if term.kind == "rarely" and position == 1 else branches[term]
            branch = branches.get(arg, use)
            while branch != use[: len(branch)]:
                branch = branch[:-1]
            branches[arg] = branch
    steps: dict[Term | None, list[Scheduled]] = {None: []}
    for term in order:
        steps.setdefault(branches[term][-1] if branches[term] else None, []).append(
            Scheduled(term, steps.pop(term, []))
        )
    return steps[None]
