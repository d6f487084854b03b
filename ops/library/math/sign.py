"""Signs, scaling and rounding."""

import numpy as np

from ops import GO, STEP, Array, I, Node, Sample, pointwise
from ops.runtime.vector import flip_sign, keep, scaled
from opserve.dtypes import FLOATS, NUMBERS, SIGNED


@pointwise(
    "Neg(X) -> Y",
    types={"T": FLOATS | SIGNED},
    onnx=True,
    aliases=["Negative"],
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("Neg", GO(0)),
    example=[-4.0, 2.0],
)
def neg(x: Array, *, out: Array) -> None:
    """−x of each element."""
    np.negative(x, out=out)


@pointwise(
    "Scale(X) -> Y",
    inplace=[(0, 0)],
    one_pass=True,
    gradient=lambda forward: Node("Scale", GO(0), **forward.attrs),
    example=Sample([1.0, -2.0], scale=2.5),
)
def scale(x: Array, *, out: Array, scale: float = 1.0) -> None:
    """Each element times a constant.

    scale: The constant.
    """
    scaled(x, scale, out)


@pointwise(
    "Abs(X) -> Y",
    types={"T": NUMBERS},
    onnx=True,
    gradient=Node("AbsGradient", I(0), GO(0)),
    example=[-1.5, 0.0, 2.0],
)
def absolute(x: Array, *, out: Array) -> None:
    """|x| of each element. The lowest signed integer wraps to itself."""
    np.abs(x, out=out)


@pointwise("AbsGradient(X, dY) -> dX")
def abs_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY where X > 0, −dY where X < 0, and 0 at 0."""
    np.copyto(out, dy)
    flip_sign(x, out)
    keep(x != 0, out, out)


@pointwise("Sign(input) -> output", types={"T": NUMBERS}, onnx=True, gradient=STEP, example=[-3.0, 0.0, 0.5])
def sign(x: Array, *, out: Array) -> None:
    """−1, 0 or 1, as each element is negative, zero or positive. NaN passes through."""
    np.sign(x, out=out)


@pointwise("Ceil(X) -> Y", onnx=True, inplace=[(0, 0)], one_pass=True, gradient=STEP, example=[-1.5, 1.2])
def ceil(x: Array, *, out: Array) -> None:
    """Each element rounded up to a whole number."""
    np.ceil(x, out=out)


@pointwise("Floor(X) -> Y", onnx=True, inplace=[(0, 0)], one_pass=True, gradient=STEP, example=[-1.5, 1.2])
def floor(x: Array, *, out: Array) -> None:
    """Each element rounded down to a whole number."""
    np.floor(x, out=out)


@pointwise("Round(X) -> Y", onnx=True, inplace=[(0, 0)], one_pass=True, gradient=STEP, example=[0.9, 1.5, 2.5])
def round_to_even(x: Array, *, out: Array) -> None:
    """Each element rounded to the nearest whole number. A half goes to the even one."""
    np.rint(x, out=out)
