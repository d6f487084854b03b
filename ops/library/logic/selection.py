"""The choice between two tensors."""

from ops import GO, Array, I, Node, Sample, pointwise
from ops.runtime.vector import keep, select
from opserve.dtypes import ALL


@pointwise(
    "Where(condition: bool, X, Y) -> output",
    types={"T": ALL},
    onnx=True,
    broadcast=True,
    moves_data=True,
    inplace=[(1, 0), (2, 0)],
    one_pass=True,
    gradient=[None, Node("WhereGradient", I(0), GO(0)), Node("WhereGradient", Node("Not", I(0)), GO(0))],
    example=Sample([True, False, True], [1.0, 2.0, 3.0], 0.0),
)
def where(condition: Array, x: Array, y: Array, *, out: Array) -> None:
    """X where the condition holds and Y elsewhere, with broadcasting. What is not chosen has no effect, even NaN.

    condition: Which input each element comes from.
    X: The values where it holds.
    Y: The values where it does not.
    """
    select(condition, x, y, out)


@pointwise(
    "WhereGradient(condition: bool, dY) -> dX",
    broadcast=True,
    moves_data=True,
    inplace=[(1, 0)],
    one_pass=True,
    gradient=[None, Node("WhereGradient", I(0), GO(0))],
    example=Sample([True, False, True], [1.0, 2.0, 3.0]),
)
def where_gradient(condition: Array, dy: Array, *, out: Array) -> None:
    """dY where the condition holds, and 0 elsewhere even if dY is NaN.

    condition: Where the input was chosen.
    """
    keep(condition, dy, out)
