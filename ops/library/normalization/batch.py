"""BatchNormalization, with given statistics or those of the batch."""

from typing import Any

import numpy as np

from ops import GO, Array, Draw, Forward, Gradients, I, Node, Sample, Shape, Spec, Tensor, op, require
from ops.core.spec import require_shape
from ops.library.normalization.moments import Moments, affine, input_gradient, moments_of, normalized, plane_sums
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes
from opserve.dtypes import FLOAT64, FLOATS

_COMMON: dict[str, Any] = {
    "types": {"T1": FLOATS, "T2": FLOATS},
    "flops": lambda x, *_, training_mode: (8 if training_mode else 2) * x.size,
    "work": lambda x, *_, training_mode: (4096 if training_mode else 256) * x.size,
    "scratch": lambda x, scale, *rest, training_mode: (
        (6 if training_mode else 4) * x.size * max(t.dtype.itemsize for t in (x, scale, *rest) if t is not None)
        + 128 * scale.size
    ),
}


def _batch_axes(x: Tensor) -> Axes:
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


def _per_channel(x: Array, *vectors: Array) -> list[Array]:
    shape = kept_shape(x.shape, _batch_axes(x))
    return [vector.astype(FLOAT64).reshape(shape) for vector in vectors]


def _widest(x: Array, *others: Array) -> Array:
    return x.astype(np.result_type(x, *others), copy=False)


def _given_moments(x: Array, mean: Array, variance: Array, epsilon: float) -> Moments:
    mean, variance = _per_channel(x, mean, variance)
    factor = (variance + epsilon) ** -0.5
    if np.abs(mean * factor).max() <= 4:
        return Moments(x, mean, factor, mean, variance, factor)
    # A mean that is large beside the deviation must come off before anything is rounded.
    return Moments(x - mean.astype(x.dtype), np.zeros(mean.shape), factor, mean, variance, factor)


def _gradient(forward: Forward) -> Gradients:
    running = [GO(index) if flows else None for index, flows in enumerate([*forward.flowing, False, False][:3])][1:]
    parameters = Node("BatchNormalizationGradientParameters", I(0), I(1), I(3), I(4), GO(0))
    gradients: Gradients
    if forward.attrs["training_mode"]:
        dx = Node("BatchNormalizationGradient", I(0), I(1), GO(0), *running)
        kept = [wire and Node("Mul", wire, forward.attrs["momentum"]) for wire in running]
        gradients = [dx, parameters, parameters.output(1), *kept]
    else:
        dx = Node("BatchNormalizationGradientInference", GO(0), I(1), I(4))
        gradients = [dx, *map(parameters.output, range(4))]
    return gradients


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


@op(
    "BatchNormalization(X, scale: T1, B: T1, input_mean: T2, input_var: T2) -> Y, running_mean?: T2, running_var?: T2",
    onnx=True,
    params=["scale", "B", "input_mean", "input_var"],
    shape=_shapes,
    gradient=_gradient,
    example=Sample([[1.0, 20.0], [3.0, 40.0]], [1.0, 2.0], [0.0, 5.0], [2.0, 30.0], [1.0, 100.0]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((4, 64, 56, 56)), *draw.floats((3, 64)), draw.floats((64,), 0.5, 2)),
    **_COMMON,
)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> list[Array]:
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
    x = _widest(x, scale, mean)
    if not training_mode:
        return [normalized(_given_moments(x, mean, variance, epsilon), *_per_channel(x, scale, bias))]
    moments = moments_of(x, _batch_axes(x), epsilon)
    pairs = ((mean, moments.mean), (variance, moments.variance))
    running = [old.astype(FLOAT64) * momentum + new.reshape(-1) * (1 - momentum) for old, new in pairs]
    return [normalized(moments, *_per_channel(x, scale, bias)), *running]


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


@op(
    "BatchNormalizationGradient(X, scale: T1, dY, dRunningMean?: T2, dRunningVar?: T2) -> dX",
    doc="The gradient of BatchNormalization with respect to X, in training." + _GRADIENT_DOCS,
    types=_COMMON["types"],
    shape=_training_shape,
    flops=12,
    work=lambda x, *_: 4096 * x.size,
    scratch=lambda *inputs: _COMMON["scratch"](*inputs, training_mode=True),
    gradient_of="BatchNormalization",
)
def batch_normalization_gradient(
    x: Array,
    scale: Array,
    dy: Array,
    d_mean: Array | None,
    d_variance: Array | None,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Array:
    x, axes = _widest(x, scale), _batch_axes(x)
    d_mean, d_variance = (d if d is None else _per_channel(x, d)[0] * (1 - momentum) for d in (d_mean, d_variance))
    scale = scale.reshape(kept_shape(x.shape, axes))
    moments, dy = moments_of(x, axes, epsilon), _widest(dy, x)
    return input_gradient(moments, axes, scale, dy, True, d_mean, d_variance, plane_sums(moments, dy, axes))


@op(
    "BatchNormalizationGradientInference(dY, scale: T1, input_var: T2) -> dX",
    doc="The gradient of BatchNormalization with respect to X, when the statistics are given." + _GRADIENT_DOCS,
    types=_COMMON["types"],
    shape=lambda dy, scale, variance: _channels(dy, scale=scale, input_var=variance) and dy.shape,
    scratch=lambda dy, scale, variance: dy.nbytes + 64 * scale.size,
    gradient_of="BatchNormalization",
)
def batch_normalization_gradient_inference(dy: Array, scale: Array, variance: Array, *, epsilon: float = 1e-5) -> Array:
    scale, variance = _per_channel(dy, scale, variance)
    return affine(dy, scale / np.sqrt(variance + epsilon), None)


def _parameter_shapes(x: Spec, scale: Spec, mean: Spec, variance: Spec, dy: Spec) -> list[Shape]:
    require_shape(dy, x.shape, "dY")
    return [_channels(x, scale=scale, input_mean=mean, input_var=variance)] * 4


@op(
    "BatchNormalizationGradientParameters(X, scale: T1, input_mean: T2, input_var: T2, dY)"
    " -> dScale: T1, dB: T1, dMean: T2, dVar: T2",
    doc="The gradients of BatchNormalization with respect to its four vectors." + _GRADIENT_DOCS,
    shape=_parameter_shapes,
    gradient_of="BatchNormalization",
    **_COMMON,
)
def batch_normalization_gradient_parameters(
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    dy: Array,
    *,
    epsilon: float = 1e-5,
    training_mode: bool = False,
) -> list[Array]:
    x, axes = _widest(x, scale, mean), _batch_axes(x)
    moments = moments_of(x, axes, epsilon) if training_mode else _given_moments(x, mean, variance, epsilon)
    d_scale, d_bias = plane_sums(moments, _widest(dy, x), axes).parameter_gradients(moments, moments.mean.shape)
    if training_mode:
        return [d_scale, d_bias, *np.zeros((2, len(scale)))]
    inverse = moments.inverse_deviation.reshape(-1)
    return [d_scale, d_bias, -d_bias * scale * inverse, -0.5 * d_scale * scale * inverse * inverse]
