"""The four operations."""

import numpy as np

from ops import GO, Array, I, Node, Sample, pointwise
from opserve.dtypes import NUMBERS


@pointwise(
    "Add(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    one_pass=True,
    gradient=[GO(0), GO(0)],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def add(a: Array, b: Array, *, out: Array) -> None:
    """A + B, with broadcasting."""
    np.add(a, b, out=out)


@pointwise(
    "Mul(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0), (1, 0)],
    one_pass=True,
    gradient=[Node("Mul", GO(0), I(1)), Node("Mul", GO(0), I(0))],
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]),
)
def mul(a: Array, b: Array, *, out: Array) -> None:
    """A · B, with broadcasting."""
    np.multiply(a, b, out=out)
