"""Relu, and its relatives that cut off elsewhere or twice."""

import math

import numpy as np

from ops import GO, Array, I, Node, O, Sample, Shape, Spec, op, pointwise, require
from ops.core.spec import require_shape
from ops.library.math.libnd4j import backprop
from ops.runtime.vector import blockwise, filled, keep
from ops.testing.sampling import LARGE_SHAPE
from opserve.dtypes import ALL, FLOATS, NUMBERS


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
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("relu_bp", I(0), GO(0)),
    example=[-1.0, 0.0, 2.0],
)
def relu_with_cutoff(x: Array, *, out: Array, cutoff: float = 0.0) -> None:
    """max(x, cutoff) of each element.

    cutoff: The lowest result.
    """
    if cutoff == 0:
        relu(x, out=out)
    else:
        np.maximum(x, x.dtype.type(cutoff), out=out)


@backprop("relu_bp", aliases=["ReluGrad"], flops=0, one_pass=True)
def relu_bp(x: Array, dy: Array, *, out: Array, cutoff: float = 0.0) -> None:
    """epsilon where X > cutoff, and 0 elsewhere.

    cutoff: The lowest result of relu.
    """
    keep(x > cutoff, dy, out)


@pointwise(
    "relu6(X) -> Y",
    types={"T": NUMBERS},
    validate=_check_cutoff,
    flops=2,
    inplace=[(0, 0)],
    one_pass=True,
    domain=(-4, 8),
    gradient=Node("relu6_bp", I(0), GO(0)),
    example=[-1.0, 2.0, 7.0],
)
def relu6(x: Array, *, out: Array, cutoff: float = 0.0) -> None:
    """min(max(x, cutoff), 6) of each element.

    cutoff: The lower bound.
    """
    x.clip(x.dtype.type(cutoff), 6, out=out)


def _keep_between(low: float, x: Array, high: float, dy: Array, out: Array) -> None:
    inside = x > low
    inside &= x < high
    keep(inside, dy, out)


@backprop("relu6_bp", flops=2, one_pass=True, domain={"X": (-4, 8)})
def relu6_bp(x: Array, dy: Array, *, out: Array, cutoff: float = 0.0) -> None:
    """epsilon where cutoff < X < 6, and 0 elsewhere.

    cutoff: The lower bound of relu6.
    """
    _keep_between(cutoff, x, 6, dy, out)


def _check_ceiling(*_: Spec, n: float) -> None:
    require(n > 0, "n", "needs n to be positive.")


@pointwise(
    "ReluN(X) -> Y",
    validate=_check_ceiling,
    flops=2,
    inplace=[(0, 0)],
    one_pass=True,
    domain=(-4, 8),
    # X is between the bounds wherever Y is.
    gradient=Node("ReluNGradient", I(0), GO(0)),
    example=[-1.0, 2.0, 7.0],
)
def relu_n(x: Array, *, out: Array, n: float = 6.0) -> None:
    """min(max(x, 0), n) of each element.

    n: The upper bound.
    """
    x.clip(0, n, out=out)


@pointwise("ReluNGradient(Y, dY) -> dX", validate=_check_ceiling, flops=2, inplace=[(1, 0)], one_pass=True)
def relu_n_gradient(y: Array, dy: Array, *, out: Array, n: float = 6.0) -> None:
    """dY where 0 < Y < n, and 0 elsewhere.

    n: The upper bound of ReluN.
    """
    _keep_between(0, y, n, dy, out)


def exceeds(x: Array, bound: float) -> Array:
    """x > bound, exact also for integers that float64 cannot hold."""
    return x > (math.floor(bound) if x.dtype.kind != "f" and math.isfinite(bound) else bound)


@pointwise(
    "ThresholdedRelu(X) -> Y",
    onnx=True,
    flops=2,
    inplace=[(0, 0)],
    one_pass=True,
    gradient=lambda forward: Node("thresholdedrelu_bp", I(0), GO(0), theta=forward.attrs["alpha"]),
    example=[-1.0, 1.0, 2.0],
)
def thresholded_relu(x: Array, *, out: Array, alpha: float = 1.0) -> None:
    """x where x > alpha, and 0 elsewhere.

    alpha: The threshold.
    """
    keep(exceeds(x, alpha), x, out)


@pointwise("ThresholdedReluGradient(Y, dY) -> dX", inplace=[(1, 0)], one_pass=True)
def thresholded_relu_gradient(y: Array, dy: Array, *, out: Array, alpha: float = 1.0) -> None:
    """dY where Y > alpha and Y is not 0, and 0 elsewhere.

    alpha: The threshold of ThresholdedRelu.
    """
    keep((y > alpha) & (y != 0), dy, out)


@pointwise(
    "thresholdedrelu(X) -> Y",
    types={"T": NUMBERS},
    flops=2,
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("thresholdedrelu_bp", I(0), GO(0)),
    example=Sample([-1.0, 1.0, 2.0], theta=1.0),
)
def thresholded_relu_by_theta(x: Array, *, out: Array, theta: float = 0.0) -> None:
    """x where x > theta, and 0 elsewhere.

    theta: The threshold.
    """
    thresholded_relu(x, out=out, alpha=theta)


@backprop("thresholdedrelu_bp", one_pass=True)
def thresholded_relu_bp(x: Array, dy: Array, *, out: Array, theta: float = 0.0) -> None:
    """epsilon where X > theta, and 0 elsewhere.

    theta: The threshold.
    """
    relu_bp(x, dy, out=out, cutoff=theta)


def _doubled(x: Spec) -> Shape:
    require(x.ndim > 0, "X", "needs X to have at least one axis.")
    return (*x.shape[:-1], 2 * x.shape[-1])


@op(
    "crelu(X) -> Y",
    shape=_doubled,
    gradient=Node("crelu_bp", I(0), GO(0)),
    example=[-1.0, 2.0],
    samples=lambda draw: Sample(draw.floats(draw.shape(1))),
    large=lambda draw: Sample(draw.floats(LARGE_SHAPE)),
)
def crelu(x: Array) -> Array:
    """max(x, 0) and then max(−x, 0), joined along the last axis."""
    y = np.empty((*x.shape[:-1], 2, x.shape[-1]), x.dtype)
    zeros = np.zeros(x.shape[-1], x.dtype)
    np.maximum(x, zeros, out=y[..., 0, :])
    np.maximum(np.negative(x, out=y[..., 1, :]), zeros, out=y[..., 1, :])
    return y.reshape(*x.shape[:-1], -1)


def _crelu_bp_shape(x: Spec, dy: Spec) -> Shape:
    require_shape(dy, _doubled(x), "epsilon")
    return x.shape


def _crelu_bp_block(first: Array, second: Array, x: Array, *, out: Array) -> None:
    relu_gradient(x, first, out=out)
    negative = np.empty_like(out)
    keep(x < 0, second, negative)
    out -= negative


@op("crelu_bp(X: S, epsilon) -> dX", types={"S": ALL}, shape=_crelu_bp_shape, gradient_of="crelu")
def crelu_bp(x: Array, dy: Array) -> Array:
    """The first half of epsilon where X > 0, minus the second half where X < 0."""
    return blockwise(_crelu_bp_block, dy[..., : x.shape[-1]], dy[..., x.shape[-1] :], x)
