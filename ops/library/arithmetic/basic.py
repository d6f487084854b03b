"""The four operations."""

import numpy as np

from ops import GO, Array, I, Node, Sample, pointwise, require
from ops.library.arithmetic.broadcasting import broadcast_size, unbroadcast
from opserve.dtypes import FLOATS, NUMBERS, UNSIGNED


@pointwise(
    "Add(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    one_pass=True,
    gradient=[GO(0), GO(0)],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def add(a: Array, b: Array, *, out: Array) -> None:
    """A + B, with broadcasting."""
    np.add(a, b, out=out)


@pointwise(
    "Sub(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    one_pass=True,
    gradient=lambda call: [GO(0), Node("Mul", unbroadcast(GO(0), call, 1), -1.0)],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def sub(a: Array, b: Array, *, out: Array) -> None:
    """A − B, with broadcasting."""
    np.subtract(a, b, out=out)


@pointwise(
    "Mul(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    one_pass=True,
    gradient=[Node("Mul", GO(0), I(1)), Node("Mul", GO(0), I(0))],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def mul(a: Array, b: Array, *, out: Array) -> None:
    """A · B, with broadcasting."""
    np.multiply(a, b, out=out)


def require_nonzero_divisor(b: Array) -> None:
    require(b.all(), "B", "cannot divide integers by zero, but B holds a zero.", "division_by_zero")


@pointwise(
    "Div(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    one_pass=True,
    work=lambda a, b: (1 if a.dtype in FLOATS else 1000) * broadcast_size(a, b),
    gradient=[Node("Div", GO(0), I(1)), Node("DivDivisorGradient", GO(0), I(0), I(1))],
    domain={"B": (0.25, 2.0)},
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def div(a: Array, b: Array, *, out: Array) -> None:
    """A / B, with broadcasting. Integers round towards 0, and dividing them by 0 is an error."""
    if out.dtype in FLOATS:
        np.divide(a, b, out=out)
        return
    require_nonzero_divisor(b)
    np.floor_divide(a if out.dtype in UNSIGNED else a - np.fmod(a, b), b, out=out)


def negated_ratio(first: Array, second: Array, *divisors: Array, out: Array) -> None:
    """−first · second over the divisors. It overflows or underflows only if the result itself does."""
    try:
        with np.errstate(over="raise", under="raise"):
            np.multiply(first, second, out=out)
            for divisor in divisors:
                out /= divisor
    except FloatingPointError:
        (fraction, exponent), (factor, shift) = np.frexp(first), np.frexp(second)
        fraction, exponent = fraction * factor, exponent + shift
        for factor, shift in map(np.frexp, divisors):
            fraction, exponent = fraction / factor, exponent - shift
        np.ldexp(fraction, exponent, out=out)
    np.negative(out, out=out)


@pointwise("DivDivisorGradient(dC, A, B) -> dB", broadcast=True, flops=4, inplace=[(0, 0)], gradient_of="Div")
def div_divisor_gradient(dc: Array, a: Array, b: Array, *, out: Array) -> None:
    """−dC · A / B², before any sum over broadcast axes."""
    negated_ratio(dc, a, b, b, out=out)
