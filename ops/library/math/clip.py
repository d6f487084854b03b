"""Clipping to bounds that are tensors."""

from typing import Literal

import numpy as np

from ops import GO, Draw, I, Node, Sample, Spec, Values, pointwise, require
from ops.testing.sampling import LARGE_SHAPE
from opserve.dtypes import NUMBERS


def _check_bounds(x: Spec, low: Spec | None, high: Spec | None) -> None:
    for name, bound in (("min", low), ("max", high)):
        if bound is not None:
            scalar = bound.size == 1 and bound.ndim <= min(x.ndim, 1)
            require(scalar, name, f"needs {name} to be a scalar, but it has the shape {list(bound.shape)}.")


def _samples(draw: Draw) -> Sample:
    low, high = (draw.choice(None, bound, bound) for bound in (draw.floats((), -2, 0.5), draw.floats((), -0.5, 2)))
    return Sample(draw.floats(draw.shape()), low, high)


@pointwise(
    "Clip(input, min?, max?) -> output",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    validate=_check_bounds,
    inplace=[(0, 0)],
    flops=2,
    gradient=[Node("ClipOperandGradient", I(0), GO(0), I(1), I(2), operand=name) for name in ("input", "min", "max")],
    example=Sample([-2.0, 0.5, 3.0], -1.0, 1.0),
    samples=_samples,
    large=lambda draw: Sample(draw.floats(LARGE_SHAPE), -1.0, 1.0),
)
def clip(x: Values, low: Values | None, high: Values | None) -> Values:
    """Each element, raised to min and then lowered to max. NaN passes through.

    min: A scalar. There is no lower bound if it is left out.
    max: A scalar, which wins if it is below min. There is no upper bound if it is left out.
    """
    return np.clip(x, low, high)


@pointwise("ClipOperandGradient(X, dY, min?, max?) -> dX", broadcast=True, flops=2, gradient_of="Clip")
def clip_operand_gradient(
    x: Values, dy: Values, low: Values | None, high: Values | None, *, operand: Literal["input", "min", "max"] = "input"
) -> Values:
    """dY where Clip took its result from one operand, and 0 elsewhere. On a bound it takes it from the input.

    min: Clip's lower bound.
    max: Clip's upper bound.
    operand: The input of Clip whose gradient this is.
    dX: The gradient at each element, which for a bound is still to be summed.
    """
    low, high = np.full_like(x, -np.inf) if low is None else low, np.inf if high is None else high
    taken = {"input": (x >= low) & (x <= high), "min": (x < low) & ~(low > high), "max": (x > high) | (low > high)}
    return np.where(taken[operand], dy, 0)
