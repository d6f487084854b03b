"""Sums, means and extremes of any number of tensors."""

import functools
from typing import Any

import numpy as np

from ops import GO, Forward, Gradients, I, Node, O, Sample, Spec, Values, pointwise
from ops.core.call import WORK_PER_ELEMENT
from ops.formula import rarely
from ops.library.arithmetic.broadcasting import broadcast_size
from opserve.dtypes import FLOAT64, NUMBERS

# More terms than this are added in float64.
_SHORT_SUM = 8


def work_per_operand(*operands: Spec) -> int:
    """Each operand costs a pass over the result, however small it is itself."""
    return WORK_PER_ELEMENT * len(operands) * broadcast_size(*operands)


_VARIADIC: dict[str, Any] = {
    "onnx": True,
    "broadcast": True,
    "inplace": [(0, 0)],
    "flops": lambda *operands: (len(operands) - 1) * broadcast_size(*operands),
    "work": work_per_operand,
    "example": Sample([1.0, 5.0, 3.0], [4.0, 2.0, 3.0]),
}


@pointwise("Sum(data...) -> sum", gradient=lambda call: [GO(0)] * len(call.inputs), **_VARIADIC)
def sum_of(*data: Values) -> Values:
    """The sum of the inputs, with broadcasting.

    data: The terms.
    sum: Their sum, element by element.
    """
    first = data[0].astype(FLOAT64) if len(data) > _SHORT_SUM else data[0]
    return sum(data[1:], first).astype(data[0].dtype)


def _mean_gradient(call: Forward) -> Gradients:
    share = Node("Div", GO(0), len(call.inputs))
    return [share for _ in call.inputs]


@pointwise("Mean(data...) -> mean", gradient=_mean_gradient, **_VARIADIC)
def mean_of(*data: Values) -> Values:
    """The mean of the inputs, with broadcasting. It is finite even where their sum is not.

    data: The terms.
    mean: Their mean, element by element.
    """
    total, shrink = sum_of(*data), 0.5 ** len(data).bit_length()
    careful = sum_of(*[term.astype(FLOAT64) * shrink for term in data]) / (shrink * len(data))
    return rarely(~np.isfinite(total), careful.astype(total.dtype), total / len(data))


def _extreme_gradient(call: Forward) -> Gradients:
    operands = [I(position) for position in range(len(call.inputs))]
    share = Node("TieShareGradient", O(0), GO(0), *operands)
    return [Node("ExtremeGradient", O(0), share, operand) for operand in operands]


@pointwise("Max(data...) -> max", types={"T": NUMBERS}, gradient=_extreme_gradient, breaks_ties=True, **_VARIADIC)
def max_of(*data: Values) -> Values:
    """The largest of the inputs, with broadcasting. NaN wins, and ties share the gradient evenly.

    data: The tensors to compare.
    max: The largest, element by element.
    """
    return functools.reduce(np.maximum, data)


@pointwise("Min(data...) -> min", types={"T": NUMBERS}, gradient=_extreme_gradient, breaks_ties=True, **_VARIADIC)
def min_of(*data: Values) -> Values:
    """The smallest of the inputs, with broadcasting. NaN wins, and ties share the gradient evenly.

    data: The tensors to compare.
    min: The smallest, element by element.
    """
    return functools.reduce(np.minimum, data)


def _attains(x: Values, extreme: Values) -> Values:
    return (x == extreme) | (x != x)


@pointwise(
    "TieShareGradient(Y, dY, X...) -> share",
    broadcast=True,
    work=work_per_operand,
    inplace=[(1, 0)],
    gradient_of="Max",
)
def tie_share_gradient(y: Values, dy: Values, *operands: Values) -> Values:
    """dY divided by the number of inputs that attain the extreme Y.

    Y: The result of Max or Min.
    X: Its inputs.
    share: The gradient of each input that attains Y.
    """
    return dy / sum_of(*[_attains(x, y).astype(dy.dtype) for x in operands]).clip(1, None)


@pointwise("ExtremeGradient(Y, dY, X) -> dX", broadcast=True, flops=0, inplace=[(1, 0)], gradient_of="Max")
def extreme_gradient(y: Values, dy: Values, x: Values) -> Values:
    """dY where X attains the extreme Y or is NaN, and 0 elsewhere.

    Y: A maximum or minimum.
    X: One of the tensors that it was taken over.
    """
    return np.where(_attains(x, y), dy, 0)
