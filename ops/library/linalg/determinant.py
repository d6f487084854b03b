"""Det, whose gradient exists for singular matrices too."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, Tensor, checkpoint, op, require
from ops.core.batching import Batching, Lane, Site, Stack, along, broadcast_lanes
from ops.core.call import WORK_PER_CALL
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node, reshaped
from ops.core.spec import require_shape
from ops.library.adjoints import filled, times_slopes
from ops.library.reduction.products import reduce_prod, reduce_prod_gradient
from ops.library.reduction.signature import summed
from ops.library.zero_wins import chain_product
from opserve.dtypes import FLOAT64

# Bounds the time between two checkpoints when there are many small matrices.
_ELEMENTS_AT_ONCE = 1 << 16
# A smaller determinant may have lost digits to underflow.
_TINY = 1e-290
# Each one makes a derivative four times the work.
_MOST_DIRECTIONS = 8


def _batch_shape(x: Spec) -> Shape:
    square = x.ndim >= 2 and x.shape[-1] == x.shape[-2]
    require(square, "X", f"needs square matrices in the last two axes of X, but it has the shape {list(x.shape)}.")
    return x.shape[:-2]


def _samples(draw: Draw) -> Sample:
    size = draw.size()
    x = draw.floats((*draw.shape(0, 2), size, size))
    if draw.integer(0, 3) == 0:
        x[..., :1, :] = 0
    return Sample(x)


_EACH_MATRIX = along("X", "dY", acts_on=lambda call: (-2, -1))


@op(
    "Det(X) -> Y",
    onnx=True,
    shape=_batch_shape,
    flops=lambda x: 2 * x.size * x.shape[-1] // 3,
    work=lambda x: x.size * (8 * x.shape[-1] + 2048) + 262_144 * math.prod(x.shape[:-2]),
    scratch=lambda x: 32 * x.size + 32 * math.prod(x.shape[:-2]),
    gradient=Node("DetGradient", I(0), GO(0)),
    batch=_EACH_MATRIX,
    example=Sample([[2.0, 1.0], [0.0, 4.0]]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((256, 64, 64), -0.4, 0.4)),
)
def det(x: Array) -> Array:
    """The determinant of each matrix, computed in float64.

    A matrix that holds NaN gives NaN, and one that holds an infinity gives an infinity or NaN.

    X: Square matrices, in the last two axes.
    Y: One number for each matrix.
    """
    y = _determinants(x)
    # LAPACK stops at what it takes for a zero pivot, and then reports 0 whatever the rest holds.
    zeros = y == 0
    y[zeros] = np.where(np.isfinite(x[zeros]).all((1, 2)), y[zeros], np.nan)
    return y


def _determinants(x: Array) -> Array:
    if x.dtype != FLOAT64 or not x.size:
        return np.asarray(np.linalg.det(x))
    from scipy import linalg

    # NumPy adds the logarithms of the pivots, which costs float64 its last digits but cannot overflow early.
    matrices = x.reshape(-1, *x.shape[-2:])
    y = np.array(linalg.det(matrices, check_finite=False)).reshape(-1)
    doubtful = ~np.isfinite(y) | (np.abs(y) < _TINY)
    y[doubtful] = np.linalg.det(matrices[doubtful])
    return y.reshape(x.shape[:-2])


def _cofactors(matrices: Array) -> Array:
    """A cofactor leaves out its own row and column, so it is NaN only if what remains is not finite."""
    bad = ~np.isfinite(matrices)
    if not bad.any():
        return _finite_cofactors(matrices)
    in_minor = bad.sum((1, 2), keepdims=True) - bad.sum(1, keepdims=True) - bad.sum(2, keepdims=True) + bad
    return np.where(in_minor, np.nan, _finite_cofactors(np.where(bad, 0, matrices)))


def _finite_cofactors(matrices: Array) -> Array:
    determinants = np.linalg.det(matrices)
    regular = np.abs(determinants) > _TINY
    cofactors = np.full(matrices.shape, np.nan)
    with contextlib.suppress(np.linalg.LinAlgError):
        cofactors[regular] = np.linalg.inv(matrices[regular]).mT * determinants[regular, None, None]
    pending = ~np.isfinite(cofactors).all((1, 2))
    if pending.any():
        cofactors[pending] = _cofactors_without_inverse(matrices[pending])
    return cofactors


def _cofactors_without_inverse(matrices: Array) -> Array:
    left, singular_values, right = np.linalg.svd(matrices)
    orientation = np.sign(np.linalg.det(left @ right))
    others = reduce_prod_gradient(singular_values, orientation[:, None], (1,))
    return np.asarray(left * others[:, None, :] @ right)


def _gradient_shape(x: Spec, dy: Spec) -> Shape:
    require_shape(dy, _batch_shape(x), "dY")
    return x.shape


def _second_gradient(call: Forward) -> Gradients:
    x, dy = call.inputs
    cofactors = Node("DetGradient", I(0), filled(dy, 1))
    dx = Node("DetHigherGradient", I(0), GO(0)) * reshaped(I(1), (*dy.shape, 1, 1))
    return [dx, summed(GO(0) * cofactors, (x.ndim - 2, x.ndim - 1), keepdims=False)]


def _parts(count: int, elements: int) -> Iterator[slice]:
    """Runs of `count` matrices, each of which stands for so many elements."""
    step = max(1, _ELEMENTS_AT_ONCE // elements)
    for start in range(0, count, step):
        checkpoint()
        yield slice(start, start + step)


@op(
    "DetGradient(X, dY) -> dX",
    shape=_gradient_shape,
    flops=lambda x, dy: 3 * x.size * x.shape[-1],
    work=lambda x, dy: x.size * (128 * x.shape[-1] + 32_768) + 262_144 * dy.size,
    scratch=lambda x, dy: 128 * min(x.size, _ELEMENTS_AT_ONCE + x.shape[-1] ** 2),
    gradient=_second_gradient,
    batch=times_slopes(lambda call: (*call.inputs[1].shape, 1, 1), _EACH_MATRIX),
    gradient_of="Det",
)
def det_gradient(x: Array, dy: Array) -> Array:
    """dY times the matrix of cofactors of X, which need not have an inverse.

    A cofactor is NaN if its minor holds NaN or an infinity.
    """
    size = x.shape[-1]
    matrices, factors = x.reshape(-1, size, size), dy.reshape(-1, 1, 1)
    dx = np.empty(matrices.shape, x.dtype)
    for part in _parts(len(matrices), size**2):
        dx[part] = chain_product(_cofactors(matrices[part].astype(FLOAT64, copy=False)), factors[part])
    return dx.reshape(x.shape)


def _higher_shape(x: Spec, *directions: Spec) -> Shape:
    _batch_shape(x)
    many = f"takes at most {_MOST_DIRECTIONS} directions, which give Det's derivative of order {_MOST_DIRECTIONS + 1}."
    require(len(directions) <= _MOST_DIRECTIONS, "directions", many, "arity")
    shape = directions[0].shape[: -x.ndim] + x.shape
    for index, direction in enumerate(directions):
        require_shape(direction, shape, f"directions_{index}")
    return shape


def _higher_gradient(call: Forward) -> Gradients:
    """A derivative is symmetric in its directions, and the arriving gradient is one more."""
    directions = [I(index) for index in range(1, len(call.inputs))]
    others = [directions, *[[other for other in directions if other != own] for own in directions]]
    return [Node("DetHigherGradient", I(0), *kept, GO(0)) for kept in others]


def _higher_stack(call: Stack) -> list[Lazy] | None:
    return None if call.stacked[0] else call.again({k: call.whole(k) for k in range(1, len(call.inputs))})


def _higher_lanes(call: Site) -> list[Lane]:
    return broadcast_lanes([x.shape for x in call.inputs], call.outputs[0].shape)[:-2]


def _higher_samples(draw: Draw) -> Sample:
    (x,) = _samples(draw).inputs
    x[..., : draw.integer(0, 3)] = 1
    return Sample(x, *draw.floats((draw.integer(1, 2), *draw.shape(0, 1), *x.shape)))


@op(
    "DetHigherGradient(X, directions...) -> dX",
    shape=_higher_shape,
    flops=lambda x, *moves: 4 ** len(moves) * len(moves) * moves[0].size * x.shape[-1],
    work=lambda x, *moves: (
        4 ** len(moves) * len(moves) * (moves[0].size * (128 * x.shape[-1] + 32_768) + 4 * WORK_PER_CALL)
    ),
    scratch=lambda x, *moves: (128 << len(moves)) * min(moves[0].size, _ELEMENTS_AT_ONCE + _stack_size(x, moves[0])),
    gradient=_higher_gradient,
    batch=Batching(_higher_stack, _higher_lanes),
    gradient_of="DetGradient",
    samples=_higher_samples,
    large=lambda draw: Sample(*draw.floats((2, 64, 32, 32), -0.4, 0.4)),
)
def det_higher_gradient(x: Array, *directions: Array) -> Array:
    """The derivative of the matrix of cofactors of X, taken once along each direction. X may be singular.

    directions: Tensors of one shape: that of X, after any further axes.
    dX: The gradient in X of Det's derivative along those directions.
    """
    size, shape = x.shape[-1], directions[0].shape
    if len(directions) >= size:
        return np.zeros(shape, x.dtype)
    matrices = x.reshape(-1, size, size)
    moves = [direction.reshape(-1, *matrices.shape) for direction in directions]
    dx = np.empty(moves[0].shape, x.dtype)
    for part in _parts(len(matrices), _stack_size(x, directions[0])):
        finite = np.isfinite(matrices[part]).all((1, 2), keepdims=True)
        some = [move[:, part] for move in moves]
        change = _change_of_cofactors(np.where(finite, matrices[part], 0).astype(FLOAT64), some)
        moving = np.all([move.any((2, 3), keepdims=True) for move in some], axis=0)
        dx[:, part] = np.where(moving, np.where(finite, change, np.nan), 0)
    return dx.reshape(shape)


def _stack_size(x: Tensor, direction: Tensor) -> int:
    """The elements that a direction has for each matrix."""
    return math.prod(direction.shape[: -x.ndim]) * x.shape[-1] ** 2


def _change_of_cofactors(matrices: Array, directions: Sequence[Array]) -> Array:
    """A derivative of a determinant is affine in each singular value, so the smallest need not be inverted.

    Those are moved to plus and to minus the next one, the pivot, and the results are interpolated. Powers of the pivot
    cancel throughout, so it may be 0 too.
    """
    left, values, right = np.linalg.svd(matrices)
    order = len(directions)
    pivot = values[:, -order - 1, None]
    ratios = np.where(values > pivot, pivot / values, 1)
    fractions = np.where(pivot > 0, values[:, -order:] / pivot, 0)
    turned = [left.mT @ direction @ right.mT for direction in directions]
    total = np.zeros(turned[0].shape)
    for signs in itertools.product((1, -1), repeat=order):
        ratios[:, -order:] = signs
        weight = ((fractions + signs) / 2).prod(1)
        total += weight[:, None, None] * _change_of_adjugate(ratios[:, :, None], turned)
    scale = np.sign(np.linalg.det(left @ right)) * reduce_prod(values[:, : -order - 1], (1,)).ravel()
    return np.asarray(left @ total.mT @ right * scale[:, None, None])


def _change_of_adjugate(reciprocals: Array, directions: Sequence[Array]) -> Array:
    """For a diagonal M, the derivative of adj M along all directions, over det M. It follows from M adj M = det M."""
    identity = np.eye(reciprocals.shape[1])
    by_subset = [reciprocals * identity]
    for subset in range(1, 1 << len(directions)):
        checkpoint()
        terms = [move @ by_subset[subset ^ 1 << k] for k, move in enumerate(directions) if subset >> k & 1]
        determinant = np.trace(terms[0], axis1=-2, axis2=-1)[..., None, None]
        by_subset.append(reciprocals * (determinant * identity - sum(terms)))
    return np.asarray(by_subset[-1])
