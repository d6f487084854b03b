"""The derivatives of a formula, as formulas, and the rule that zero wins in their products."""

import functools
import operator
from collections.abc import Callable, Collection, Container, Sequence

import numpy as np

from ops.formula.term import Term, axes_of, make, ordered, remade, rewritten, row_terms, substituted
from ops.formula.tracing import Applied, Formula, Tracer, Values, term_of, trace
from opserve.dtypes import FLOATS


class NoDerivativeError(Exception):
    """The formula passes through a function that has no slope."""


def _share_of_maximum(g: Values, y: Values, x: Values) -> Values:
    attains = (x == y) | (x != x)
    return np.where(attains, g / np.sum(attains.astype(x.dtype), y.term.data, keepdims=True), 0)


def _with_sign(g: Values, x: Values) -> Values:
    return np.where(x == 0, 0, np.where(x < 0, -g, g))


# For each argument of a step: its gradient, from the gradient g of the step's value y and from the arguments.
_PULLS: dict[str, Sequence[Formula | None]] = {
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "subtract": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "multiply": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "divide": [lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)],
    "negative": [lambda g, y, x: -g],
    "absolute": [lambda g, y, x: _with_sign(g, x)],
    "sqrt": [lambda g, y, x: g / (2 * y)],
    "cast": [lambda g, y, x: g],
    "where": [None, lambda g, y, mask, *_: np.where(mask, g, 0), lambda g, y, mask, *_: np.where(mask, 0, g)],
    "rarely": [None, None, lambda g, *_: g],
    "sum": [lambda g, y, x: g],
    "max": [_share_of_maximum],
    **{kind: [None] for kind in ("floor", "ceil", "trunc", "rint")},
}
_PULLS["times"], _PULLS["over"] = _PULLS["multiply"], _PULLS["divide"]


def _pull(term: Term, position: int, upstream: Values) -> Values | None:
    args = [Tracer(x) for x in term.args]
    if term.kind == "apply":
        applied: Applied = term.data
        rule = applied.pulls[position]
        return rule and rule(upstream, *args, **dict(applied.keywords))
    if term.kind not in _PULLS and axes_of(term):
        raise NoDerivativeError(f"it takes a {term.kind}")
    if term.kind not in _PULLS:
        raise NoDerivativeError(term.data.reason if term.kind == "opaque" else "it works on the bits of a float")
    rule = _PULLS[term.kind][position]
    return rule and rule(upstream, Tracer(term), *args)


def gradients(
    result: Term, upstream: Term, axes: tuple[int, ...] = (), row_inputs: Container[int] = ()
) -> dict[int, Term]:
    """By position, the gradient of each input that has one, given the input `upstream` as that of the result.

    `row_inputs` are those with one value for each row along `axes`. Their gradients come summed over the row.
    """
    order = ordered([result])
    varying: set[Term] = set()
    for term in order:
        if term.dtype in FLOATS and (term.kind in ("input", "view") or not varying.isdisjoint(term.args)):
            varying.add(term)
    per_row = row_terms([upstream, *order], row_inputs) if axes else set()
    # What arrives at each term: once for each element, and once for each row.
    arriving: dict[tuple[Term, bool], Values] = {(result, upstream in per_row): Tracer(upstream)}
    found = {}
    for term in reversed(order):
        by_element, by_row = arriving.pop((term, False), None), arriving.pop((term, True), None)
        if by_element is not None and term in per_row:
            by_element = np.sum(by_element, axes, np.float64, keepdims=True).astype(term.dtype)
        total = by_element if by_row is None else by_row if by_element is None else by_element + by_row
        if total is None or term not in varying:
            continue
        if term.kind == "input":
            found[term.data] = total.term
        for position, arg in enumerate(term.args):
            if (arg in varying or term.kind == "view") and (part := _pull(term, position, total)) is not None:
                key = (arg, term in per_row and not axes_of(term))
                part = Tracer(term_of(part, arg.dtype))
                arriving[key] = arriving[key] + part if key in arriving else part
    return dict(zip(found, zero_wins(list(found.values()), [upstream]), strict=True))


def zero_wins(results: Sequence[Term], derivatives: Collection[Term]) -> list[Term]:
    """Rewrite each product or quotient that depends on the `derivatives`, so that 0 times infinity or NaN is 0."""
    carrying = set(derivatives)

    def rule(term: Term, args: tuple[Term, ...]) -> Term:
        if carrying.isdisjoint(term.args):
            return term
        carrying.add(term)
        if term.kind in ("multiply", "divide") and term.dtype in FLOATS:
            return make("times" if term.kind == "multiply" else "over", term.dtype, args)
        if term.kind == "opaque":
            # A gradient kernel is linear in the derivatives that it takes.
            zeros = [Tracer(new) == 0 for old, new in zip(term.args, args, strict=True) if old in carrying]
            return term_of(np.where(functools.reduce(operator.and_, zeros), 0, Tracer(remade(term, args))))
        return remade(term, args)

    return rewritten(results, rule)


def gradient_of(expression: Formula) -> Callable[..., Values]:
    """The formula (dy, x, keywords) of the gradient of a formula of x."""

    def gradient(dy: Tracer, x: Tracer, **keywords: object) -> Values:
        found = gradients(trace(expression, [x.dtype], keywords), make("input", x.dtype, (), 1))
        return Tracer(substituted(found[0], [x.term, dy.term])) if found else np.zeros_like(dy)

    return gradient
