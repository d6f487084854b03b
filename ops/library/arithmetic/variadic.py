"""Sums, means and extremes of any number of tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ops import GO, Array, Forward, Gradients, I, Node, O, Sample, Spec, pointwise
from ops.core.call import WORK_PER_ELEMENT
from ops.library.arithmetic.broadcasting import broadcast_size
from ops.runtime.vector import keep, uniform
from opserve.dtypes import FLOAT32, FLOAT64, NUMBERS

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


def _fold(combine: np.ufunc, operands: Iterable[Array], out: Array) -> None:
    rest = iter(operands)
    result = next(rest)
    for operand in rest:
        result = combine(result, operand, out=out)
    if result is not out:
        out[...] = result


@pointwise("Sum(data...) -> sum", gradient=lambda call: [GO(0)] * len(call.inputs), **_VARIADIC)
def sum_of(*data: Array, out: Array) -> None:
    """The sum of the inputs, with broadcasting.

    data: The terms.
    sum: Their sum, element by element.
    """
    if len(data) > _SHORT_SUM and out.dtype == FLOAT32:
        total = data[0].astype(FLOAT64)
        _fold(np.add, (total, *data[1:]), total)
        out[...] = total
    else:
        _fold(np.add, data, out)


def _mean_gradient(call: Forward) -> Gradients:
    share = Node("Div", GO(0), len(call.inputs))
    return [share for _ in call.inputs]


@pointwise("Mean(data...) -> mean", gradient=_mean_gradient, **_VARIADIC)
def mean_of(*data: Array, out: Array) -> None:
    """The mean of the inputs, with broadcasting. It is finite even where their sum is not.

    data: The terms.
    mean: Their mean, element by element.
    """
    count, overflows = len(data), []
    with np.errstate(over="call", call=lambda *_: overflows.append(True)):
        sum_of(*data, out=out)
    if count.bit_count() == 1:
        out *= 1 / count
    else:
        out /= count
    if overflows:
        scale = 0.5 ** count.bit_length()
        scaled = sum(np.multiply(term, scale, dtype=FLOAT64) for term in data)
        np.copyto(out, scaled / (scale * count), where=~np.isfinite(out))


def _extreme_gradient(call: Forward) -> Gradients:
    operands = [I(position) for position in range(len(call.inputs))]
    share = Node("TieShareGradient", O(0), GO(0), *operands)
    return [Node("ExtremeGradient", O(0), share, operand) for operand in operands]


def _extreme(combine: np.ufunc, data: tuple[Array, ...], out: Array) -> None:
    # Against a broadcast value, `maximum` and `minimum` miss their vector loops.
    _fold(combine, (x.copy() if uniform(x) else x for x in data), out)


@pointwise("Max(data...) -> max", types={"T": NUMBERS}, gradient=_extreme_gradient, **_VARIADIC)
def max_of(*data: Array, out: Array) -> None:
    """The largest of the inputs, with broadcasting. NaN wins, and ties share the gradient evenly.

    data: The tensors to compare.
    max: The largest, element by element.
    """
    _extreme(np.maximum, data, out)


@pointwise("Min(data...) -> min", types={"T": NUMBERS}, gradient=_extreme_gradient, **_VARIADIC)
def min_of(*data: Array, out: Array) -> None:
    """The smallest of the inputs, with broadcasting. NaN wins, and ties share the gradient evenly.

    data: The tensors to compare.
    min: The smallest, element by element.
    """
    _extreme(np.minimum, data, out)


def _attains(x: Array, extreme: Array) -> Array:
    attains: Array = x == extreme
    attains |= x != x
    return attains


@pointwise(
    "TieShareGradient(Y, dY, X...) -> share",
    broadcast=True,
    work=work_per_operand,
    inplace=[(1, 0)],
    gradient=lambda call: [None, Node("TieShareGradient", I(0), GO(0), *map(I, range(2, len(call.inputs))))],
    gradient_of="Max",
)
def tie_share_gradient(y: Array, dy: Array, *operands: Array, out: Array) -> None:
    """dY divided by the number of inputs that attain the extreme Y.

    Y: The result of Max or Min.
    X: Its inputs.
    share: The gradient of each input that attains Y.
    """
    ties = np.zeros(out.shape, np.min_scalar_type(len(operands)))
    for x in operands:
        ties += _attains(x, y).view(np.uint8)
    if ties.max(initial=0) > 1:
        np.divide(dy, ties, out=out)
    else:
        out[...] = dy


@pointwise(
    "ExtremeGradient(Y, dY, X) -> dX",
    broadcast=True,
    flops=0,
    inplace=[(1, 0)],
    one_pass=True,
    gradient=[None, Node("ExtremeGradient", I(0), GO(0), I(2))],
    gradient_of="Max",
)
def extreme_gradient(y: Array, dy: Array, x: Array, *, out: Array) -> None:
    """dY where X attains the extreme Y or is NaN, and 0 elsewhere.

    Y: A maximum or minimum.
    X: One of the tensors that it was taken over.
    """
    keep(_attains(x, y), dy, out)
