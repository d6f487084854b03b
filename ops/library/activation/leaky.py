"""Rectifiers with a slope on the negative side."""

import math

import numpy as np

from ops import GO, Array, Draw, I, Ints, Node, Sample, Shape, Spec, Tensor, op, pointwise, require
from ops.core.spec import require_broadcasts_to, require_shape
from ops.library.activation.rectifier import relu
from ops.library.math.libnd4j import backprop, float_valued
from ops.runtime.summation import sum_to_shape
from ops.runtime.vector import blockwise, keep, scaled, select, unstretched
from opserve.dtypes import ALL, FLOATS, WIDE_INTEGERS

_FEATURE_MAPS = (8, 64, 48, 48)


@float_valued(
    "LeakyRelu(X) -> Y",
    onnx=True,
    aliases=["lrelu"],
    flops=2,
    gradient=Node("lrelu_bp", I(0), GO(0)),
    example=Sample([-1.0, 2.0], alpha=0.1),
)
def leaky_relu(x: Array, *, out: Array, alpha: float = 0.01) -> None:
    """alpha · x where x < 0, and x elsewhere.

    alpha: The slope on the negative side.
    """
    if alpha == 0:
        relu(x, out=out)
    elif 0 < alpha <= 1:
        np.maximum(x, scaled(x, alpha, out), out=out)
    else:
        select(x < 0, scaled(x, alpha), x, out)


@backprop("lrelu_bp", flops=2, one_pass=True)
def leaky_relu_bp(x: Array, dy: Array, *, out: Array, alpha: float = 0.01) -> None:
    """alpha · epsilon where X < 0, and epsilon elsewhere.

    alpha: The slope on the negative side.
    """
    if 1e-37 < alpha <= 1:
        slope = (~(x < 0)).astype(x.dtype)
        np.multiply(dy, slope.clip(alpha, 1, out=slope), out=out)
    else:
        select(x < 0, scaled(dy, alpha), dy, out)


def require_signs_kept(*_: Spec, **attrs: float) -> None:
    """A gradient in Y tells the two sides apart by its sign, which only positive factors keep."""
    for name, value in attrs.items():
        reason = "or else Y does not show the sign of X. The forward op's /gradient route takes any value."
        require(value > 0, name, f"needs {name} to be positive, {reason}")


@pointwise(
    "LeakyReluGradient(Y, dY) -> dX",
    validate=require_signs_kept,
    inplace=[(1, 0)],
    one_pass=True,
    flops=2,
)
def leaky_relu_gradient(y: Array, dy: Array, *, out: Array, alpha: float = 0.01) -> None:
    """alpha · dY where Y < 0, and dY elsewhere.

    alpha: The slope on the negative side, which must be positive.
    """
    leaky_relu_bp(y, dy, out=out, alpha=alpha)


def _prelu_samples(draw: Draw) -> Sample:
    shape = draw.shape()
    return Sample(draw.floats(shape), draw.floats(draw.broadcastable(shape)))


@pointwise(
    "PRelu(X, slope) -> Y",
    types={"T": FLOATS | WIDE_INTEGERS},
    onnx=True,
    broadcast=True,
    validate=lambda x, slope: require_broadcasts_to(slope.shape, x.shape, "slope"),
    params=["slope"],
    inplace=[(0, 0)],
    flops=2,
    gradient=[Node("PReluInputGradient", I(0), I(1), GO(0)), Node("PReluSlopeGradient", I(0), GO(0))],
    example=Sample([[-1.0, -1.0], [2.0, -2.0]], [0.1, 0.5]),
    samples=_prelu_samples,
    large=lambda draw: Sample(draw.floats(_FEATURE_MAPS), draw.floats((64, 1, 1), 0, 0.5)),
)
def prelu(x: Array, slope: Array, *, out: Array) -> None:
    """slope · X where X < 0, and X elsewhere.

    slope: The slopes on the negative side, which broadcast to the shape of X.
    """
    np.multiply(x, slope, out=out)
    slopes = unstretched(slope)
    if x.dtype.kind == "f" and slopes.size < x.size and 0 < slopes.min() <= slopes.max() <= 1:
        np.maximum(x, out, out=out)
    else:
        select(x < 0, out, x, out)


@pointwise("PReluInputGradient(X, slope, dY) -> dX", broadcast=True, inplace=[(2, 0)], one_pass=True, flops=2)
def prelu_input_gradient(x: Array, slope: Array, dy: Array, *, out: Array) -> None:
    """slope · dY where X < 0, and dY elsewhere.

    slope: The slopes on the negative side.
    """
    select(x < 0, slope * dy, dy, out)


