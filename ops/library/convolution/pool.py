"""MaxPool, AveragePool and their global forms."""

import math
from typing import Any

import numpy as np

from ops import Array, Draw, Ints, Sample, Shape, Spec, composite, op, require
from ops.core.batching import Site, Stack, folding
from ops.core.call import WORK_PER_CALL
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node, O, Symbol, reshaped
from ops.core.spec import require_shape
from ops.formula import Values, fused
from ops.formula.loop import scratch_of_rows
from ops.library.adjoints import adjoint, alike, times_slopes
from ops.library.convolution import pooling
from ops.library.convolution.window import (
    WINDOW_DOC,
    AutoPad,
    Window,
    draw_window,
    slide,
    spatial_sizes,
    window_counts,
)
from ops.runtime.summation import wide_mean
from opserve.dtypes import BY_NAME, FLOATS

_DOC = f"""{WINDOW_DOC}
X: The images, as (batch, channels, *spatial).
ceil_mode: Keep a last window that overhangs the padded axis, unless it starts past the image.
count_include_pad: Count the padding's cells in each mean, as zeros. The overhang of `ceil_mode` counts only
    along a dilated axis.
"""
_IMAGE = [[[[1.0, 3.0, 2.0, 0.0], [-1.0, 1.0, 4.0, 6.0]]]]


