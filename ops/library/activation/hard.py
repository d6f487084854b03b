"""Piecewise stand-ins for the smooth activations."""

import math

import numpy as np

from ops import GO, I, Node, Sample, Spec, Values, pointwise, require
from ops.core.declare import Backward
from ops.formula import formula
from ops.formula.composed import scaled
from ops.library.activation.rectifier import exceeds
from ops.library.math.libnd4j import IN_PLACE, backprop, float_valued
from opserve.dtypes import FLOATS, NUMBERS

_PAST_THE_KINKS = (-4.0, 4.0)
_HARD_SIGMOID_GRADIENT = "dY · alpha where 0 ≤ alpha · X + beta ≤ 1, and 0 elsewhere."
_HARD_SWISH_GRADIENT = "0 where X ≤ −3, dY where X ≥ 3, and dY · (2X + 3) / 6 between."


def _pull_on_the_ramp(dy: Values, x: Values, *, alpha: float = 0.2, beta: float = 0.5) -> Values:
    """X is compared with the kinks, since alpha · X + beta may be rounded onto one."""
    low, high = sorted((-beta / alpha, (1 - beta) / alpha)) if alpha else (math.inf, -math.inf)
    return np.where((x >= low) & (x <= high), scaled(dy, alpha), 0)


@pointwise(
    "HardSigmoid(X) -> Y",
    onnx=True,
    inplace=IN_PLACE,
    flops=4,
    domain=_PAST_THE_KINKS,
    backward=[Backward("HardSigmoidGradientFromX(X, dY) -> dX", _HARD_SIGMOID_GRADIENT, inplace=[(1, 0)], flops=3)],
    example=[-3.0, 1.0, 3.0],
)
@formula(pull=_pull_on_the_ramp)
def hard_sigmoid(x: Values, *, alpha: float = 0.2, beta: float = 0.5) -> Values:
    """alpha · x + beta, clipped to [0, 1].

    alpha: The slope of the line.
    beta: Its value at 0.
    """
    return np.clip(scaled(x, alpha) + beta, 0, 1)


@pointwise("HardSigmoidGradient(Y, dY) -> dX", gradient_of="HardSigmoid", inplace=[(1, 0)], flops=3)
def hard_sigmoid_gradient(y: Values, dy: Values, *, alpha: float = 0.2, beta: float = 0.5) -> Values:
    """dY · alpha where 0 < Y < 1, and 0 elsewhere.

    alpha: The slope of the line.
    beta: Its value at 0, which does not change the result.
    """
    return np.where((y > 0) & (y < 1), scaled(dy, alpha), 0)


@float_valued(
    "hardsigmoid(X) -> Y",
    flops=4,
    domain=_PAST_THE_KINKS,
    backward=[backprop("hardsigmoid_bp", "0.2 · epsilon where −2.5 ≤ X ≤ 2.5, and 0 elsewhere.", flops=3)],
    example=[-3.0, 1.0, 3.0],
)
def standard_hard_sigmoid(x: Values) -> Values:
    """0.2 · x + 0.5, clipped to [0, 1]."""
    return hard_sigmoid(x)


@float_valued(
    "hardtanh(X) -> Y",
    flops=2,
    backward=[backprop("hardtanh_bp", "epsilon where −1 ≤ X ≤ 1, and 0 elsewhere.", flops=2)],
    example=[-3.0, 0.5, 3.0],
)
@formula(pull=lambda dy, x: np.where(abs(x) <= 1, dy, 0))
def hard_tanh(x: Values) -> Values:
    """Each element clipped to [−1, 1]."""
    return np.clip(x, -1, 1)


@pointwise(
    "HardSwish(X) -> Y",
    onnx=True,
    inplace=IN_PLACE,
    flops=5,
    domain=_PAST_THE_KINKS,
    slope=lambda x: np.where(x <= -3, 0, np.where(x >= 3, 1, (x + 1.5) * (1 / 3))),
    backward=[Backward("HardSwishGradient(X, dY) -> dX", _HARD_SWISH_GRADIENT, inplace=[(1, 0)], flops=5)],
    example=[-4.0, 1.0, 4.0],
)
def hard_swish(x: Values) -> Values:
    """x times (x + 3) / 6 clipped to [0, 1]."""
    return np.clip(x, -3, None) * ((np.clip(x, -3, 3) + 3) * (1 / 6))


def _check_bias(x: Spec, *, bias: float) -> None:
    require(x.dtype in FLOATS or math.isfinite(bias), "bias", "needs a finite bias for an input of integers.")


def _shifted(x: Values, shift: float) -> Values:
    """x + shift. Integers stay exact: the sum is cut toward 0, and wraps."""
    if x.dtype.kind == "f":
        return x + shift
    whole = math.floor(shift)
    total = x + np.array(whole % 2**64, np.uint64).astype(x.dtype)
    return total if whole == shift else total + (x < -whole)


@pointwise(
    "Shrink(input) -> output",
    types={"T": NUMBERS},
    onnx=True,
    validate=_check_bias,
    inplace=IN_PLACE,
    flops=3,
    gradient=Node("ShrinkGradient", I(0), GO(0)),
    example=Sample([-2.0, 0.2, 2.0], bias=0.5),
)
def shrink(x: Values, *, bias: float = 0.0, lambd: float = 0.5) -> Values:
    """x + bias where x < −lambd, x − bias where x > lambd, and 0 elsewhere.

    bias: How far values move toward 0.
    lambd: The half-width of the band that gives 0.
    """
    below = x < (math.ceil(-lambd) if x.dtype.kind != "f" and math.isfinite(lambd) else -lambd)
    return np.where(below, _shifted(x, bias), np.where(exceeds(x, lambd), _shifted(x, -bias), 0))


@pointwise("ShrinkGradient(X, dY) -> dX", gradient_of="Shrink", inplace=[(1, 0)], flops=2)
def shrink_gradient(x: Values, dy: Values, *, lambd: float = 0.5) -> Values:
    """dY where |X| > lambd, and 0 elsewhere.

    lambd: The half-width of the band that gives 0.
    """
    return np.where(abs(x) > lambd, dy, 0)
