"""The typing that libnd4j's activations share: the forward input may have any dtype."""

from collections.abc import Callable
from typing import Unpack

from ops.core.declare import Backward, Kernel, PointwiseOptions, pointwise
from opserve.dtypes import ALL, FLOATS

IN_PLACE = ((0, 0),)


def float_valued(signature: str, **options: Unpack[PointwiseOptions]) -> Callable[[Kernel], Kernel]:
    """Declare a function of one input, of any dtype, whose result is a float."""
    shared: PointwiseOptions = {"types": {"T": ALL, "F": FLOATS}, "as_float": True, "inplace": IN_PLACE}
    return pointwise(f"{signature}: F", **(shared | options))


def backprop(name: str, summary: str, **options: Unpack[PointwiseOptions]) -> Backward:
    """A `_bp` op, which takes the forward input and then the gradient, and gives the gradient's dtype."""
    shared: PointwiseOptions = {"types": {"S": ALL}, "as_float": True, "inplace": IN_PLACE}
    return Backward(f"{name}(X: S, epsilon) -> dX", summary, **(shared | options))
