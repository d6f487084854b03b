"""Running sums and products."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, Values, op, require
from ops.core.batching import Site, Stack, along
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node, O, Symbol
from ops.core.spec import checked_axis, require_shape
from ops.formula import fused
from ops.formula.composed import is_normal
from ops.formula.tracing import running
from ops.library.reduction.signature import SUMMABLE
from ops.library.reduction.widening import within_range
from ops.library.zero_wins import Multiply, with_chain_products
from opserve.dtypes import FLOAT32, FLOAT64


def _shape(x: Spec, axis: Spec, dy: Spec | None = None) -> Shape:
    require(x.ndim, "x", "needs x to have at least one axis.", "invalid_axis")
    require(axis.size == 1, "axis", f"needs axis to be one number, but it has the shape {list(axis.shape)}.")
    if dy is not None:
        require_shape(dy, x.shape, "dY")
    return x.shape


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1)
    x = draw.floats(shape) * (draw.floats(shape) > -1.5)
    return Sample(x, draw.axis(len(shape)), exclusive=draw.flag(), reverse=draw.flag())


def _in_scan_order(x: Array, axis: Array, reverse: bool) -> Array:
    """A view whose first axis is the scanned one, in the direction of the scan."""
    moved = x.swapaxes(0, checked_axis(axis.item(), x.ndim))
    return moved[::-1] if reverse else moved


@fused
def _accumulate(terms: Values, *, combine: np.ufunc) -> Values:
    return running(combine, terms.astype(FLOAT64) if terms.dtype == FLOAT32 else terms, 0).astype(terms.dtype)


def _scan(combine: np.ufunc, x: Array, axis: Array, exclusive: bool, reverse: bool) -> Array:
    y = np.empty_like(x)
    terms, out = _in_scan_order(x, axis, reverse), _in_scan_order(y, axis, reverse)
    if exclusive:
        out[0] = combine.identity
        terms, out = terms[:-1], out[1:]
    _accumulate(terms, out=out, combine=combine)
    return y


_TENSORS = ("x", "factors", "dY")


def _stack(call: Stack) -> list[Lazy] | None:
    if call.stacked[1]:
        return None
    axis, rank = I(1), call.inputs[0].ndim
    # An axis that is too far back must stay out of range, and not come to mean the stack's.
    shifted = Node("Where", axis >= 0, axis + 1, Node("Where", axis < -rank, rank + 1, axis))
    return call.again({1: shifted, **{k: call.whole(k) for k in call.positions(_TENSORS)}})


def _scanned(call: Site) -> list[int]:
    return [checked_axis(call.data(1).item(), call.inputs[0].ndim)]


_BATCH = along(*_TENSORS, acts_on=_scanned)._replace(stack=_stack)


def _declaration(name: str, noun: str, summary: str, **options: Any) -> Callable[[Any], Any]:
    return op(
        f"{name}(x, axis: Tind) -> y",
        doc=f"""{summary}

        axis: One number: the axis to run along.
        exclusive: Whether each {noun} stops short of its own element.
        reverse: Whether to start from the end of the axis.
        """,
        types={"T": SUMMABLE},
        onnx=True,
        shape=_shape,
        batch=_BATCH,
        work=lambda x, axis: 1024 * x.size,
        scratch=lambda x, axis: 32 * x.size,
        example=Sample([1.0, 2.0, 3.0, 4.0], 0),
        samples=_samples,
        **options,
    )


def _sum_backwards(forward: Forward) -> Node:
    return Node("CumSum", GO(0), I(1), exclusive=forward.attrs["exclusive"], reverse=not forward.attrs["reverse"])


@_declaration(
    "CumSum",
    "sum",
    "The running sum along an axis, carried in float64 for any float.",
    gradient=_sum_backwards,
    large=lambda draw: Sample(draw.floats((1024, 1024)), 1),
)
def cumsum(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    return _scan(np.add, x, axis, exclusive, reverse)


@_declaration(
    "CumProd",
    "product",
    "The running product along an axis, carried in float64 for any float.",
    gradient=Node("CumProdGradient", I(0), I(1), GO(0)),
    large=lambda draw: Sample(draw.floats((1024, 1024), 0.9, 1.1), 1),
)
def cumprod(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    return _scan(np.multiply, x, axis, exclusive, reverse)


def _recurrence(multiply: Multiply, factors: Array, terms: Array) -> Array:
    """s[i] = terms[i] + factors[i] · s[i + 1], with one factor fewer than terms. Each round halves the length."""
    if len(terms) == 1:
        return terms
    pairs, links = len(terms) // 2, (len(terms) - 1) // 2
    merged = terms[::2].copy("K")
    merged[:pairs] += multiply(factors[::2], terms[1::2])
    even = _recurrence(multiply, multiply(factors[::2][:links], factors[1::2]), merged)
    result = np.empty_like(terms)
    result[::2], result[1::2] = even, terms[1::2]
    result[1::2][:links] += multiply(factors[1::2], even[1:])
    return result


_RECURRENCE: dict[str, Any] = {
    "batch": _BATCH,
    "flops": 4,
    "work": lambda x, *_: 32_768 * x.size,
    "scratch": lambda x, *_: 128 * x.size,
}


def _discounted_shape(x: Spec, axis: Spec, factors: Spec) -> Shape:
    require_shape(factors, _shape(x, axis), "factors")
    return x.shape


def _discounted_gradient(call: Forward) -> Gradients:
    dx = Node("DiscountedCumSum", GO(0), I(1), I(2), reverse=not call.attrs["reverse"])
    return [dx, None, dx * O(0)]


def _discounted_samples(draw: Draw) -> Sample:
    factors, axis = _samples(draw).inputs
    return Sample(draw.floats(factors.shape), axis, factors, reverse=draw.flag())


@op(
    "DiscountedCumSum(x, axis: Tind, factors) -> y",
    shape=_discounted_shape,
    gradient=_discounted_gradient,
    example=Sample([1.0, 2.0, 3.0, 4.0], 0, [0.5, 0.5, 0.5, 0.5]),
    samples=_discounted_samples,
    large=lambda draw: Sample(draw.floats((512, 512)), 1, draw.floats((512, 512), 0.9, 1.1)),
    **_RECURRENCE,
)
def discounted_cumsum(x: Array, axis: Array, factors: Array, *, reverse: bool = False) -> Array:
    """The running sum y[i + 1] = x[i] + factors[i] · y[i], from y[0] = 0. Higher derivatives of products use it.

    In its products 0 times an infinity or NaN is 0, so a factor of 0 starts the sum afresh.

    axis: One number: the axis to run along.
    factors: What the sum so far is multiplied by at each step.
    reverse: Whether to start from the end of the axis.
    """
    y = np.zeros_like(x)
    terms, links, out = (_in_scan_order(array, axis, not reverse) for array in (x, factors, y))
    if len(terms) > 1:
        out[:-1] = _in_range(_recurrence, links[1:-1], terms[1:])
    return y


def _in_range(compute: Callable[[Multiply, Array, Array], Array], factors: Array, terms: Array) -> Array:
    return with_chain_products(
        lambda multiply: within_range(functools.partial(compute, multiply), factors, terms, under="raise")
    )


def _before_times_after(x: Symbol, axis: Symbol, dy: Symbol, *, exclusive: bool, reverse: bool) -> Lazy:
    later = Node("DiscountedCumSum", dy if exclusive else dy * x, axis, x, reverse=not reverse)
    return Node("CumProd", x, axis, exclusive=True, reverse=reverse) * (later if exclusive else dy + later)


@op(
    "CumProdGradient(x, axis: Tind, dY) -> dX",
    shape=_shape,
    decomposition=_before_times_after,
    gradient_of="CumProd",
    **_RECURRENCE,
)
def cumprod_gradient(x: Array, axis: Array, dy: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The gradient of CumProd. It is right where x holds zeros too.

    axis: One number: the axis of the products.
    exclusive: Whether each product stopped short of its own element.
    reverse: Whether the products started from the end of the axis.
    """
    dx = np.zeros_like(x) if exclusive else np.empty_like(x)
    factors, arriving, out = (_in_scan_order(array, axis, reverse) for array in (x, dy, dx))
    if exclusive:
        factors, arriving, out = factors[:-1], arriving[1:], out[:-1]
    if len(factors) and not (x.dtype == FLOAT32 and _by_division(factors, arriving, out)):
        out[...] = _in_range(_through_products, factors, arriving)
    return dx


@fused
def _normal_products(factors: Values) -> Values:
    products = running(np.multiply, factors.astype(FLOAT64), 0).astype(FLOAT32)
    return np.where(is_normal(products), products, np.nan)


@fused
def _sums_over_factors(factors: Values, products: Values, arriving: Values) -> Values:
    return (running(np.add, arriving.astype(FLOAT64) * products, 0) / factors).astype(FLOAT32)


def _by_division(factors: Array, arriving: Array, out: Array) -> bool:
    """Fill `out` the quick way, and say whether that held: no product may be 0 or have left the range."""
    _sums_over_factors(factors[::-1], _normal_products(factors)[::-1], arriving[::-1], out=out[::-1])
    return not np.isnan(out[0]).any()


def _through_products(multiply: Multiply, factors: Array, arriving: Array) -> Array:
    before = np.empty_like(factors)
    before[0] = 1
    before[1:] = np.multiply.accumulate(factors[:-1], 0, np.promote_types(factors.dtype, FLOAT64))
    return multiply(before, _recurrence(multiply, factors[1:], arriving))
