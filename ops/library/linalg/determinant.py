"""Det, whose gradient exists for singular matrices too."""

import contextlib
import math

import numpy as np

from ops import GO, Array, Draw, I, Node, Sample, Shape, Spec, checkpoint, op, require
from ops.core.spec import require_shape
from ops.library.reduction.products import reduce_prod_gradient
from opserve.dtypes import FLOAT64

# Bounds the time between two checkpoints when there are many small matrices.
_ELEMENTS_AT_ONCE = 1 << 16
# A smaller determinant may have lost digits to underflow.
_TINY = 1e-290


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


@op(
    "Det(X) -> Y",
    onnx=True,
    shape=_batch_shape,
    flops=lambda x: 2 * x.size * x.shape[-1] // 3,
    work=lambda x: x.size * (8 * x.shape[-1] + 2048) + 262_144 * math.prod(x.shape[:-2]),
    scratch=lambda x: 32 * x.size + 32 * math.prod(x.shape[:-2]),
    gradient=Node("DetGradient", I(0), GO(0)),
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


@op(
    "DetGradient(X, dY) -> dX",
    shape=_gradient_shape,
    flops=lambda x, dy: 3 * x.size * x.shape[-1],
    work=lambda x, dy: x.size * (128 * x.shape[-1] + 32_768) + 262_144 * dy.size,
    scratch=lambda x, dy: 128 * min(x.size, _ELEMENTS_AT_ONCE + x.shape[-1] ** 2),
    gradient_of="Det",
)
def det_gradient(x: Array, dy: Array) -> Array:
    """dY times the matrix of cofactors of X, which need not have an inverse.

    A cofactor is NaN if its minor holds NaN or an infinity.
    """
    size = x.shape[-1]
    matrices, factors = x.reshape(-1, size, size), dy.reshape(-1, 1, 1)
    dx = np.empty(matrices.shape, x.dtype)
    step = max(1, _ELEMENTS_AT_ONCE // size**2)
    for start in range(0, len(matrices), step):
        checkpoint()
        part = slice(start, start + step)
        np.multiply(_cofactors(matrices[part].astype(FLOAT64, copy=False)), factors[part], out=dx[part])
    return dx.reshape(x.shape)
