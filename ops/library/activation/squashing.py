"""Relatives of tanh."""

import numpy as np

from ops import Values
from ops.core.declare import Backward
from ops.formula import formula
from ops.formula.composed import polynomial, with_sign_of
from ops.library.activation.rectifier import relu
from ops.library.math.libnd4j import backprop, float_valued
from opserve.dtypes import FLOAT64

_LIMIT, _QUARTIC = 1.7159, 1.41645


@float_valued(
    "Softsign(input) -> output",
    onnx=True,
    aliases=["softsign"],
    flops=3,
    backward=[
        Backward("SoftsignGradient(X, dY) -> dX", "dY / (1 + |X|)².", inplace=[(1, 0)], flops=4),
        backprop("softsign_bp", "epsilon / (1 + |X|)².", aliases=["SoftsignGrad"], flops=4),
    ],
    example=[-1.0, 0.0, 3.0],
)
@formula(pull=lambda dy, x: dy / (1 + abs(x)) / (1 + abs(x)))
def softsign(x: Values) -> Values:
    """x / (1 + |x|) of each element."""
    x = np.clip(x, -1e30, 1e30)
    return x / (1 + abs(x))


@float_valued(
    "rectifiedtanh(X) -> Y",
    flops=2,
    backward=[backprop("rectifiedtanh_bp", "epsilon · sech² X where X > 0, and 0 elsewhere.", flops=5)],
    example=[-1.0, 0.5, 3.0],
)
def rectified_tanh(x: Values) -> Values:
    """max(tanh x, 0) of each element."""
    return relu(np.tanh(x))


def _growth(x: Values, cap: float) -> tuple[Values, Values]:
    """u = 2|x| / 3 in float64, held at a `cap` past which the result no longer changes, and u + u² + 1.41645 u⁴."""
    # Unlike abs, this has a slope at 0, which the third derivative needs.
    u = np.clip(with_sign_of(x, x).astype(FLOAT64) * (2 / 3), None, cap)
    return u, u * (1 + u * (1 + _QUARTIC * (u * u)))


def _rational_curvature(x: Values) -> Values:
    u, growth = _growth(x, 1e56)
    # g″ g − 2 g′² over u, for g = 1 + growth. Its constant terms cancel exactly.
    bend = polynomial([-20 * _QUARTIC**2, 0, -18 * _QUARTIC, -4 * _QUARTIC, 12 * _QUARTIC - 6, -6], u) * (
        _LIMIT * 4 / 9
    )
    return with_sign_of(x, (bend / (1 + growth) / (1 + growth) * u / (1 + growth)).astype(x.dtype))


@formula(slope=_rational_curvature)
def _rational_slope(x: Values) -> Values:
    u, growth = _growth(x, 1e70)
    steepness = (1 + u * (2 + 4 * _QUARTIC * (u * u))) * (_LIMIT * 2 / 3)
    return (steepness / (1 + growth) / (1 + growth)).astype(x.dtype)


@float_valued(
    "rationaltanh(X) -> Y",
    flops=10,
    slope=_rational_slope,
    backward=[backprop("rationaltanh_bp", "epsilon times the derivative of rationaltanh at X.", flops=16)],
    example=[-1.0, 0.5, 3.0],
)
def rational_tanh(x: Values) -> Values:
    """A rational stand-in for 1.7159 · tanh(2x / 3).

    It is 1.7159 · sign(u) · (1 − 1 / (1 + |u| + u² + 1.41645 · u⁴)) with u = 2x / 3.
    """
    _, growth = _growth(x, 1e70)
    return with_sign_of(x, (_LIMIT * growth / (1 + growth)).astype(x.dtype))
