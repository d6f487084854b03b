"""Rectifiers with a slope on the negative side."""

import math

import numpy as np

from ops import GO, Draw, Expression, I, Ints, Node, Sample, Shape, Spec, Symbol, Values, composite, pointwise, require
from ops.core.formulas import float_holding
from ops.core.spec import require_broadcasts_to, require_shape
from ops.formula.composed import scaled
from ops.library.math.libnd4j import IN_PLACE, backprop, float_valued
from opserve.dtypes import ALL, FLOATS, WIDE_INTEGERS

_FEATURE_MAPS = (8, 64, 48, 48)


@float_valued(
    "LeakyRelu(X) -> Y",
    onnx=True,
    aliases=["lrelu"],
    flops=2,
    backward=[backprop("lrelu_bp", "alpha · epsilon where X < 0, and epsilon elsewhere.", flops=2)],
    example=Sample([-1.0, 2.0], alpha=0.1),
)
def leaky_relu(x: Values, *, alpha: float = 0.01) -> Values:
    """alpha · x where x < 0, and x elsewhere.

    alpha: The slope on the negative side.
    """
    return np.where(x < 0, scaled(x, alpha), x)


def require_signs_kept(*_: Spec, **attrs: float) -> None:
    """A gradient in Y tells the two sides apart by its sign, which only positive factors keep."""
    for name, value in attrs.items():
        reason = "or else Y does not show the sign of X. The forward op's /gradient route takes any value."
        require(value > 0, name, f"needs {name} to be positive, {reason}")


@pointwise(
    "LeakyReluGradient(Y, dY) -> dX", gradient_of="LeakyRelu", validate=require_signs_kept, inplace=[(1, 0)], flops=2
)
def leaky_relu_gradient(y: Values, dy: Values, *, alpha: float = 0.01) -> Values:
    """alpha · dY where Y < 0, and dY elsewhere.

    alpha: The slope on the negative side, which must be positive.
    """
    return np.where(y < 0, scaled(dy, alpha), dy)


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
    inplace=IN_PLACE,
    flops=2,
    gradient=[Node("PReluInputGradient", I(0), I(1), GO(0)), Node("PReluSlopeGradient", I(0), GO(0))],
    example=Sample([[-1.0, -1.0], [2.0, -2.0]], [0.1, 0.5]),
    samples=_prelu_samples,
    large=lambda draw: Sample(draw.floats(_FEATURE_MAPS), draw.floats((64, 1, 1), 0, 0.5)),
)
def prelu(x: Values, slope: Values) -> Values:
    """slope · X where X < 0, and X elsewhere.

    slope: The slopes on the negative side, which broadcast to the shape of X.
    """
    return np.where(x < 0, slope * x, x)


@pointwise("PReluInputGradient(X, slope, dY) -> dX", gradient_of="PRelu", broadcast=True, inplace=[(2, 0)], flops=2)
def prelu_input_gradient(x: Values, slope: Values, dy: Values) -> Values:
    """slope · dY where X < 0, and dY elsewhere.

    slope: The slopes on the negative side.
    """
    return np.where(x < 0, slope * dy, dy)


@pointwise("PReluSlopeGradient(X, dY) -> dSlope", gradient_of="PRelu", flops=2)
def prelu_slope_gradient(x: Values, dy: Values) -> Values:
    """X · dY where X < 0, and 0 elsewhere.

    dSlope: The gradient at each element, still to be summed over those that share a slope.
    """
    return np.where(x < 0, x * dy, 0)


def _slope_shape(x: Shape, shared_axes: Ints) -> Shape:
    """The shape in which prelu's alpha broadcasts to X."""
    rank = len(x)
    require(rank > 1, "X", f"needs X to have at least two axes, but it has {rank}.")
    shared = {axis if axis > 0 else axis + rank - 1 for axis in shared_axes}
    accepted = f"needs shared_axes from {2 - rank} to {rank - 1} for rank {rank}."
    require(all(0 < axis < rank for axis in shared), "shared_axes", accepted, "invalid_axis")
    return tuple(1 if axis in shared else x[axis] for axis in range(1, rank))


