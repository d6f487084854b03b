"""Relu, and its relatives that cut off elsewhere or twice."""

import math

import numpy as np

from ops import GO, Expression, I, Node, O, Sample, Shape, Spec, Symbol, Values, composite, pointwise, require
from ops.core.spec import require_shape
from ops.formula import formula
from ops.library.math.libnd4j import IN_PLACE, backprop
from ops.testing.sampling import LARGE_SHAPE
from opserve.dtypes import ALL, FLOATS, NUMBERS


@formula(pull=lambda dy, x, low, high=None: np.where(x > low if high is None else (x > low) & (x < high), dy, 0))
def _rectified(x: Values, *, low: float, high: float | None = None) -> Values:
    """x clipped, with no slope on a bound or at NaN."""
    raised = np.where(x <= x.dtype.type(low), x.dtype.type(low), x)
    return raised if high is None else np.clip(raised, None, x.dtype.type(high))


@pointwise(
    "Relu(X) -> Y",
    types={"T": NUMBERS},
    onnx=True,
    flops=0,
    inplace=IN_PLACE,
    gradient=Node("ReluGradient", O(0), GO(0)),
    example=[-1.0, 0.0, 2.0],
)
def relu(x: Values) -> Values:
    """max(x, 0) of each element. NaN passes through."""
    return _rectified(x, low=0)


@pointwise("ReluGradient(Y, dY) -> dX", gradient_of="Relu", flops=0, inplace=[(1, 0)])
def relu_gradient(y: Values, dy: Values) -> Values:
    """dY where Y > 0, and 0 elsewhere even if dY is NaN."""
    return np.where(y > 0, dy, 0)


def _check_cutoff(x: Spec, *, cutoff: float) -> None:
    if x.dtype not in FLOATS:
        limits = np.iinfo(x.dtype)
        fits = cutoff.is_integer() and limits.min <= cutoff <= limits.max
        require(fits, "cutoff", f"needs cutoff to be a whole number that fits {x.dtype.name}, the dtype of X.")


@pointwise(
    "relu(X) -> Y",
    types={"T": NUMBERS},
    validate=_check_cutoff,
    flops=0,
    inplace=IN_PLACE,
    backward=[backprop("relu_bp", "epsilon where X > cutoff, and 0 elsewhere.", aliases=["ReluGrad"], flops=0)],
    example=[-1.0, 0.0, 2.0],
)
def relu_with_cutoff(x: Values, *, cutoff: float = 0.0) -> Values:
    """max(x, cutoff) of each element.

    cutoff: The lowest result of relu.
    """
    return _rectified(x, low=cutoff)


@pointwise(
    "relu6(X) -> Y",
    types={"T": NUMBERS},
    validate=_check_cutoff,
    flops=2,
    inplace=IN_PLACE,
    domain=(-4, 8),
    backward=[backprop("relu6_bp", "epsilon where cutoff < X < 6, and 0 elsewhere.", flops=2)],
    example=[-1.0, 2.0, 7.0],
)
def relu6(x: Values, *, cutoff: float = 0.0) -> Values:
    """min(max(x, cutoff), 6) of each element.

    cutoff: The lower bound of relu6.
    """
    return _rectified(x, low=cutoff, high=6)


def _check_ceiling(*_: Spec, n: float) -> None:
    require(n > 0, "n", "needs n to be positive.")


@pointwise(
    "ReluN(X) -> Y",
    validate=_check_ceiling,
    flops=2,
    inplace=IN_PLACE,
    domain=(-4, 8),
    # X is between the bounds wherever Y is.
    gradient=Node("ReluNGradient", I(0), GO(0)),
    example=[-1.0, 2.0, 7.0],
)
def relu_n(x: Values, *, n: float = 6.0) -> Values:
    """min(max(x, 0), n) of each element.

    n: The upper bound.
    """
    return _rectified(x, low=0, high=n)


