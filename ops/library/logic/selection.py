"""The choice between two tensors."""

import numpy as np

from ops import GO, I, Node, Sample, Values, pointwise
from opserve.dtypes import ALL


@pointwise(
    "Where(condition: bool, X, Y) -> output",
    types={"T": ALL},
    onnx=True,
    broadcast=True,
    moves_data=True,
    inplace=[(1, 0), (2, 0)],
    gradient=[None, Node("WhereGradient", I(0), GO(0)), Node("WhereGradient", Node("Not", I(0)), GO(0))],
    example=Sample([True, False, True], [1.0, 2.0, 3.0], 0.0),
)
def where(condition: Values, x: Values, y: Values) -> Values:
    """X where the condition holds and Y elsewhere, with broadcasting. What is not chosen has no effect, even NaN.

    condition: Which input each element comes from.
    X: The values where it holds.
    Y: The values where it does not.
    """
    return np.where(condition, x, y)


@pointwise(
    "WhereGradient(condition: bool, dY) -> dX",
    gradient_of="Where",
    broadcast=True,
    moves_data=True,
    inplace=[(1, 0)],
    example=Sample([True, False, True], [1.0, 2.0, 3.0]),
)
def where_gradient(condition: Values, dy: Values) -> Values:
    """dY where the condition holds, and 0 elsewhere even if dY is NaN.

    condition: Where the input was chosen.
    """
    return np.where(condition, dy, np.zeros_like(dy))
