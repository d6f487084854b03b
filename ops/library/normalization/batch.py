"""BatchNormalization, with given statistics or those of the batch."""

from typing import Any

import numpy as np

from ops import Draw, Expression, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.adjoints import filled
from ops.library.normalization.standardizing import Standardizing, calls_of_gradient, widest
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes
from opserve.dtypes import FLOAT64, FLOATS

_COMMON: dict[str, Any] = {
    "types": {"T1": FLOATS, "T2": FLOATS},
    "flops": lambda x, *_, training_mode: (8 if training_mode else 2) * x.size,
}


def _batch_axes(x: Symbol) -> Axes:
    return (0, *range(2, x.ndim))


def _channels(x: Spec, **per_channel: Spec | None) -> Shape:
    require(x.ndim, "X", "needs X to have at least one axis.")
    channels = x.shape[1:2] or (1,)
    for name, tensor in per_channel.items():
        if tensor is not None:
            require_shape(tensor, channels, name)
    return channels


def _shapes(
    x: Spec, scale: Spec, bias: Spec, mean: Spec, variance: Spec, *, training_mode: bool, output_count: int
) -> list[Shape]:
    channels = _channels(x, scale=scale, B=bias, input_mean=mean, input_var=variance)
    require(training_mode or output_count == 1, "num_outputs", "gives running statistics only in training_mode.")
    return [x.shape, channels, channels]


def _lined_up(x: Symbol) -> Shape:
    """The shape in which a vector broadcasts along the channels of `x`."""
    return kept_shape(x.shape, _batch_axes(x))


def _wide(vector: Lazy) -> Lazy:
    return Node("Cast", vector, to=FLOAT64)


def _inverse_deviation(variance: Lazy, epsilon: float) -> Lazy:
    return 1 / Node("Sqrt", _wide(variance) + epsilon)


def _times_factor(x: Lazy, like: Symbol, scale: Symbol, variance: Symbol, epsilon: float) -> Lazy:
    factor = _wide(scale) * _inverse_deviation(variance, epsilon)
    return x * reshaped(
        Node("Cast", factor, to=np.result_type(like.dtype, scale.dtype, variance.dtype)), _lined_up(like)
    )


def _samples(draw: Draw) -> Sample:
    shape, training = draw.shape(1), draw.flag()
    channels, shift = shape[1:2] or (1,), draw.choice(0, 0, 8)
    scale, bias, mean = draw.floats((3, *channels))
    return Sample(
        *(draw.floats(shape) + shift, scale, bias, mean + shift, draw.floats(channels, 0.5, 2)),
        epsilon=draw.choice(1e-2, 0.5),
        momentum=draw.number(0, 1),
        training_mode=training,
        output_count=draw.integer(1, 3) if training else 1,
    )


_CALLS: dict[str, Any] = {
    "example": Sample([[1.0, 20.0], [3.0, 40.0]], [1.0, 2.0], [0.0, 5.0], [2.0, 30.0], [1.0, 100.0]),
    "samples": _samples,
    "large": lambda draw: Sample(draw.floats((4, 64, 56, 56)), *draw.floats((3, 64)), draw.floats((64,), 0.5, 2)),
}


