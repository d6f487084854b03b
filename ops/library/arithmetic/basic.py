"""The four operations."""

import numpy as np

from ops import GO, Array, I, Node, Sample, Values, pointwise, require
from ops.formula.composed import safe_ratio
from ops.library.arithmetic.broadcasting import broadcast_size, unbroadcast
from opserve.dtypes import FLOATS, NUMBERS, UNSIGNED


@pointwise(
    "Add(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    gradient=[GO(0), GO(0)],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def add(a: Values, b: Values) -> Values:
    """A + B, with broadcasting."""
    return a + b


@pointwise(
    "Sub(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    gradient=lambda call: [GO(0), Node("Neg", unbroadcast(GO(0), call, 1))],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def sub(a: Values, b: Values) -> Values:
    """A − B, with broadcasting."""
    return a - b


@pointwise(
    "Mul(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    gradient=[Node("Mul", GO(0), I(1)), Node("Mul", GO(0), I(0))],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def mul(a: Values, b: Values) -> Values:
    """A · B, with broadcasting."""
    return a * b


def require_nonzero_divisor(b: Array) -> None:
    """This looks at the data, so NumPy runs a formula that calls it."""
    require(b.all(), "B", "cannot divide integers by zero, but B holds a zero.", "division_by_zero")


@pointwise(
    "Div(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    work=lambda a, b: (1 if a.dtype in FLOATS else 1000) * broadcast_size(a, b),
    gradient=[Node("Div", GO(0), I(1)), Node("DivDivisorGradient", GO(0), I(0), I(1))],
    domain={"B": (0.25, 2.0)},
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def div(a: Values, b: Values) -> Values:
    """A / B, with broadcasting. Integers round towards 0, and dividing them by 0 is an error."""
    if a.dtype in FLOATS:
        return a / b
    require_nonzero_divisor(b)
    return (a if a.dtype in UNSIGNED else a - np.fmod(a, b)) // b


@pointwise(
    "DivDivisorGradient(dC, A, B) -> dB",
    broadcast=True,
    flops=4,
    inplace=[(0, 0)],
    gradient_of="Div",
    domain={"B": (0.25, 2.0)},
)
def div_divisor_gradient(dc: Values, a: Values, b: Values) -> Values:
    """−dC · A / B², before any sum over broadcast axes."""
    return -safe_ratio(dc, a, b, b)
