"""Powers."""

import numpy as np

from ops import GO, Array, Draw, I, Node, O, Sample, Spec, Values, pointwise, require
from ops.core.formulas import converted
from ops.formula import powers
from ops.library.arithmetic.broadcasting import broadcast_size
from opserve.dtypes import FLOAT64, FLOATS, INDICES, INT64, NUMBERS


def _integer_power(x: Array, y: Array) -> Array:
    # Unsigned arithmetic wraps just as signed does, and keeps the parity of a negative exponent.
    power: Array = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    power[(y < 0) & (x != 1) & (x != -1)] = 0
    return power


def _samples(draw: Draw) -> Sample:
    shape = draw.shape()
    base, exponent = draw.broadcastable(shape), draw.broadcastable(shape)
    return draw.choice(
        Sample(draw.floats(base, 0.25, 2), draw.floats(exponent)),
        Sample(draw.floats(base, 0.25, 2), np.array(float(draw.choice(*powers.SHORTCUTS)))),
        Sample(draw.floats(base), draw.integers(exponent, 0, 5)),
    )


def _work(*inputs: Spec | None) -> int:
    # An integer power takes a round for each bit of the exponent.
    return (2000 if inputs[0] and inputs[0].dtype in FLOATS else 12_000) * broadcast_size(*inputs)


@pointwise(
    "Pow(X, Y: T1) -> Z",
    types={"T": FLOATS | INDICES, "T1": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0)],
    work=_work,
    gradient=[Node("PowBaseGradient", GO(0), I(0), I(1)), Node("PowExponentGradient", GO(0), I(0), O(0))],
    example=Sample([1.0, 2.0, 3.0], 2.0),
    samples=_samples,
    domain={"X": (0.25, 2.0)},
)
def power(x: Values, y: Values) -> Values:
    """X to the power Y, with broadcasting.

    An integer to a whole power is exact and wraps. Its other powers round towards 0, and a negative power of the
    integer 0 is an error.

    X: The base.
    Y: The exponent, of any numeric dtype.
    """
    if x.dtype in FLOATS:
        return powers.power(x, y)
    by_zero = ((x == 0) & (y < 0)).any()
    require(not by_zero, "Y", "cannot raise the integer 0 to a negative power.", "division_by_zero")
    if y.dtype not in FLOATS:
        return _integer_power(x, y)
    whole = y.astype(INT64)
    return np.where(whole == y, _integer_power(x, whole), converted(np.power(x, y, dtype=FLOAT64), x.dtype))


@pointwise(
    "PowBaseGradient(dZ, X, Y: T1, Z?) -> dX",
    types={"T1": NUMBERS},
    broadcast=True,
    flops=4,
    work=lambda *inputs: 3 * _work(*inputs),
    inplace=[(0, 0)],
    gradient_of="Pow",
    domain={"X": (0.25, 2.0)},
)
def power_base_gradient(dz: Values, x: Values, y: Values, z: Values | None) -> Values:
    """dZ · Y · X^(Y − 1), before any sum over broadcast axes. The slope is 0 where Y is 0.

    X: The base.
    Y: The exponent.
    Z: X to the power Y. It is not used, since it may have left the range where the gradient has not.
    """
    return powers.base_gradient(dz, x, y)


@pointwise(
    "PowExponentGradient(dZ, X, Z) -> dY",
    broadcast=True,
    flops=3,
    work=_work,
    inplace=[(0, 0)],
    gradient_of="Pow",
    domain={"X": (0.25, 2.0)},
)
def power_exponent_gradient(dz: Values, x: Values, z: Values) -> Values:
    """dZ · Z · log X, before any sum over broadcast axes. The slope is 0 where X is 0 and the exponent not negative.

    X: The base.
    Z: The power.
    dY: The gradient with respect to the exponent.
    """
    return powers.exponent_gradient(dz, x, z)