@composite(
    "BatchNormalization(X, scale: T1, B: T1, input_mean: T2, input_var: T2) -> Y, running_mean?: T2, running_var?: T2",
    onnx=True,
    params=["scale", "B", "input_mean", "input_var"],
    shape=_shapes,
    **_CALLS,
    **_COMMON,
)
def batch_normalization(
    x: Symbol,
    scale: Symbol,
    bias: Symbol,
    mean: Symbol,
    variance: Symbol,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> list[Lazy]:
    """(X − mean) / √(variance + epsilon) · scale + B, with a mean and a variance for each channel.

    X: A tensor of shape [N, C, ...]. A vector has one channel.
    scale: A factor for each channel.
    B: A term for each channel.
    input_mean: The mean to use, or in training the running mean so far.
    input_var: The variance to use, or in training the running variance so far.
    running_mean: In training, input_mean moved towards the mean of this batch.
    running_var: In training, input_var moved towards the variance of this batch, which divides by the full count.
    epsilon: Added to the variance.
    momentum: The share of the old running statistics in the new ones.
    training_mode: Whether to normalize by the statistics of this batch.
    """
    wide, *vectors = widest(x, scale, bias, mean)
    factor, term, centre = (reshaped(vector, _lined_up(x)) for vector in vectors)
    if not training_mode:
        return [_times_factor(wide - centre, x, scale, variance, epsilon) + term]
    rows = Standardizing(wide, _batch_axes(x), epsilon)
    pairs = ((mean, rows.mean), (variance, rows.variance))
    running = [_wide(old) * momentum + reshaped(new, old.shape) * (1 - momentum) for old, new in pairs]
    return [rows.normalized(factor, term), *running]


_GRADIENT_DOCS = """

scale: The factor of each channel.
input_mean: The mean that was given.
input_var: The variance that was given.
dRunningMean: The gradient that arrives at running_mean.
dRunningVar: The gradient that arrives at running_var.
dScale: The gradient with respect to scale.
dMean: The gradient with respect to input_mean, through Y.
dVar: The gradient with respect to input_var, through Y.
epsilon: What was added to the variance.
momentum: The share of the old running statistics in the new ones.
training_mode: Whether the statistics were those of the batch.
"""


def _training_shape(x: Spec, scale: Spec, dy: Spec, d_mean: Spec | None, d_variance: Spec | None) -> Shape:
    _channels(x, scale=scale, dRunningMean=d_mean, dRunningVar=d_variance)
    require_shape(dy, x.shape, "dY")
    return x.shape


def _arguments(names: str, *attributes: str) -> dict[str, Any]:
    """The calls of a gradient op that takes these of the forward op's inputs and of the gradients that arrive."""

    def arguments(draw: Draw, forward: Sample) -> Sample:
        x, scale, _, mean, variance = forward.inputs
        given = {"X": x, "scale": scale, "mean": mean, "variance": variance, "dY": draw.floats(x.shape)}
        running = draw.floats(((forward.output_count or 1) - 1, *scale.shape)) if "momentum" in attributes else ()
        attrs = {name: value for name, value in forward.attrs.items() if name in ("epsilon", *attributes)}
        return Sample(*[given[name] for name in names.split()], *running, **attrs)

    return {"gradient_of": "BatchNormalization", **calls_of_gradient(_CALLS, arguments)}


@composite(
    "BatchNormalizationGradient(X, scale: T1, dY, dRunningMean?: T2, dRunningVar?: T2) -> dX",
    doc="The gradient of BatchNormalization with respect to X, in training." + _GRADIENT_DOCS,
    types=_COMMON["types"],
    shape=_training_shape,
    flops=12,
    **_arguments("X scale dY", "momentum"),
)
def batch_normalization_gradient(
    x: Symbol,
    scale: Symbol,
    dy: Symbol,
    d_mean: Symbol | None,
    d_variance: Symbol | None,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Lazy:
    wide, factor, arriving = widest(x, scale, dy)
    of_statistics = [d and reshaped(_wide(d), _lined_up(x)) * (1 - momentum) for d in (d_mean, d_variance)]
    rows = Standardizing(wide, _batch_axes(x), epsilon)
    return rows.input_gradient(reshaped(factor, _lined_up(x)), arriving, *of_statistics)


@composite(
    "BatchNormalizationGradientInference(dY, scale: T1, input_var: T2) -> dX",
    doc="The gradient of BatchNormalization with respect to X, when the statistics are given." + _GRADIENT_DOCS,
    types=_COMMON["types"],
    shape=lambda dy, scale, variance: _channels(dy, scale=scale, input_var=variance) and dy.shape,
    **_arguments("dY scale variance"),
)
def batch_normalization_gradient_inference(
    dy: Symbol, scale: Symbol, variance: Symbol, *, epsilon: float = 1e-5
) -> Lazy:
    return _times_factor(widest(dy, scale, variance)[0], dy, scale, variance, epsilon)


def _parameter_shapes(x: Spec, scale: Spec, mean: Spec, variance: Spec, dy: Spec) -> list[Shape]:
    require_shape(dy, x.shape, "dY")
    return [_channels(x, scale=scale, input_mean=mean, input_var=variance)] * 4


@composite(
    "BatchNormalizationGradientParameters(X, scale: T1, input_mean: T2, input_var: T2, dY)"
    " -> dScale: T1, dB: T1, dMean: T2, dVar: T2",
    doc="The gradients of BatchNormalization with respect to its four vectors." + _GRADIENT_DOCS,
    shape=_parameter_shapes,
    **_arguments("X scale mean variance dY", "training_mode"),
    **_COMMON,
)
def batch_normalization_gradient_parameters(
    x: Symbol,
    scale: Symbol,
    mean: Symbol,
    variance: Symbol,
    dy: Symbol,
    *,
    epsilon: float = 1e-5,
    training_mode: bool = False,
) -> list[Expression]:
    wide, _, centre, arriving = widest(x, scale, mean, dy)

    def summed(terms: Lazy) -> Lazy:
        return reshaped(Node("BroadcastGradient", terms, shape=_lined_up(x)), scale.shape)

    d_bias = summed(arriving)
    if training_mode:
        d_scale = Standardizing(wide, _batch_axes(x), epsilon).scale_gradient(arriving, _lined_up(x))
        return [reshaped(d_scale, scale.shape), d_bias, *[filled(Spec(mean.dtype, mean.shape), 0)] * 2]
    inverse = _inverse_deviation(variance, epsilon)
    d_scale, factor = (
        _wide(summed(arriving * (wide - reshaped(centre, _lined_up(x))))) * inverse,
        _wide(scale) * inverse,
    )
    return [d_scale, d_bias, -_wide(d_bias) * factor, -0.5 * d_scale * factor * inverse]
