"""The circular functions."""

import numpy as np

from ops import GO, Array, I, Node, pointwise


@pointwise("Cos(input) -> output", onnx=True, gradient=Node("CosGradient", I(0), GO(0)), example=[0.0, 1.0, 3.0])
def cos(x: Array, *, out: Array) -> None:
    """Cosine of each element, in radians."""
    np.cos(x, out=out)


@pointwise("CosGradient(X, dY) -> dX", flops=3)
def cos_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """−dY · sin X."""
    np.sin(x, out=out)
    out *= dy
    np.negative(out, out=out)
