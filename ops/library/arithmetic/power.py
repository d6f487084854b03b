"""Powers."""

from collections.abc import Callable

import numpy as np

from ops import GO, Array, Draw, Forward, Gradients, I, Node, O, Sample, Spec, pointwise, require
from ops.library.arithmetic.broadcasting import broadcast_size
from ops.runtime.vector import uniform
from opserve.dtypes import FLOAT64, FLOATS, INDICES, INT64, NUMBERS


def _square_root(x: Array, out: Array) -> Array:
    # Unlike a square root, a power of −0 is 0 and that of −∞ is ∞.
    np.sqrt(x, out=out)
    if not x.min() > 0:
        out += 0.0
        out[x == -np.inf] = np.inf
    return out


# Exponents that a few vector operations serve, each within 2 ULP and without early overflow.
_SHORTCUTS: dict[float, Callable[[Array, Array], object]] = {
    -2: lambda x, out: np.square(np.divide(1, x, out=out), out=out),
    -1: lambda x, out: np.divide(1, x, out=out),
    -0.5: lambda x, out: np.divide(1, _square_root(x, out), out=out),
    0: lambda x, out: out.fill(1),
    0.5: _square_root,
    1: lambda x, out: np.copyto(out, x),
    2: lambda x, out: np.square(x, out=out),
    3: lambda x, out: np.multiply(np.square(x, out=out), x, out=out),
    4: lambda x, out: np.square(np.square(x, out=out), out=out),
}


def _float_power(x: Array, y: Array, out: Array) -> None:
    if uniform(y) and (shortcut := _SHORTCUTS.get(y.item(0))):
        shortcut(x, out)
    elif y.dtype in FLOATS:
        np.power(x, y, out=out)
    else:
        # A large odd exponent would turn even as a float.
        np.power(np.abs(x), y, out=out)
        np.copysign(out, x, out=out, where=(y & 1).astype(bool))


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
        Sample(draw.floats(base, 0.25, 2), np.array(float(draw.choice(*_SHORTCUTS)))),
        Sample(draw.floats(base), draw.integers(exponent, 0, 5)),
    )


def _work(*inputs: Spec | None) -> int:
    # An integer power takes a round for each bit of the exponent.
    return (2000 if inputs[0] and inputs[0].dtype in FLOATS else 12_000) * broadcast_size(*inputs)


def _gradient(call: Forward) -> Gradients:
    return [
        Node("PowBaseGradient", GO(0), I(0), I(1), O(0) if call.inputs[1].size > 1 else None),
        Node("PowExponentGradient", GO(0), I(0), O(0)),
    ]


@pointwise(
    "Pow(X, Y: T1) -> Z",
    types={"T": FLOATS | INDICES, "T1": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0)],
    work=_work,
    gradient=_gradient,
    example=Sample([1.0, 2.0, 3.0], 2.0),
    samples=_samples,
    domain={"X": (0.25, 2.0)},
)
def power(x: Array, y: Array, *, out: Array) -> None:
    """X to the power Y, with broadcasting.

    An integer to a whole power is exact and wraps. Its other powers round towards 0, and a negative power of the
    integer 0 is an error.

    X: The base.
    Y: The exponent, of any numeric dtype.
    """
    if x.dtype in FLOATS:
        _float_power(x, y, out)
        return
    by_zero = ((x == 0) & (y < 0)).any()
    require(not by_zero, "Y", "cannot raise the integer 0 to a negative power.", "division_by_zero")
    if y.dtype in FLOATS:
        whole = y.astype(INT64)
        out[...] = np.where(whole == y, _integer_power(x, whole), np.power(x, y, dtype=FLOAT64).astype(x.dtype))
    else:
        out[...] = _integer_power(x, y)


def _slope_in_float64(x: Array, y: Array) -> Array:
    """y · xʸ⁻¹ where xʸ / x cannot give it: at 0, at infinity, and where xʸ is out of range."""
    x, exponent = x.astype(FLOAT64), y.astype(FLOAT64)
    slope = np.abs(x) ** (exponent - 1) * exponent
    parity = np.abs(np.fmod(y, 2))
    slope[np.signbit(x) & (parity == 0)] *= -1
    slope[(x < 0) & np.isfinite(x) & (parity > 0) & (parity != 1)] = np.nan
    return np.where(y == 0, 0, slope)


@pointwise(
    "PowBaseGradient(dZ, X, Y: T1, Z?) -> dX",
    types={"T1": NUMBERS},
    broadcast=True,
    flops=4,
    work=lambda *inputs: 3 * _work(*inputs),
    inplace=[(0, 0)],
    gradient_of="Pow",
)
def power_base_gradient(dz: Array, x: Array, y: Array, z: Array | None, *, out: Array) -> None:
    """dZ · Y · X^(Y − 1), before any sum over broadcast axes. The slope is 0 where Y is 0.

    X: The base.
    Y: The exponent.
    Z: X to the power Y, if it is at hand.
    """
    if uniform(y) and (exponent := y.item(0)) in (0.5, 1, 2, 3, 4):
        _SHORTCUTS[exponent - 1](x, out)
        out *= exponent
    else:
        if z is None:
            z = np.empty_like(out)
            _float_power(x, y, z)
        # Y − 1 would be rounded, and a power magnifies an error in its exponent.
        np.divide(z, x, out=out)
        out *= y
        if not (sound := (np.abs(z) >= np.finfo(z.dtype).tiny) & np.isfinite(out)).all():
            out[~sound] = _slope_in_float64(x[~sound], y[~sound])
    out *= dz


@pointwise(
    "PowExponentGradient(dZ, X, Z) -> dY", broadcast=True, flops=3, work=_work, inplace=[(0, 0)], gradient_of="Pow"
)
def power_exponent_gradient(dz: Array, x: Array, z: Array, *, out: Array) -> None:
    """dZ · Z · log X, before any sum over broadcast axes. The slope is 0 where X is 0 and the exponent not negative.

    X: The base.
    Z: The power.
    dY: The gradient with respect to the exponent.
    """
    np.log(x, out=out)
    out *= z
    if not np.isfinite(out).all():
        out[((x == 0) & np.isfinite(z)) | ((x == np.inf) & (z == 0))] = 0
    out *= dz
