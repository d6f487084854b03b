"""Conv and ConvTranspose. Each is the other's adjoint, so they share their geometry and their gradients."""

from collections.abc import Callable
from typing import Any

from ops import Array, Draw, Ints, Sample, Shape, Spec, Tensor, composite, op, require
from ops.core.gradient import GO, Expression, Forward, Gradients, I, Lazy, Node, Symbol
from ops.core.methods import Method, Setting
from ops.core.spec import require_shape
from ops.library.convolution.convolution import Convolution
from ops.library.convolution.stacking import Side, convolution_batching
from ops.library.convolution.window import (
    WINDOW_DOC,
    AutoPad,
    draw_window,
    listed,
    padding_before,
    slide,
    spatial_sizes,
)

_DOC = f"""{WINDOW_DOC}
X: The images, as (batch, channels, *spatial).
W: The filters, as (output channels, input channels / group, *kernel).
B: A bias for each output channel.
group: The number of equal sets of channels that are convolved apart.
"""
_TRANSPOSE_DOC = f"{_DOC}W: The filters, as (input channels, output channels / group, *kernel).\n"
_SIGNED_PADS_DOC = "pads: The padding at the start of each spatial axis, then at the end of each. A negative one crops."


def _kernel(x: Shape, w: Shape, kernel_shape: Ints | None) -> Shape:
    require(len(w) == len(x), "W", f"needs W to have the rank of X, {len(x)}, but it has the shape {list(w)}.")
    require(all(w[2:]), "W", f"needs a kernel with at least one cell, but W has the shape {list(w)}.")
    require(kernel_shape in (None, w[2:]), "kernel_shape", f"needs kernel_shape to match W's, {list(w[2:])}.")
    return w[2:]


def convolution_of(x: Shape, w: Shape, *, group: int, kernel_shape: Ints | None = None, **window: Any) -> Convolution:
    axes = slide(spatial_sizes(x, "X"), _kernel(x, w, kernel_shape), **window)
    require(group >= 1 and w[0] % group == 0, "group", f"needs a positive group that divides W's first axis, {w[0]}.")
    require(x[1] == w[1] * group, "W", f"has filters for {w[1]} channels in each of {group} groups, but X has {x[1]}.")
    return Convolution(x, w, axes, group)


def _declared(check: Callable[..., Convolution], first: Side, second: Side, result: Side) -> dict[str, Any]:
    """The rules of an op that `check` reads as a convolution, with these sides as its inputs and its output."""

    def method(setting: Setting, *inputs: Any, **attrs: Any) -> Method:
        chosen = check(*inputs, **attrs).method(inputs[0].dtype, setting)
        return chosen if len(inputs) > 2 else chosen._replace(bias=None)

    return {
        "method": None if result == "filters" else method,
        "shape": lambda *inputs, **attrs: getattr(check(*inputs, **attrs), result),
        "flops": lambda *inputs, **attrs: check(*inputs, **attrs).flops,
        "work": lambda *inputs, **attrs: check(*inputs, **attrs).work,
        "scratch": lambda *inputs, **attrs: check(*inputs, **attrs).scratch(inputs[0].dtype.itemsize),
        "bilinear": (0, 1),
        "batch": convolution_batching(first, second, result),
    }


def _check_conv(x: Tensor, w: Tensor, b: Tensor | None, **attrs: Any) -> Convolution:
    convolution = convolution_of(x.shape, w.shape, **attrs)
    if b is not None:
        require_shape(b, w.shape[:1], "B")
    return convolution


def _slopes(
    call: Forward, convolution: Convolution, image: Expression, filters: Expression, features: Expression
) -> tuple[Node, Node, Node]:
    """The gradients of Σ features · (image ⋆ filters) in the image, the filters and the features.

    Every op here computes one of the three, and its own gradients are the other two.
    """
    pads = [axis.before for axis in convolution.axes] + [axis.after for axis in convolution.axes]
    window = {"pads": pads, **{name: call.attrs[name] for name in ("dilations", "group", "strides")}}
    return (
        Node("ConvInputGradient", features, filters, input_shape=convolution.image, **window),
        Node("ConvWeightGradient", image, features, kernel_shape=convolution.filters[2:], **window),
        Node("Conv" if min(pads) >= 0 else "ConvTransposeInputGradient", image, filters, **window),
    )


def _conv_gradients(call: Forward) -> Gradients:
    if not call.outputs[0].size:
        return []
    dx, dw, _ = _slopes(call, _check_conv(*call.inputs, **call.attrs), I(0), I(1), GO(0))
    return [dx, dw, Node("ConvBiasGradient", GO(0))]


