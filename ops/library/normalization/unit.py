"""LpNormalization."""

from typing import Any, Literal

import numpy as np

from ops import GO, Array, Draw, I, Node, Sample, Shape, Spec, op
from ops.core.spec import checked_axis, require_shape
from ops.library.reduction.norms import measure
from ops.library.reduction.stretching import stretch
from ops.runtime.summation import wide_sum


def _shape(x: Spec, dy: Spec | None = None, *, axis: int) -> Shape:
    checked_axis(axis, x.ndim)
    if dy is not None:
        require_shape(dy, x.shape, "dY")
    return x.shape


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1)
    return Sample(draw.floats(shape), axis=draw.axis(len(shape)), p=draw.integer(1, 2))


_COMMON: dict[str, Any] = {
    "shape": _shape,
    "flops": 3,
    "work": lambda x, *_: 4096 * x.size,
    "scratch": lambda x, *_, axis: 6 * x.nbytes + 64 * x.size // max(x.shape[axis], 1),
}


@op(
    "LpNormalization(input) -> output",
    onnx=True,
    gradient=Node("LpNormalizationGradient", I(0), GO(0)),
    example=[3.0, 4.0],
    samples=_samples,
    large=lambda draw: Sample(draw.floats((2048, 384))),
    **_COMMON,
)
def lp_normalization(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    """x divided by its norm along an axis. Where the norm is 0, so are the result and its gradient.

    axis: The axis of the vectors.
    p: 1 for the sum of magnitudes, or 2 for the Euclidean norm.
    """
    values, norm, _ = measure(x, (axis % x.ndim,), p)
    norm[norm == 0] = np.inf
    return stretch(np.divide, values, norm)


@op("LpNormalizationGradient(X, dY) -> dX", gradient_of="LpNormalization", **_COMMON)
def lp_normalization_gradient(x: Array, dy: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    """The gradient of LpNormalization.

    axis: The axis of the vectors.
    p: The order of the norm.
    """
    axes = (axis % x.ndim,)
    values, norm, unit = measure(x, axes, p)
    norm[norm == 0] = np.inf
    y = stretch(np.divide, values, norm)
    along = wide_sum(y, axes, dy)
    dx = y if p == 2 else np.sign(values)
    stretch(np.multiply, dx, along, dx)
    np.subtract(dy, dx, out=dx)
    stretch(np.divide, dx, norm, dx)
    if isinstance(unit, np.ndarray):
        dx /= unit.astype(x.dtype)
    return dx
