"""Exponentials and logarithms."""

import numpy as np

from ops import GO, Array, I, Node, pointwise


@pointwise(
    "Log1p(input) -> output",
    onnx=True,
    aliases=["log1p"],
    inplace=[(0, 0)],
    domain=(-0.9, 3),
    gradient=Node("Log1pGradient", I(0), GO(0)),
    example=[1e-10, 1.0],
)
def log1p(x: Array, *, out: Array) -> None:
    """log(1 + x) of each element, accurate near 0."""
    np.log1p(x, out=out)


@pointwise("Log1pGradient(X, dY) -> dX", flops=2, domain={"X": (-0.9, 3)})
def log1p_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / (1 + X)."""
    np.add(x, 1, out=out)
    np.divide(dy, out, out=out)
