"""GroupNormalization, and InstanceNormalization as its case with groups of one channel."""

from typing import Any

from ops import Draw, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.normalization.layer import StashType
from ops.library.normalization.standardizing import Standardizing, calls_of_gradient, with_dy


def _checked(x: Spec, at: str, groups: int | None, **per_channel: Spec) -> Shape:
    require(x.ndim >= 2, at, f"needs {at} to have a batch axis and a channel axis, but it has rank {x.ndim}.")
    if groups is not None:
        fits = groups > 0 and x.shape[1] % groups == 0
        require(fits, "num_groups", f"needs a positive num_groups that divides the {x.shape[1]} channels.")
    for name, tensor in per_channel.items():
        require_shape(tensor, x.shape[1:2], name)
    return x.shape


def _grouped(x: Symbol, groups: int, epsilon: float) -> tuple[Standardizing, Shape, Shape]:
    """The groups as rows, and the shapes that X and a vector then take. Larger groups split the channel axis."""
    channels = x.shape[1:2] if groups == x.shape[1] else (groups, x.shape[1] // groups)
    shape = (x.shape[0], *channels, *x.shape[2:])
    rows = Standardizing(reshaped(x, shape), tuple(range(2, len(shape))), epsilon)
    return rows, shape, (*channels, *[1] * (x.ndim - 2))


def _samples(draw: Draw, **attrs: int) -> Sample:
    channels = attrs.get("num_groups", 1) * draw.size()
    x = draw.floats((draw.size(), channels, *draw.shape(0, 2))) + draw.choice(0, 0, 5)
    scale, bias = draw.floats((2, channels))
    return Sample(x, scale, bias, output_count=None, epsilon=draw.choice(1e-2, 0.5), **attrs)


def _large(draw: Draw, **attrs: int) -> Sample:
    return Sample(draw.floats((4, 64, 64, 64)), draw.floats((64,)), draw.floats((64,)), output_count=None, **attrs)


_CALLS: dict[str, Any] = {
    "example": Sample([[[1.0, 2.0, 6.0], [10.0, 30.0, 80.0]]], [1.0, 2.0], [0.0, 5.0], num_groups=2),
    "samples": lambda draw: _samples(draw, num_groups=draw.integer(1, 3)),
    "large": lambda draw: _large(draw, num_groups=32),
}


@composite(
    "GroupNormalization(X, scale, bias) -> Y",
    onnx=True,
    params=["scale", "bias"],
    shape=lambda x, scale, bias, *, num_groups: _checked(x, "X", num_groups, scale=scale, bias=bias),
    **_CALLS,
    flops=8,
)
def group_normalization(
    x: Symbol, scale: Symbol, bias: Symbol, *, num_groups: int, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Lazy:
    """(X − mean) / √(variance + epsilon) · scale + bias, with statistics for each sample and group of channels.

    X: A tensor of shape [N, C, ...].
    scale: A factor for each channel.
    bias: A term for each channel.
    num_groups: How many runs of equal length the channels are cut into.
    epsilon: Added to the variance.
    stash_type: Has no effect: the arithmetic is in float32, or in float64 if the input is.
    """
    rows, shape, vector = _grouped(x, num_groups, epsilon)
    y = rows.normalized(reshaped(scale, vector), reshaped(bias, vector))
    return y if shape == x.shape else reshaped(y, x.shape)


@composite(
    "InstanceNormalization(input, scale, B) -> output",
    onnx=True,
    params=["scale", "B"],
    shape=lambda x, scale, bias: _checked(x, "input", None, scale=scale, B=bias),
    example=Sample([[[1.0, 2.0, 6.0], [10.0, 30.0, 80.0]]], [1.0, 2.0], [0.0, 5.0]),
    samples=_samples,
    large=_large,
    flops=8,
)
def instance_normalization(x: Symbol, scale: Symbol, bias: Symbol, *, epsilon: float = 1e-5) -> Lazy:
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


@composite(
    "GroupNormalizationGradient(X, scale, dY) -> dX, dScale, dBias",
    shape=_gradient_shapes,
    gradient_of="GroupNormalization",
    **calls_of_gradient(_CALLS, with_dy),
    flops=8,
)
def group_normalization_gradient(
    x: Symbol, scale: Symbol, dy: Symbol, *, num_groups: int, epsilon: float = 1e-5
) -> list[Lazy]:
    """The gradients of GroupNormalization, which all come from the same sums.

    scale: The factor of each channel.
    dScale: The gradient with respect to scale.
    dBias: The gradient with respect to bias.
    num_groups: The number of groups. For InstanceNormalization it is the number of channels.
    epsilon: What was added to the variance.
    """
    rows, shape, vector = _grouped(x, num_groups, epsilon)
    arriving = reshaped(dy, shape)
    dx = rows.input_gradient(reshaped(scale, vector), arriving)
    vectors = rows.scale_gradient(arriving, vector), Node("BroadcastGradient", arriving, shape=vector)
    return [reshaped(dx, x.shape), *[reshaped(gradient, scale.shape) for gradient in vectors]]
