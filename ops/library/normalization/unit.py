"""LpNormalization."""

from typing import Any, Literal

from ops import GO, Draw, I, Node, Sample, Shape, Spec, Values, rowwise
from ops.core.spec import checked_axis, require_shape
from ops.library.reduction.norms import through_unit_vector, unit_vector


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
}


@rowwise(
    "LpNormalization(input) -> output",
    onnx=True,
    gradient=Node("LpNormalizationGradient", I(0), GO(0)),
    example=[3.0, 4.0],
    samples=_samples,
    large=lambda draw: Sample(draw.floats((2048, 384))),
    **_COMMON,
)
def lp_normalization(x: Values, *, axis: int = -1, p: Literal[1, 2] = 2) -> Values:
    """x divided by its norm along an axis. Where the norm is 0, so are the result and its gradient.

    axis: The axis of the vectors.
    p: 1 for the sum of magnitudes, or 2 for the Euclidean norm.
    """
    return unit_vector(x, axes=(axis,), p=p)


@rowwise("LpNormalizationGradient(X, dY) -> dX", gradient_of="LpNormalization", **_COMMON)
def lp_normalization_gradient(x: Values, dy: Values, *, axis: int = -1, p: Literal[1, 2] = 2) -> Values:
    """The gradient of LpNormalization.

    axis: The axis of the vectors.
    p: The order of the norm.
    """
    return through_unit_vector(dy, x, axes=(axis,), p=p)