def _samples(draw: Draw, transposed: bool = False) -> Sample:
    sizes, attrs = draw_window(draw)
    kernel = attrs["kernel_shape"] if draw.flag() else attrs.pop("kernel_shape")
    group, inputs, outputs = draw.choice(1, 1, 2, 3), draw.choice(draw.size(), 9), draw.choice(draw.size(), 9)
    if draw.integer(0, 3) == 0:
        group, inputs, outputs = draw.choice(2, 8), 1, 1
    if transposed and draw.flag():
        attrs["output_padding"] = [draw.integer(0, stride - 1) for stride in attrs.get("strides", [1] * len(sizes))]
    if transposed and draw.integer(0, 3) == 0:
        attrs["output_shape"] = [size + draw.integer(0, 4) for size in sizes]
    w = draw.floats((group * inputs, outputs, *kernel) if transposed else (group * outputs, inputs, *kernel))
    b = draw.floats((group * outputs,)) if draw.flag() else None
    return Sample(draw.floats((min(draw.size(), 2), group * inputs, *sizes)), w, b, group=group, **attrs)


@op(
    "Conv(X, W, B?) -> Y",
    doc=f"Slides each filter over X and sums the products, without flipping the filter.\n{_DOC}",
    **_declared(_check_conv, "image", "filters", "features"),
    onnx=True,
    params=["W", "B"],
    gradient=_conv_gradients,
    example=Sample([[[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]], [[[[1.0, -2.0]]]], [0.5]),
    samples=_samples,
    large=lambda draw: Sample(
        draw.floats((4, 64, 56, 56)), draw.floats((64, 64, 3, 3)), draw.floats((64,)), pads=[1, 1, 1, 1]
    ),
)
def conv(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = slide(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    return Convolution(x.shape, w.shape, axes, group)(x, w, b)


def _check_input_gradient(dy: Tensor, w: Tensor, *, input_shape: Ints, **attrs: Any) -> Convolution:
    spatial_sizes(input_shape, "input_shape")
    convolution = convolution_of(input_shape, w.shape, cropping=True, **attrs)
    require_shape(dy, convolution.features, "dY")
    return convolution._replace(transposed=True)


def _input_gradient_gradients(call: Forward) -> Gradients:
    _, dw, d_dy = _slopes(call, _check_input_gradient(*call.inputs, **call.attrs), GO(0), I(1), I(0))
    return [d_dy, dw]


@op(
    "ConvInputGradient(dY, W) -> dX",
    doc=f"The gradient of Conv with respect to X: the transposed convolution of dY.\n{_DOC}{_SIGNED_PADS_DOC}",
    **_declared(_check_input_gradient, "features", "filters", "image"),
    params=["W"],
    gradient=_input_gradient_gradients,
    gradient_of="Conv",
)
def conv_input_gradient(
    dy: Array,
    w: Array,
    *,
    input_shape: Ints,
    dilations: Ints | None = None,
    group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = slide(input_shape[2:], w.shape[2:], strides, dilations, pads, cropping=True)
    return Convolution(input_shape, w.shape, axes, group, transposed=True)(dy, w)


def _check_weight_gradient(x: Tensor, dy: Tensor, *, kernel_shape: Ints, group: int, **window: Any) -> Convolution:
    kernel = listed(kernel_shape, len(spatial_sizes(x.shape, "X")), 1, "kernel_shape")
    spatial_sizes(dy.shape, "dY")
    require(group >= 1, "group", "needs a positive group.")
    filters = (dy.shape[1], x.shape[1] // group, *kernel)
    convolution = convolution_of(x.shape, filters, group=group, cropping=True, **window)
    require_shape(dy, convolution.features, "dY")
    return convolution


def _weight_gradient_gradients(call: Forward) -> Gradients:
    dx, _, d_dy = _slopes(call, _check_weight_gradient(*call.inputs, **call.attrs), I(0), GO(0), I(1))
    return [dx, d_dy]


@op(
    "ConvWeightGradient(X, dY) -> dW",
    doc=f"The gradient of Conv with respect to W. With X and dY swapped, that of ConvTranspose.\n{_DOC}"
    f"dW: The gradient with respect to W.\n{_SIGNED_PADS_DOC}",
    **_declared(_check_weight_gradient, "image", "features", "filters"),
    gradient=_weight_gradient_gradients,
    gradient_of="Conv",
)
def conv_weight_gradient(
    x: Array,
    dy: Array,
    *,
    kernel_shape: Ints,
    dilations: Ints | None = None,
    group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    filters = (dy.shape[1], x.shape[1] // group, *kernel_shape)
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, cropping=True)
    return Convolution(x.shape, filters, axes, group).weight_gradient(x, dy)


def _bias_shape(dy: Spec) -> Shape:
    spatial_sizes(dy.shape, "dY")
    return dy.shape[1:2]


@composite("ConvBiasGradient(dY) -> dB", shape=_bias_shape, gradient_of="Conv")
def conv_bias_gradient(dy: Symbol) -> Lazy:
    """The gradient of Conv or ConvTranspose with respect to B: the sum of each channel of dY."""
    return Node("ReduceSum", dy, [0, *range(2, dy.ndim)], keepdims=False)


def _check_transpose(x: Tensor, w: Tensor, b: Tensor | None, **attrs: Any) -> Convolution:
    """The convolution whose features are X. Its pads are negative where the output reaches past every window."""
    sizes, kernel = spatial_sizes(x.shape, "X"), _kernel(x.shape, w.shape, attrs["kernel_shape"])
    rank, group, auto_pad = len(sizes), attrs["group"], attrs["auto_pad"]
    require(all(sizes), "X", f"needs no spatial axis of X to be empty, but it has the shape {list(x.shape)}.")
    require(x.shape[1] == w.shape[0], "W", f"has filters for {w.shape[0]} channels, but X has {x.shape[1]}.")
    require(group >= 1, "group", "needs a positive group.")
    strides, dilations = (listed(attrs[name], rank, 1, name) for name in ("strides", "dilations"))
    extra, pads = listed(attrs["output_padding"], rank, 0, "output_padding"), listed(attrs["pads"], 2 * rank, 0, "pads")
    require(auto_pad == "NOTSET" or not any(pads), "pads", "takes pads or auto_pad, but not both.")
    fits = all(cells < max(steps) for cells, *steps in zip(extra, strides, dilations, strict=True))
    require(fits, "output_padding", "needs each output_padding to be less than its axis's stride or dilation.")
    extents = [(sizes[k] - 1) * strides[k] + (kernel[k] - 1) * dilations[k] + 1 for k in range(rank)]
    if attrs["output_shape"] is not None or auto_pad.startswith("SAME"):
        scaled = tuple(size * stride for size, stride in zip(sizes, strides, strict=True))
        image = scaled if attrs["output_shape"] is None else listed(attrs["output_shape"], rank, 1, "output_shape")
        before = [padding_before(extents[k] + extra[k] - image[k], auto_pad) for k in range(rank)]
    else:
        image = tuple(extents[k] + extra[k] - pads[k] - pads[rank + k] for k in range(rank))
        before = list(pads[:rank])
        require(min(image) > 0, "pads", "has pads that leave nothing of the output.")
    after = [extents[k] - before[k] - image[k] for k in range(rank)]
    if b is not None:
        require_shape(b, (w.shape[1] * group,), "B")
    window: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": (*before, *after), "cropping": True}
    convolution = convolution_of((x.shape[0], w.shape[1] * group, *image), w.shape, group=group, **window)
    return convolution._replace(transposed=True)


def _transpose_gradients(call: Forward) -> Gradients:
    _, dw, dx = _slopes(call, _check_transpose(*call.inputs, **call.attrs), GO(0), I(1), I(0))
    return [Node("ConvTransposeInputGradient", *dx.inputs, **dx.attrs), dw, Node("ConvBiasGradient", GO(0))]


@op(
    "ConvTranspose(X, W, B?) -> Y",
    doc=f"The adjoint of Conv: each element of X adds its multiple of a filter to the output.\n{_TRANSPOSE_DOC}"
    "pads: The cells cut from the start of each spatial axis of the output, then from the end of each.\n"
    "output_padding: The cells added to the end of each spatial axis of the output.\n"
    "output_shape: The output's spatial sizes, which then decide the pads.",
    **_declared(_check_transpose, "features", "filters", "image"),
    onnx=True,
    params=["W", "B"],
    gradient=_transpose_gradients,
    example=Sample([[[[1.0, 2.0], [3.0, 4.0]]]], [[[[1.0, 0.5]]]], [0.0], strides=[1, 2]),
    samples=lambda draw: _samples(draw, transposed=True),
    large=lambda draw: Sample(
        draw.floats((4, 128, 28, 28)), draw.floats((128, 64, 4, 4)), draw.floats((64,)), strides=[2, 2], pads=[1] * 4
    ),
)
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    output = {"output_padding": output_padding, "output_shape": output_shape}
    return _check_transpose(x, w, b, auto_pad=auto_pad, group=group, **window, **output)(x, w, b)


def _check_cropped(dy: Tensor, w: Tensor, **attrs: Any) -> Convolution:
    return convolution_of(dy.shape, w.shape, cropping=True, **attrs)


def _cropped_gradients(call: Forward) -> Gradients:
    d_dy, dw, _ = _slopes(call, _check_cropped(*call.inputs, **call.attrs), I(0), I(1), GO(0))
    return [d_dy, dw]


@op(
    "ConvTransposeInputGradient(dY, W) -> dX",
    doc=f"The gradient of ConvTranspose with respect to X: the convolution of dY.\n{_TRANSPOSE_DOC}{_SIGNED_PADS_DOC}",
    **_declared(_check_cropped, "image", "filters", "features"),
    params=["W"],
    gradient=_cropped_gradients,
    gradient_of="ConvTranspose",
)
def conv_transpose_input_gradient(
    dy: Array,
    w: Array,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = slide(dy.shape[2:], w.shape[2:], strides, dilations, pads, cropping=True)
    return Convolution(dy.shape, w.shape, axes, group)(dy, w)