def _axes(shape: Shape, attrs: dict[str, Any]) -> Window:
    window = (attrs[name] for name in ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode"))
    return slide(spatial_sizes(shape, "input_shape" if "input_shape" in attrs else "X"), *window)


def _pooled(shape: Shape, attrs: dict[str, Any]) -> Shape:
    return (*shape[:2], *window_counts(_axes(shape, attrs)))


def _costs(finds_places: bool) -> dict[str, Any]:
    """Pooling takes one axis at a time. To find places it starts with the last, even if that one grows."""

    def flops(first: Spec, *_: Spec, **attrs: Any) -> int:
        return math.prod(_pooled(attrs.get("input_shape", first.shape), attrs)) * math.prod(attrs["kernel_shape"])

    def largest(first: Spec, attrs: dict[str, Any]) -> int:
        pooled = _pooled(shape := attrs.get("input_shape", first.shape), attrs)
        stages = range(len(shape) + 1) if finds_places else (0, len(shape))
        return max(math.prod((*shape[:stage], *pooled[stage:])) for stage in stages)

    def work(first: Spec, *_: Spec, **attrs: Any) -> int:
        axes = _axes(attrs.get("input_shape", first.shape), attrs)
        passes = sum(min(axis.kernel, axis.windows) for axis in axes)
        visits = sum(-(-min(axis.kernel, axis.size) // axis.stride) + 2 for axis in axes) * largest(first, attrs)
        return (256 if finds_places else 128) * visits + 32 * WORK_PER_CALL * passes

    def scratch(first: Spec, *_: Spec, **attrs: Any) -> int:
        axes = _axes(attrs.get("input_shape", first.shape), attrs)
        size, taps = largest(first, attrs), max(min(axis.kernel, axis.size) for axis in axes)
        return 48 * (size + max(window_counts(axes))) + scratch_of_rows(size * taps, taps)

    return {"flops": flops, "work": work, "scratch": scratch, "replays": True}


def _samples(draw: Draw, flag: str, output_count: int | None = None) -> Sample:
    sizes, attrs = draw_window(draw)
    attrs |= {"ceil_mode": draw.flag(), flag: draw.flag()}
    return Sample(draw.floats((min(draw.size(), 2), draw.size(), *sizes)), output_count=output_count, **attrs)


def _large(draw: Draw) -> Sample:
    return Sample(draw.floats((1, 64, 112, 112)), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])


@fused
def _divided(total: Values, count: Values) -> Values:
    return total / count


def _max_stack(call: Stack) -> list[Lazy] | None:
    """Indices count from the start of X, so they cannot share one with the rest of a stack."""
    x = call.inputs[0].shape
    return call.again({0: reshaped(I(0), (call.count * x[0], *x[1:]))}) if len(call.outputs) == 1 else None


@op(
    "MaxPool(X) -> Y, Indices?: int64",
    doc=f"The largest element of each window. NaN passes through, and the first maximum gets the gradient.\n{_DOC}"
    "Indices: The position of each maximum in the flattened X, or -1 for a window that holds only padding.\n"
    "storage_order: Flatten the spatial axes in column-major order for Indices.",
    types={"T": FLOATS | {BY_NAME["int8"], BY_NAME["uint8"]}},
    shape=lambda x, **attrs: [_pooled(x.shape, attrs)] * 2,
    **_costs(finds_places=True),
    onnx=True,
    breaks_ties=True,
    gradient=Node("MaxPoolGradient", I(0), O(0), GO(0)),
    batch=folding()._replace(stack=_max_stack),
    example=Sample(_IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    samples=lambda draw: _samples(draw, "storage_order", draw.integer(1, 2)),
    large=_large,
)
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: bool = False,
    strides: Ints | None = None,
    output_count: int,
) -> list[Array]:
    sizes = x.shape[2:]
    axes = slide(sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if output_count == 1:
        return [pooling.maxima(x, axes)]
    y, chosen = pooling.choices(x, axes)
    within = [math.prod(sizes[:k] if storage_order else sizes[k + 1 :]) for k in range(len(sizes))]
    return [y, pooling.flat_indices(chosen, axes, [math.prod(x.shape[1:]), math.prod(sizes), *within])]


def _max_gradient_shape(x: Spec, y: Spec, dy: Spec, **attrs: Any) -> Shape:
    require_shape(y, _pooled(x.shape, attrs), "Y")
    require_shape(dy, y.shape, "dY")
    return x.shape


def _places_of_maxima(call: Forward | Site) -> tuple[Lazy, Lazy]:
    """Where each window's maximum lies in the flattened X, and whether it has one."""
    places = alike(call, "MaxPool", I(0), num_outputs=2).output(1)
    return places, places >= 0


def _at_maxima(call: Forward) -> Gradients:
    if not call.inputs[0].size:
        return []
    places, found = _places_of_maxima(call)
    return [None, None, Node("WhereGradient", found, Node("Gather", Node("Reshape", GO(0), [-1]), places))]


def _max_gradient_stack(call: Stack) -> Lazy | None:
    if not call.only([2]):
        return None
    places, found = _places_of_maxima(call)
    shape = (call.count, call.inputs[0].size)
    return Node("GatherGradient", Node("WhereGradient", found, I(2)), places, shape=shape, axis=1)


@op(
    "MaxPoolGradient(X, Y, dY) -> dX",
    doc=f"Adds each element of dY at the first maximum of its window.\n{_DOC}",
    shape=_max_gradient_shape,
    **_costs(finds_places=True),
    gradient=_at_maxima,
    batch=folding("X", "Y", "dY")._replace(stack=_max_gradient_stack),
    gradient_of="MaxPool",
)
def max_pool_gradient(
    x: Array,
    y: Array,
    dy: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pooling.spread_to_maxima(dy, pooling.choices(x, axes)[1], axes)


@op(
    "AveragePool(X) -> Y",
    doc=f"The mean of each window, or 0 for one that holds only padding.\n{_DOC}",
    shape=lambda x, **attrs: _pooled(x.shape, attrs),
    **_costs(finds_places=False),
    onnx=True,
    gradient=lambda forward: Node("AveragePoolInputGradient", GO(0), input_shape=forward.inputs[0].shape),
    batch=folding(),
    example=Sample(_IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    samples=lambda draw: _samples(draw, "count_include_pad"),
    large=_large,
)
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _divided(pooling.sums(x, axes), pooling.cell_counts(axes, count_include_pad, x.dtype))


def _average_gradient_shape(dy: Spec, **attrs: Any) -> Shape:
    shape: Shape = attrs["input_shape"]
    require_shape(dy, _pooled(shape, attrs), "dY")
    return shape


@op(
    "AveragePoolInputGradient(dY) -> dX",
    doc=f"Shares each element of dY evenly among the cells of its window.\n{_DOC}",
    shape=_average_gradient_shape,
    **_costs(finds_places=False),
    gradient=adjoint("AveragePool"),
    batch=folding(shape="input_shape"),
    gradient_of="AveragePool",
)
def average_pool_input_gradient(
    dy: Array,
    *,
    input_shape: Ints,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = slide(input_shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pooling.spread_sums(_divided(dy, pooling.cell_counts(axes, count_include_pad, dy.dtype)), axes)


def _global_shape(shape: Shape, at: str = "X") -> Shape:
    require(len(shape) >= 2, at, f"needs {at} to have a batch and a channel axis, but it has {list(shape)}.")
    require(min(shape) >= 0 and all(shape[2:]), at, f"needs {at} to have cells to pool, but it has {list(shape)}.")
    return (*shape[:2], *[1] * (len(shape) - 2))


_GLOBAL: dict[str, Any] = {
    "shape": lambda x: _global_shape(x.shape),
    "onnx": True,
    "batch": folding(),
    "example": _IMAGE,
    "samples": lambda draw: Sample(draw.floats((draw.size(), draw.size(), *draw.shape(0, 3, smallest=1)))),
    "large": lambda draw: Sample(draw.floats((8, 512, 14, 14))),
}


@op(
    "GlobalAveragePool(X) -> Y",
    **_GLOBAL,
    gradient=lambda forward: Node("GlobalAveragePoolGradient", GO(0), input_shape=forward.inputs[0].shape),
)
def global_average_pool(x: Array) -> Array:
    """The mean of each channel of each image, over all axes after the second."""
    return wide_mean(x, tuple(range(2, x.ndim)))


def _global_average_gradient_shape(dy: Spec, *, input_shape: Ints) -> Shape:
    require_shape(dy, _global_shape(input_shape, "input_shape"), "dY")
    return input_shape


@composite(
    "GlobalAveragePoolGradient(dY) -> dX",
    shape=_global_average_gradient_shape,
    gradient_of="GlobalAveragePool",
)
def global_average_pool_gradient(dy: Symbol, *, input_shape: Ints) -> Lazy:
    """Shares each element of dY evenly among the cells of its channel.

    input_shape: The shape of X.
    """
    return Node("Expand", dy / math.prod(input_shape[2:]), input_shape)


@op("GlobalMaxPool(X) -> Y", **_GLOBAL, breaks_ties=True, gradient=Node("GlobalMaxPoolGradient", I(0), GO(0)))
def global_max_pool(x: Array) -> Array:
    """The largest element of each channel of each image. The first maximum gets the gradient."""
    return np.asarray(x.max(tuple(range(2, x.ndim)), keepdims=True))


def _global_max_gradient_shape(x: Spec, dy: Spec) -> Shape:
    require_shape(dy, _global_shape(x.shape), "dY")
    return x.shape


def _at_global_maxima(call: Forward) -> Gradients:
    x, dy = call.inputs
    planes = (*x.shape[:2], math.prod(x.shape[2:]))
    places = Node("ArgMax", reshaped(I(0), planes), axis=2)
    return [None, reshaped(Node("GatherElements", reshaped(GO(0), planes), places, axis=2), dy.shape)]


@op(
    "GlobalMaxPoolGradient(X, dY) -> dX",
    shape=_global_max_gradient_shape,
    gradient=_at_global_maxima,
    breaks_ties=True,
    batch=times_slopes(lambda call: call.inputs[1].shape, folding("X", "dY")),
    gradient_of="GlobalMaxPool",
)
def global_max_pool_gradient(x: Array, dy: Array) -> Array:
    """Puts each element of dY at the first maximum of its channel."""
    planes = x.reshape(dy.size, -1)
    dx = np.zeros(planes.shape, x.dtype)
    dx[np.arange(dy.size), planes.argmax(1)] = dy.ravel()
    return dx.reshape(x.shape)
