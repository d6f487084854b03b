"""Normalization over the trailing axes: LayerNormalization and RMSNormalization."""

from typing import Any, Literal

from ops import Draw, Lazy, Sample, Shape, Spec, Symbol, composite
from ops.core.spec import checked_axis, require_broadcasts_to, require_shape
from ops.library.normalization.standardizing import Standardizing, calls_of_gradient, widest, with_dy
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes
from opserve.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS

# ONNX's numbers for float32, float16, float64 and bfloat16.
StashType = Literal[1, 10, 11, 16]


def _trailing(x: Spec | Symbol, axis: int) -> Axes:
    return tuple(range(checked_axis(axis, x.ndim), x.ndim))


def _layer_shapes(x: Spec, scale: Spec, bias: Spec | None, *, axis: int) -> list[Shape]:
    statistics = kept_shape(x.shape, _trailing(x, axis))
    require_broadcasts_to(scale.shape, x.shape, "Scale")
    if bias is not None:
        require_broadcasts_to(bias.shape, x.shape, "B")
    return [x.shape, statistics, statistics]


def _samples(draw: Draw, layer: bool) -> Sample:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    x = draw.floats(shape) + draw.choice(0, 0, 5)
    scale, bias = (draw.floats(draw.broadcastable(draw.choice(shape, shape[axis:]))) for _ in range(2))
    epsilon = draw.choice(1e-2, 0.5)
    if layer:
        return Sample(x, scale, draw.choice(bias, None), axis=axis, epsilon=epsilon, output_count=draw.integer(1, 3))
    return Sample(x, scale, axis=axis, epsilon=epsilon)


_LAYER_CALLS: dict[str, Any] = {
    "example": Sample([[1.0, 2.0, 6.0]], [1.0, 1.0, 2.0], [0.0, 0.0, 10.0]),
    "samples": lambda draw: _samples(draw, layer=True),
    "large": lambda draw: Sample(draw.floats((8, 256, 384)), draw.floats((384,)), draw.floats((384,))),
}
_RMS_CALLS: dict[str, Any] = {
    "example": Sample([[3.0, 4.0]], [1.0, 2.0]),
    "samples": lambda draw: _samples(draw, layer=False),
    "large": lambda draw: Sample(draw.floats((8, 256, 384)), draw.floats((384,))),
}


def _with_statistics(draw: Draw, forward: Sample) -> Sample:
    call, x = with_dy(draw, forward), forward.inputs[0]
    kept = kept_shape(x.shape, _trailing(x, forward.attrs.get("axis", -1)))
    return call.with_inputs([*call.inputs, *draw.floats(((forward.output_count or 1) - 1, *kept))])