@pointwise("ReluNGradient(Y, dY) -> dX", gradient_of="ReluN", validate=_check_ceiling, flops=2, inplace=[(1, 0)])
def relu_n_gradient(y: Values, dy: Values, *, n: float = 6.0) -> Values:
    """dY where 0 < Y < n, and 0 elsewhere.

    n: The upper bound of ReluN.
    """
    return np.where((y > 0) & (y < n), dy, 0)


def exceeds(x: Values, bound: float) -> Values:
    """x > bound, exact also for integers that float64 cannot hold."""
    return x > (math.floor(bound) if x.dtype.kind != "f" and math.isfinite(bound) else bound)


@pointwise(
    "ThresholdedRelu(X) -> Y",
    onnx=True,
    flops=2,
    inplace=IN_PLACE,
    gradient=lambda forward: Node("thresholdedrelu_bp", I(0), GO(0), theta=forward.attrs["alpha"]),
    example=[-1.0, 1.0, 2.0],
)
def thresholded_relu(x: Values, *, alpha: float = 1.0) -> Values:
    """x where x > alpha, and 0 elsewhere.

    alpha: The threshold.
    """
    return np.where(exceeds(x, alpha), x, 0)


@pointwise("ThresholdedReluGradient(Y, dY) -> dX", gradient_of="ThresholdedRelu", inplace=[(1, 0)])
def thresholded_relu_gradient(y: Values, dy: Values, *, alpha: float = 1.0) -> Values:
    """dY where Y > alpha and Y is not 0, and 0 elsewhere.

    alpha: The threshold of ThresholdedRelu.
    """
    return np.where((y > alpha) & (y != 0), dy, 0)


@pointwise(
    "thresholdedrelu(X) -> Y",
    types={"T": NUMBERS},
    flops=2,
    inplace=IN_PLACE,
    backward=[backprop("thresholdedrelu_bp", "epsilon where X > theta, and 0 elsewhere.")],
    example=Sample([-1.0, 1.0, 2.0], theta=1.0),
)
def thresholded_relu_by_theta(x: Values, *, theta: float = 0.0) -> Values:
    """x where x > theta, and 0 elsewhere.

    theta: The threshold.
    """
    return thresholded_relu(x, alpha=theta)


def _doubled(x: Spec) -> Shape:
    require(x.ndim > 0, "X", "needs X to have at least one axis.")
    return (*x.shape[:-1], 2 * x.shape[-1])


@composite(
    "crelu(X) -> Y",
    shape=_doubled,
    gradient=Node("crelu_bp", I(0), GO(0)),
    example=[-1.0, 2.0],
    samples=lambda draw: Sample(draw.floats(draw.shape(1))),
    large=lambda draw: Sample(draw.floats(LARGE_SHAPE)),
)
def crelu(x: Symbol) -> Expression:
    """max(x, 0) and then max(−x, 0), joined along the last axis."""
    both_signs = Node("Unsqueeze", x, [-2]) * np.array([[1], [-1]], x.dtype)
    return Node("Reshape", Node("Relu", both_signs), _doubled(Spec(x.dtype, x.shape)))


def _crelu_bp_shape(x: Spec, dy: Spec) -> Shape:
    require_shape(dy, _doubled(x), "epsilon")
    return x.shape


@composite(
    "crelu_bp(X: S, epsilon) -> dX",
    types={"S": ALL},
    shape=_crelu_bp_shape,
    gradient_of="crelu",
    example=Sample([-1.0, 2.0], [1.0, 2.0, 3.0, 4.0]),
    samples=lambda draw: Sample(x := draw.floats(draw.shape(1)), draw.floats(_doubled(Spec(x.dtype, x.shape)))),
)
def crelu_bp(x: Symbol, dy: Symbol) -> Expression:
    """The first half of epsilon where X > 0, minus the second half where X < 0."""
    halves, signs = Node("Split", dy, axis=-1, num_outputs=2), Node("Cast", x, to="float64")
    return Node("WhereGradient", signs > 0, halves) - Node("WhereGradient", signs < 0, halves.output(1))
