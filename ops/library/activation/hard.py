"""Piecewise stand-ins for the smooth activations."""

import math

import numpy as np

from ops import GO, Array, I, Node, Sample, Spec, pointwise, require
from ops.library.activation.rectifier import exceeds
from ops.library.math.libnd4j import backprop, float_valued
from ops.runtime.vector import filled, keep, patch, scaled, select
from opserve.dtypes import FLOATS, NUMBERS

_PAST_THE_KINKS = (-4.0, 4.0)


def _keep_within(low: float, x: Array, high: float, values: Array, out: Array) -> None:
    inside = x >= low
    inside &= x <= high
    keep(inside, values, out)


@pointwise(
    "HardSigmoid(X) -> Y",
    onnx=True,
    inplace=[(0, 0)],
    one_pass=True,
    flops=4,
    domain=_PAST_THE_KINKS,
    gradient=Node("HardSigmoidGradientFromX", I(0), GO(0)),
    example=[-3.0, 1.0, 3.0],
)
def hard_sigmoid(x: Array, *, out: Array, alpha: float = 0.2, beta: float = 0.5) -> None:
    """alpha · x + beta, clipped to [0, 1].

    alpha: The slope of the line.
    beta: Its value at 0.
    """
    scaled(x if alpha else np.sign(x), alpha, out)  # A flat line stays flat at infinity.
    out += beta
    out.clip(0, 1, out=out)


@pointwise("HardSigmoidGradientFromX(X, dY) -> dX", inplace=[(1, 0)], flops=3, domain={"X": _PAST_THE_KINKS})
def hard_sigmoid_gradient_from_x(x: Array, dy: Array, *, out: Array, alpha: float = 0.2, beta: float = 0.5) -> None:
    """dY · alpha where 0 ≤ alpha · X + beta ≤ 1, and 0 elsewhere.

    alpha: The slope of the line.
    beta: Its value at 0.
    """
    low, high = sorted((-beta / alpha, (1 - beta) / alpha)) if alpha else (math.inf, -math.inf)
    _keep_within(low, x, high, scaled(dy, alpha, out), out)


@pointwise("HardSigmoidGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=3)
def hard_sigmoid_gradient(y: Array, dy: Array, *, out: Array, alpha: float = 0.2, beta: float = 0.5) -> None:
    """dY · alpha where 0 < Y < 1, and 0 elsewhere.

    alpha: The slope of the line.
    beta: Its value at 0, which does not change the result.
    """
    keep((y > 0) & (y < 1), scaled(dy, alpha, out), out)


@float_valued(
    "hardsigmoid(X) -> Y",
    one_pass=True,
    flops=4,
    domain=_PAST_THE_KINKS,
    gradient=Node("hardsigmoid_bp", I(0), GO(0)),
    example=[-3.0, 1.0, 3.0],
)
def standard_hard_sigmoid(x: Array, *, out: Array) -> None:
    """0.2 · x + 0.5, clipped to [0, 1]."""
    hard_sigmoid(x, out=out)


@backprop("hardsigmoid_bp", flops=3, domain={"X": _PAST_THE_KINKS})
def hard_sigmoid_bp(x: Array, dy: Array, *, out: Array) -> None:
    """0.2 · epsilon where −2.5 ≤ X ≤ 2.5, and 0 elsewhere."""
    hard_sigmoid_gradient_from_x(x, dy, out=out)


@float_valued(
    "hardtanh(X) -> Y", one_pass=True, flops=2, gradient=Node("hardtanh_bp", I(0), GO(0)), example=[-3.0, 0.5, 3.0]
)
def hard_tanh(x: Array, *, out: Array) -> None:
    """Each element clipped to [−1, 1]."""
    x.clip(-1, 1, out=out)


@backprop("hardtanh_bp", one_pass=True, flops=2)
def hard_tanh_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon where −1 ≤ X ≤ 1, and 0 elsewhere."""
    _keep_within(-1, x, 1, dy, out)


@pointwise(
    "HardSwish(X) -> Y",
    onnx=True,
    inplace=[(0, 0)],
    one_pass=True,
    flops=5,
    domain=_PAST_THE_KINKS,
    gradient=Node("HardSwishGradient", I(0), GO(0)),
    example=[-4.0, 1.0, 4.0],
)
def hard_swish(x: Array, *, out: Array) -> None:
    """x times (x + 3) / 6 clipped to [0, 1]."""
    np.maximum(x, filled(-3, x), out=out)
    gate = np.minimum(out, filled(3, x))
    gate += 3
    gate *= 1 / 6
    out *= gate


@pointwise("HardSwishGradient(X, dY) -> dX", inplace=[(1, 0)], flops=5, domain={"X": _PAST_THE_KINKS})
def hard_swish_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """0 where X ≤ −3, dY where X ≥ 3, and dY · (2X + 3) / 6 between."""
    held = x.clip(-3, 3)
    # The line's offset is 1.5 between the kinks, 0 at 3 and 3 at −3.
    np.trunc(np.divide(held, 3, out=out), out=out)
    out *= -1.5
    out += 1.5
    out += held
    out *= 1 / 3
    out *= dy
    patch(out != out, lambda x, result: np.where(x <= -3, 0, result), x, out, out=out)


def _check_bias(x: Spec, *, bias: float) -> None:
    require(x.dtype in FLOATS or math.isfinite(bias), "bias", "needs a finite bias for an input of integers.")


def _falls_below(x: Array, bound: float) -> Array:
    return x < (math.ceil(bound) if x.dtype.kind != "f" and math.isfinite(bound) else bound)


def _shifted(x: Array, shift: float) -> Array:
    """x + shift. Integers stay exact: the sum is cut toward 0, and wraps."""
    if x.dtype.kind == "f":
        return x + shift
    whole = math.floor(shift)
    total: Array = x + np.array(whole % 2**64, np.uint64).astype(x.dtype)
    if whole != shift:
        total += x < -whole
    return total


@pointwise(
    "Shrink(input) -> output",
    types={"T": NUMBERS},
    onnx=True,
    validate=_check_bias,
    inplace=[(0, 0)],
    flops=3,
    gradient=Node("ShrinkGradient", I(0), GO(0)),
    example=Sample([-2.0, 0.2, 2.0], bias=0.5),
)
def shrink(x: Array, *, out: Array, bias: float = 0.0, lambd: float = 0.5) -> None:
    """x + bias where x < −lambd, x − bias where x > lambd, and 0 elsewhere.

    bias: How far values move toward 0.
    lambd: The half-width of the band that gives 0.
    """
    if x.dtype.kind == "f" and 0 < bias == lambd < 1e38:
        np.subtract(x, x.clip(-lambd, lambd, out=out), out=out)
        patch(np.isnan(x), np.zeros_like, x, out=out)
        return
    below = _falls_below(x, -lambd)
    if bias:
        select(below, _shifted(x, bias), _shifted(x, -bias), out)
    keep(below | exceeds(x, lambd), out if bias else x, out)


@pointwise("ShrinkGradient(X, dY) -> dX", inplace=[(1, 0)], one_pass=True, flops=2)
def shrink_gradient(x: Array, dy: Array, *, out: Array, lambd: float = 0.5) -> None:
    """dY where |X| > lambd, and 0 elsewhere.

    lambd: The half-width of the band that gives 0.
    """
    keep(np.abs(x) > lambd, dy, out)
