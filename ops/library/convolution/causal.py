"""A convolution along time that sees only the past, and carries that from one call to the next."""

from typing import Literal

from ops import Draw, Expression, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.spec import require_shape


def _shapes(x: Spec, w: Spec, bias: Spec | None, past: Spec | None, *, dilation: int) -> list[Shape]:
    require(x.ndim == 3, "input", f"needs input to be (batch, channels, length), but it has the shape {list(x.shape)}.")
    batch, channels, _ = x.shape
    fits = w.ndim == 3 and w.shape[:2] == (channels, 1) and w.shape[2] > 0
    require(fits, "weight", f"needs weight to have the shape [{channels}, 1, taps], but it has {list(w.shape)}.")
    require(dilation > 0, "dilation", "needs a positive dilation.")
    state = (batch, channels, (w.shape[2] - 1) * dilation)
    for name, given, shape in (("bias", bias, (channels,)), ("past_state", past, state)):
        if given is not None:
            require_shape(given, shape, name)
    return [x.shape, state]


def _samples(draw: Draw) -> Sample:
    shape, taps, dilation = draw.shape(3, 3), draw.integer(1, 3), draw.integer(1, 2)
    bias, past = (draw.choice(None, draw.floats(own)) for own in (shape[1:2], (*shape[:2], (taps - 1) * dilation)))
    weight, activation = draw.floats((shape[1], 1, taps)), draw.choice("none", "silu")
    return Sample(draw.floats(shape), weight, bias, past, activation=activation, dilation=dilation)


@composite(
    "CausalConvWithState(input, weight, bias?, past_state?) -> output, present_state",
    onnx=True,
    shape=_shapes,
    params=["weight", "bias"],
    example=Sample([[[1.0, 2.0, 3.0]]], [[[10.0, 1.0]]]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((4, 512, 512)), draw.floats((512, 1, 4))),
)
def causal_conv(
    x: Symbol,
    w: Symbol,
    bias: Symbol | None,
    past: Symbol | None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> list[Expression]:
    """Convolves each channel with its own filter, whose last tap lies on the present sample.

    input: The samples, as (batch, channels, length).
    weight: The filters, as (channels, 1, taps).
    bias: A number to add to each channel.
    past_state: The (taps − 1) · dilation samples before the input. By default zeros.
    present_state: The past_state of the next call.
    activation: "silu" and "swish" both apply Swish to the result.
    dilation: The distance between taps.
    """
    _, channels, length = x.shape
    history = (w.shape[2] - 1) * dilation
    whole = Node("Pad", x, [history, 0], None, [2]) if past is None else Node("Concat", past, x, axis=2)
    y = Node("Conv", whole, w, bias, group=channels, dilations=[dilation if history else 1]) if length else x
    return [y if activation == "none" else Node("Swish", y), Node("Slice", whole, [length], [length + history], [2])]
