"""Relu and its piecewise linear relatives."""

import numpy as np

from ops import GO, Array, Node, O, pointwise
from ops.vector import filled, keep
from opserve.dtypes import NUMBERS


@pointwise(
    "Relu(X) -> Y",
    types={"T": NUMBERS},
    onnx=True,
    flops=0,
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("ReluGradient", O(0), GO(0)),
    example=[-1.0, 0.0, 2.0],
)
def relu(x: Array, *, out: Array) -> None:
    """max(x, 0) of each element. NaN passes through."""
    np.maximum(x, filled(0, out), out=out)


@pointwise("ReluGradient(Y, dY) -> dX", flops=0, inplace=[(1, 0)], one_pass=True)
def relu_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """dY where Y > 0, and 0 elsewhere even if dY is NaN."""
    keep(y > 0, dy, out)