@composite(
    "LayerNormalization(X, Scale, B?) -> Y, Mean?: U, InvStdDev?: U",
    types={"U": {FLOAT32, BFLOAT16, FLOAT64}},
    onnx=True,
    params=["Scale", "B"],
    shape=_layer_shapes,
    dtype=lambda *_, stash_type: {11: FLOAT64, 16: BFLOAT16}.get(stash_type, FLOAT32),
    **_LAYER_CALLS,
    flops=8,
)
def layer_normalization(
    x: Symbol, scale: Symbol, bias: Symbol | None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> list[Lazy]:
    """(X − mean) / √(variance + epsilon) · Scale + B, with the statistics taken over the trailing axes.

    The variance stays accurate however large the mean is.

    Scale: A factor that broadcasts to X.
    B: A term that broadcasts to X.
    Mean: The mean, with length 1 along the normalized axes.
    InvStdDev: 1 / √(variance + epsilon), shaped like Mean.
    axis: The first of the normalized axes.
    epsilon: Added to the variance.
    stash_type: ONNX's number for the dtype of Mean and InvStdDev: 11 for float64, 16 for bfloat16, and otherwise
        float32. It never lowers the precision of the arithmetic.
    """
    rows = Standardizing(x, _trailing(x, axis), epsilon)
    return [rows.normalized(scale, bias), rows.mean, rows.inverse_deviation]


def _gradient_shape(x: Spec, scale: Spec, dy: Spec, *statistics: Spec | None, axis: int, at: str = "Scale") -> Shape:
    kept = kept_shape(x.shape, _trailing(x, axis))
    require_broadcasts_to(scale.shape, x.shape, at)
    require_shape(dy, x.shape, "dY")
    for name, tensor in zip(("dMean", "dInvStdDev"), statistics, strict=False):
        if tensor is not None:
            require_shape(tensor, kept, name)
    return x.shape


_GRADIENT_DOCS = """

Scale: The factor that was applied.
scale: The factor that was applied.
dScale: The gradient with respect to the factor.
dMean: The gradient that arrives at Mean.
dInvStdDev: The gradient that arrives at InvStdDev.
axis: The first of the normalized axes.
epsilon: What was added under the square root.
"""


@composite(
    "LayerNormalizationGradient(X, Scale, dY, dMean?: U, dInvStdDev?: U) -> dX",
    doc="The gradient of LayerNormalization with respect to X." + _GRADIENT_DOCS,
    types={"U": FLOATS},
    shape=lambda *inputs, axis: _gradient_shape(*inputs, axis=axis),
    gradient_of="LayerNormalization",
    **calls_of_gradient(_LAYER_CALLS, _with_statistics),
    flops=8,
)
def layer_normalization_gradient(
    x: Symbol,
    scale: Symbol,
    dy: Symbol,
    d_mean: Symbol | None,
    d_inverse: Symbol | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Lazy:
    return Standardizing(x, _trailing(x, axis), epsilon).input_gradient(scale, dy, mean=d_mean, inverse=d_inverse)


@composite(
    "LayerNormalizationGradientScale(X, Scale, dY) -> dScale",
    doc="The gradient of LayerNormalization with respect to Scale." + _GRADIENT_DOCS,
    shape=lambda x, scale, dy, *, axis: _gradient_shape(x, scale, dy, axis=axis) and scale.shape,
    gradient_of="LayerNormalization",
    **calls_of_gradient(_LAYER_CALLS, with_dy),
    flops=8,
)
def layer_normalization_gradient_scale(
    x: Symbol, scale: Symbol, dy: Symbol, *, axis: int = -1, epsilon: float = 1e-5
) -> Lazy:
    return Standardizing(x, _trailing(x, axis), epsilon).scale_gradient(dy, scale.shape)


def _rms_shape(x: Spec, scale: Spec, *, axis: int) -> Shape:
    checked_axis(axis, x.ndim)
    require_broadcasts_to(scale.shape, x.shape, "scale")
    return x.shape


@composite(
    "RMSNormalization(X, scale: V) -> Y: V",
    types={"V": FLOATS},
    onnx=True,
    params=["scale"],
    shape=_rms_shape,
    **_RMS_CALLS,
    flops=8,
)
def rms_normalization(
    x: Symbol, scale: Symbol, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Lazy:
    """X / √(mean of X² + epsilon) · scale, with the mean taken over the trailing axes.

    scale: A factor that broadcasts to X. The result has its dtype.
    axis: The first of the normalized axes.
    epsilon: Added to the mean of the squares.
    stash_type: Has no effect: the arithmetic is in float32, or in float64 if an input is.
    """
    wide, factor = widest(x, scale)
    return Standardizing(wide, _trailing(x, axis), epsilon, centred=False).normalized(factor)


@composite(
    "RMSNormalizationGradient(X, scale: V, dY: V) -> dX",
    doc="The gradient of RMSNormalization with respect to X." + _GRADIENT_DOCS,
    types={"V": FLOATS},
    shape=lambda *inputs, axis: _gradient_shape(*inputs, axis=axis, at="scale"),
    gradient_of="RMSNormalization",
    **calls_of_gradient(_RMS_CALLS, with_dy),
    flops=8,
)
def rms_normalization_gradient(x: Symbol, scale: Symbol, dy: Symbol, *, axis: int = -1, epsilon: float = 1e-5) -> Lazy:
    wide, factor, arriving = widest(x, scale, dy)
    return Standardizing(wide, _trailing(x, axis), epsilon, centred=False).input_gradient(factor, arriving)


@composite(
    "RMSNormalizationGradientScale(X, scale: V, dY: V) -> dScale: V",
    doc="The gradient of RMSNormalization with respect to scale." + _GRADIENT_DOCS,
    types={"V": FLOATS},
    shape=lambda x, scale, dy, *, axis: _gradient_shape(x, scale, dy, axis=axis, at="scale") and scale.shape,
    gradient_of="RMSNormalization",
    **calls_of_gradient(_RMS_CALLS, with_dy),
    flops=8,
)
def rms_normalization_gradient_scale(
    x: Symbol, scale: Symbol, dy: Symbol, *, axis: int = -1, epsilon: float = 1e-5
) -> Lazy:
    wide, arriving = widest(x, dy)
    return Standardizing(wide, _trailing(x, axis), epsilon, centred=False).scale_gradient(arriving, scale.shape)
