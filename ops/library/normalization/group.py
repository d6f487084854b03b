"""GroupNormalization, and InstanceNormalization as its case with groups of one channel."""

from typing import Any

from ops import GO, Array, Draw, Forward, Gradients, I, Node, Sample, Shape, Spec, op, require
from ops.core.spec import require_shape
from ops.library.normalization.layer import StashType
from ops.library.normalization.moments import input_gradient, moments_of, normalized, plane_sums
from ops.runtime.summation import Axes

_COSTS: dict[str, Any] = {
    "flops": 8,
    "work": lambda x, *_: 4096 * x.size,
    "scratch": lambda x, *_: 6 * x.nbytes + 160 * x.shape[0] * x.shape[1] + 16 * x.shape[1],
}


def _checked(x: Spec, at: str, groups: int | None, **per_channel: Spec) -> Shape:
    require(x.ndim >= 2, at, f"needs {at} to have a batch axis and a channel axis, but it has rank {x.ndim}.")
    if groups is not None:
        fits = groups > 0 and x.shape[1] % groups == 0
        require(fits, "num_groups", f"needs a positive num_groups that divides the {x.shape[1]} channels.")
    for name, tensor in per_channel.items():
        require_shape(tensor, x.shape[1:2], name)
    return x.shape


def _grouped(x: Array, groups: int) -> Array:
    """A view with the channel axis split in two."""
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])


def _per_channel(vector: Array, grouped: Array) -> Array:
    return vector.reshape(grouped.shape[1:3] + (1,) * (grouped.ndim - 3))


def _within_group(grouped: Array) -> Axes:
    return tuple(range(2, grouped.ndim))


def _gradient(forward: Forward) -> Gradients:
    groups = forward.attrs.get("num_groups") or forward.inputs[0].shape[1] or 1
    node = Node("GroupNormalizationGradient", I(0), I(1), GO(0), num_groups=groups)
    return [node, node.output(1), node.output(2)]


def _samples(draw: Draw, **attrs: int) -> Sample:
    channels = attrs.get("num_groups", 1) * draw.size()
    x = draw.floats((draw.size(), channels, *draw.shape(0, 2))) + draw.choice(0, 0, 5)
    scale, bias = draw.floats((2, channels))
    return Sample(x, scale, bias, output_count=None, epsilon=draw.choice(1e-2, 0.5), **attrs)


def _large(draw: Draw, **attrs: int) -> Sample:
    return Sample(draw.floats((4, 64, 64, 64)), draw.floats((64,)), draw.floats((64,)), output_count=None, **attrs)


@op(
    "GroupNormalization(X, scale, bias) -> Y",
    onnx=True,
    params=["scale", "bias"],
    shape=lambda x, scale, bias, *, num_groups: _checked(x, "X", num_groups, scale=scale, bias=bias),
    gradient=_gradient,
    example=Sample([[[1.0, 2.0, 6.0], [10.0, 30.0, 80.0]]], [1.0, 2.0], [0.0, 5.0], num_groups=2),
    samples=lambda draw: _samples(draw, num_groups=draw.integer(1, 3)),
    large=lambda draw: _large(draw, num_groups=32),
    **_COSTS,
)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Array:
    """(X − mean) / √(variance + epsilon) · scale + bias, with statistics for each sample and group of channels.

    X: A tensor of shape [N, C, ...].
    scale: A factor for each channel.
    bias: A term for each channel.
    num_groups: How many runs of equal length the channels are cut into.
    epsilon: Added to the variance.
    stash_type: Has no effect: the arithmetic is in float32, or in float64 if the input is.
    """
    grouped = _grouped(x, num_groups)
    moments = moments_of(grouped, _within_group(grouped), epsilon)
    return normalized(moments, _per_channel(scale, grouped), _per_channel(bias, grouped)).reshape(x.shape)


@op(
    "InstanceNormalization(input, scale, B) -> output",
    onnx=True,
    params=["scale", "B"],
    shape=lambda x, scale, bias: _checked(x, "input", None, scale=scale, B=bias),
    gradient=_gradient,
    example=Sample([[[1.0, 2.0, 6.0], [10.0, 30.0, 80.0]]], [1.0, 2.0], [0.0, 5.0]),
    samples=_samples,
    large=_large,
    **_COSTS,
)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    """(x − mean) / √(variance + epsilon) · scale + B, with statistics for each sample and channel.

    input: A tensor of shape [N, C, ...].
    scale: A factor for each channel.
    B: A term for each channel.
    epsilon: Added to the variance.
    """
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def _gradient_shapes(x: Spec, scale: Spec, dy: Spec, *, num_groups: int) -> list[Shape]:
    require_shape(dy, x.shape, "dY")
    return [_checked(x, "X", num_groups, scale=scale), scale.shape, scale.shape]


@op(
    "GroupNormalizationGradient(X, scale, dY) -> dX, dScale, dBias",
    shape=_gradient_shapes,
    gradient_of="GroupNormalization",
    **_COSTS,
)
def group_normalization_gradient(
    x: Array, scale: Array, dy: Array, *, num_groups: int, epsilon: float = 1e-5
) -> list[Array]:
    """The gradients of GroupNormalization, which all come from the same sums.

    scale: The factor of each channel.
    dScale: The gradient with respect to scale.
    dBias: The gradient with respect to bias.
    num_groups: The number of groups. For InstanceNormalization it is the number of channels.
    epsilon: What was added to the variance.
    """
    grouped, dy = _grouped(x, num_groups), _grouped(dy, num_groups)
    axes, scale = _within_group(grouped), _per_channel(scale, grouped)
    moments = moments_of(grouped, axes, epsilon)
    sums = plane_sums(moments, dy, axes[1:])
    dx = input_gradient(moments, axes, scale, dy, sums=sums)
    return [dx.reshape(x.shape), *sums.parameter_gradients(moments, scale.shape)]