@pointwise("PReluSlopeGradient(X, dY) -> dSlope", flops=2)
def prelu_slope_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """X · dY where X < 0, and 0 elsewhere.

    dSlope: The gradient at each element, still to be summed over those that share a slope.
    """
    keep(x < 0, np.multiply(x, dy, out=out), out)


def _slope_shape(x: Tensor, shared_axes: Ints) -> Shape:
    """The shape in which prelu's alpha broadcasts to X."""
    require(x.ndim > 1, "X", f"needs X to have at least two axes, but it has {x.ndim}.")
    shared = {axis if axis > 0 else axis + x.ndim - 1 for axis in shared_axes}
    accepted = f"needs shared_axes from {2 - x.ndim} to {x.ndim - 1} for rank {x.ndim}."
    require(all(0 < axis < x.ndim for axis in shared), "shared_axes", accepted, "invalid_axis")
    return tuple(1 if axis in shared else x.shape[axis] for axis in range(1, x.ndim))


def _shared_shape(x: Spec, alpha: Spec, *, shared_axes: Ints) -> Shape:
    shape = _slope_shape(x, shared_axes)
    counts = f"needs alpha to have {math.prod(shape)} elements, for the shape {list(shape)}, but it has {alpha.size}."
    require(alpha.size == math.prod(shape), "alpha", counts)
    return x.shape


def _shared_samples(draw: Draw) -> Sample:
    x = draw.floats(draw.shape(2))
    shared_axes = tuple(draw.integer(2 - x.ndim, x.ndim - 1) for _ in range(draw.integer(0, 2)))
    alpha = draw.floats(_slope_shape(x, shared_axes))
    return Sample(x, draw.choice(alpha, alpha.ravel()), shared_axes=shared_axes)


@op(
    "prelu(X: S, alpha) -> Y",
    types={"S": ALL},
    shape=_shared_shape,
    params=["alpha"],
    inplace=[(0, 0)],
    flops=2,
    gradient=[(_both := Node("prelu_bp", I(0), I(1), GO(0))), _both.output(1)],
    example=Sample([[-1.0, -1.0], [2.0, -2.0]], [0.1, 0.5]),
    samples=_shared_samples,
    large=lambda draw: Sample(draw.floats(_FEATURE_MAPS), draw.floats((64,), 0, 0.5), shared_axes=(2, 3)),
)
def shared_prelu(x: Array, alpha: Array, *, shared_axes: Ints = ()) -> Array:
    """alpha · X where X < 0, and X elsewhere, with one set of slopes for a whole batch.

    X: A batch, along the first of at least two axes.
    alpha: One slope for each element of a sample, with shared axes counted as 1, in any shape.
    shared_axes: The axes of X along which a slope is shared. 1 is the first after the batch, 0 the last, and −1 the
        one before it.
    """
    common = np.result_type(x, alpha)
    slopes = alpha.reshape(_slope_shape(x, shared_axes))
    return blockwise(prelu, x.astype(common, copy=False), slopes.astype(common, copy=False))


def _shared_bp_shape(x: Spec, alpha: Spec, dy: Spec, *, shared_axes: Ints) -> list[Shape]:
    require_shape(dy, _shared_shape(x, alpha, shared_axes=shared_axes), "epsilon")
    return [x.shape, alpha.shape]


@op(
    "prelu_bp(X: S, alpha, epsilon) -> dX, dAlpha",
    types={"S": ALL},
    shape=_shared_bp_shape,
    inplace=[(0, 0)],
    flops=5,
    gradient_of="prelu",
)
def shared_prelu_bp(x: Array, alpha: Array, dy: Array, *, shared_axes: Ints = ()) -> list[Array]:
    """The gradients of prelu's input and slopes.

    alpha: The slopes.
    shared_axes: The axes of X along which a slope is shared, as for prelu.
    dAlpha: X · epsilon where X < 0, summed over the batch and the shared axes.
    """
    slopes = alpha.reshape(_slope_shape(x, shared_axes))
    dx = blockwise(lambda dy, x, slope, out: prelu_input_gradient(x, slope, dy, out=out), dy, x, slopes)
    products = blockwise(prelu_slope_gradient, x.astype(np.result_type(x, dy), copy=False), dy)
    return [dx, sum_to_shape(products, slopes.shape).reshape(alpha.shape)]
