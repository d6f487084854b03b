"""Running sums and products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops import GO, Array, Draw, Forward, I, Node, Sample, Shape, Spec, op, require
from ops.library.reduction.declaring import SUMMABLE
from ops.spec import checked_axis, require_shape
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


def _accumulate(combine: np.ufunc, terms: Array, out: Array) -> None:
    out[...] = combine.accumulate(terms, 0, FLOAT64 if terms.dtype == FLOAT32 else terms.dtype)


def _scan(combine: np.ufunc, x: Array, axis: Array, exclusive: bool, reverse: bool) -> Array:
    y = np.empty_like(x)
    terms, out = _in_scan_order(x, axis, reverse), _in_scan_order(y, axis, reverse)
    if exclusive:
        out[0] = combine.identity
        terms, out = terms[:-1], out[1:]
    _accumulate(combine, terms, out)
    return y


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
        work=lambda x, axis: 1024 * x.size,
        scratch=lambda x, axis: 24 * x.size,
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


def _recurrence(factors: Array, terms: Array) -> Array:
    """s[i] = terms[i] + factors[i] · s[i + 1], with one factor fewer than terms. Each round halves the length."""
    if len(terms) == 1:
        return terms
    pairs, links = len(terms) // 2, (len(terms) - 1) // 2
    merged = terms[::2].copy()
    merged[:pairs] += factors[::2] * terms[1::2]
    even = _recurrence(factors[::2][:links] * factors[1::2], merged)
    result = np.empty_like(terms)
    result[::2], result[1::2] = even, terms[1::2]
    result[1::2][:links] += factors[1::2] * even[1:]
    return result


@op(
    "CumProdGradient(x, axis: Tind, dY) -> dX",
    shape=_shape,
    flops=4,
    work=lambda x, *_: 8192 * x.size,
    scratch=lambda x, *_: 128 * x.size,
    gradient_of="CumProd",
)
def cumprod_gradient(x: Array, axis: Array, dy: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """The gradient of CumProd. It never divides by x, so it is right where x holds zeros.

    axis: One number: the axis of the products.
    exclusive: Whether each product stopped short of its own element.
    reverse: Whether the products started from the end of the axis.
    """
    dx = np.zeros_like(x)
    factors, arriving, out = (_in_scan_order(array, axis, reverse) for array in (x, dy, dx))
    if exclusive:
        factors, arriving, out = factors[:-1], arriving[1:], out[:-1]
    if len(factors):
        try:
            with np.errstate(over="raise", under="raise"):
                _through_products(factors, arriving, out)
        except FloatingPointError:
            _through_products(factors.astype(np.longdouble), arriving.astype(np.longdouble), out)
    return dx


def _through_products(factors: Array, arriving: Array, out: Array) -> None:
    before = np.ones_like(factors)
    _accumulate(np.multiply, factors[:-1], before[1:])
    np.multiply(before, _recurrence(factors[1:], arriving), out=out)
