"""Signs, scaling and rounding."""

import numpy as np

from ops import GO, STEP, Node, Sample, Values, pointwise
from ops.core.declare import Backward
from ops.formula.composed import widely
from ops.library.math.libnd4j import IN_PLACE
from opserve.dtypes import FLOATS, NUMBERS, SIGNED


@pointwise(
    "Neg(X) -> Y",
    types={"T": FLOATS | SIGNED},
    onnx=True,
    aliases=["Negative"],
    inplace=IN_PLACE,
    gradient=-GO(0),
    example=[-4.0, 2.0],
)
def neg(x: Values) -> Values:
    """−x of each element."""
    return -x


@pointwise(
    "Scale(X) -> Y",
    inplace=IN_PLACE,
    gradient=lambda forward: Node("Scale", GO(0), **forward.attrs),
    example=Sample([1.0, -2.0], scale=2.5),
)
def scale(x: Values, *, scale: float = 1.0) -> Values:
    """Each element times a constant.

    scale: The constant.
    """
    return widely(x, scale)


@pointwise(
    "Abs(X) -> Y",
    types={"T": NUMBERS},
    onnx=True,
    backward=[Backward("AbsGradient(X, dY) -> dX", "dY where X > 0, −dY where X < 0, and 0 at 0.")],
    example=[-1.5, 0.0, 2.0],
)
def absolute(x: Values) -> Values:
    """|x| of each element. The lowest signed integer wraps to itself."""
    return abs(x)


@pointwise("Sign(input) -> output", types={"T": NUMBERS}, onnx=True, gradient=STEP, example=[-3.0, 0.0, 0.5])
def sign(x: Values) -> Values:
    """−1, 0 or 1, as each element is negative, zero or positive. NaN passes through."""
    return np.sign(x)


@pointwise("Ceil(X) -> Y", onnx=True, inplace=IN_PLACE, gradient=STEP, example=[-1.5, 1.2])
def ceil(x: Values) -> Values:
    """Each element rounded up to a whole number."""
    return np.ceil(x)


@pointwise("Floor(X) -> Y", onnx=True, inplace=IN_PLACE, gradient=STEP, example=[-1.5, 1.2])
def floor(x: Values) -> Values:
    """Each element rounded down to a whole number."""
    return np.floor(x)


@pointwise("Round(X) -> Y", onnx=True, inplace=IN_PLACE, gradient=STEP, example=[0.9, 1.5, 2.5])
def round_to_even(x: Values) -> Values:
    """Each element rounded to the nearest whole number. A half goes to the even one."""
    return np.rint(x)