def _shared_shape(x: Spec, alpha: Spec, *, shared_axes: Ints) -> Shape:
    shape = _slope_shape(x.shape, shared_axes)
    counts = f"needs alpha to have {math.prod(shape)} elements, for the shape {list(shape)}, but it has {alpha.size}."
    require(alpha.size == math.prod(shape), "alpha", counts)
    return x.shape


def _shared_samples(draw: Draw, with_gradient: bool = False) -> Sample:
    x = draw.floats(draw.shape(2))
    shared_axes = tuple(draw.integer(2 - x.ndim, x.ndim - 1) for _ in range(draw.integer(0, 2)))
    alpha = draw.floats(_slope_shape(x.shape, shared_axes))
    inputs = [x, draw.choice(alpha, alpha.ravel()), *[draw.floats(x.shape)] * with_gradient]
    return Sample(*inputs, shared_axes=shared_axes)


def _aligned(x: Symbol, alpha: Symbol, shared_axes: Ints, *others: Symbol) -> list[Expression]:
    """The operands in one float dtype, with the slopes in a shape that broadcasts."""
    dtype = np.result_type(float_holding(x.dtype), alpha.dtype)
    slopes = Node("Reshape", alpha, _slope_shape(x.shape, shared_axes), allowzero=True)
    return [Node("Cast", operand, to=dtype) for operand in (x, slopes, *others)]


@composite(
    "prelu(X: S, alpha) -> Y",
    types={"S": ALL},
    shape=_shared_shape,
    params=["alpha"],
    inplace=IN_PLACE,
    gradient=[(_both := Node("prelu_bp", I(0), I(1), GO(0))), _both.output(1)],
    example=Sample([[-1.0, -1.0], [2.0, -2.0]], [0.1, 0.5]),
    samples=_shared_samples,
    large=lambda draw: Sample(draw.floats(_FEATURE_MAPS), draw.floats((64,), 0, 0.5), shared_axes=(2, 3)),
)
def shared_prelu(x: Symbol, alpha: Symbol, *, shared_axes: Ints = ()) -> Expression:
    """alpha · X where X < 0, and X elsewhere, with one set of slopes for a whole batch.

    X: A batch, along the first of at least two axes.
    alpha: One slope for each element of a sample, with shared axes counted as 1, in any shape.
    shared_axes: The axes of X along which a slope is shared. 1 is the first after the batch, 0 the last, and −1 the
        one before it.
    """
    return Node("PRelu", *_aligned(x, alpha, shared_axes))


def _shared_bp_shape(x: Spec, alpha: Spec, dy: Spec, *, shared_axes: Ints) -> list[Shape]:
    require_shape(dy, _shared_shape(x, alpha, shared_axes=shared_axes), "epsilon")
    return [x.shape, alpha.shape]


@composite(
    "prelu_bp(X: S, alpha, epsilon) -> dX, dAlpha",
    types={"S": ALL},
    shape=_shared_bp_shape,
    inplace=IN_PLACE,
    gradient_of="prelu",
    example=Sample([[-1.0, -1.0], [2.0, -2.0]], [0.1, 0.5], [[1.0, 1.0], [1.0, 1.0]]),
    samples=lambda draw: _shared_samples(draw, with_gradient=True),
)
def shared_prelu_bp(x: Symbol, alpha: Symbol, dy: Symbol, *, shared_axes: Ints = ()) -> list[Expression]:
    """The gradients of prelu's input and slopes.

    alpha: The slopes.
    shared_axes: The axes of X along which a slope is shared, as for prelu.
    dAlpha: X · epsilon where X < 0, summed over the batch and the shared axes.
    """
    values, slopes, upstream = _aligned(x, alpha, shared_axes, dy)
    products = Node("PReluSlopeGradient", values, upstream)
    summed = Node("BroadcastGradient", products, shape=_slope_shape(x.shape, shared_axes))
    return [Node("PReluInputGradient", values, slopes, upstream), Node("Reshape", summed, alpha.shape, allowzero=True)]
