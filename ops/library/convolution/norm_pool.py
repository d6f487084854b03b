"""Pooling by a norm, and MaxPool undone. All are made of other ops."""

import math
from typing import Any

import numpy as np

from ops import Array, Draw, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.convolution.window import WINDOW_DOC, AutoPad, draw_window, listed, slide, spatial_sizes, window_counts
from ops.library.shape import arguments
from opserve.dtypes import FLOAT64


def _check_power(p: int) -> None:
    require(p > 0, "p", "needs p to be 1 or more.")


def _powers(x: Symbol, p: int) -> Lazy:
    """|x|ᵖ, in float64, where the square of any float32 fits."""
    wide = Node("Cast", x, to=FLOAT64)
    return wide * wide if p == 2 else Node("Abs", wide) ** float(p)


def _root(sums: Lazy, p: int) -> Lazy:
    return Node("Sqrt", sums) if p == 2 else sums ** (1 / p)


def _lp_shape(x: Spec, *, p: int, kernel_shape: Ints, **attrs: Any) -> Shape:
    _check_power(p)
    window = [attrs[name] for name in ("strides", "dilations", "pads", "auto_pad", "ceil_mode")]
    return (*x.shape[:2], *window_counts(slide(spatial_sizes(x.shape, "X"), kernel_shape, *window)))


def _lp_samples(draw: Draw) -> Sample:
    sizes, attrs = draw_window(draw)
    return Sample(
        draw.floats((1, 2, *sizes), 0.2, 2) * draw.choice(1, -1), p=draw.integer(1, 3), ceil_mode=draw.flag(), **attrs
    )


@composite(
    "LpPool(X) -> Y",
    doc=f"""The p-norm of each window, with zeros for the padding. A window of zeros has a gradient of 0.

X: [N, C, *sizes].
p: The power.
ceil_mode: Whether a last window that overhangs the padding is kept.{WINDOW_DOC}""",
    onnx=True,
    shape=_lp_shape,
    example=Sample([[[3.0, 4.0, 0.0, -2.0]]], kernel_shape=[2], strides=[2]),
    samples=_lp_samples,
    large=lambda draw: Sample(draw.floats(arguments.LARGE_IMAGES), kernel_shape=[2, 2], strides=[2, 2]),
)
def lp_pool(
    x: Symbol,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Lazy:
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    edges = [0, 0, *[axis.before for axis in axes], 0, 0, *[axis.extent - axis.before - axis.size for axis in axes]]
    powers = Node("Pad", _powers(x, p), edges) if any(edges) else _powers(x, p)
    means = Node("AveragePool", powers, kernel_shape=kernel_shape, strides=strides, dilations=dilations)
    return _root(means * float(math.prod(kernel_shape)), p)


def _global_shape(x: Spec, *, p: int) -> Shape:
    _check_power(p)
    return (*x.shape[:2], *[1] * len(spatial_sizes(x.shape, "X")))


@composite(
    "GlobalLpPool(X) -> Y",
    onnx=True,
    shape=_global_shape,
    example=[[[3.0, -4.0], [1.0, 0.0]]],
    samples=lambda draw: Sample(draw.floats(draw.shape(3, 4, smallest=1), 0.2, 2), p=draw.integer(1, 3)),
    large=lambda draw: Sample(draw.floats(arguments.LARGE_IMAGES)),
)
def global_lp_pool(x: Symbol, *, p: int = 2) -> Lazy:
    """The p-norm of each channel.

    X: [N, C, *sizes].
    p: The power.
    """
    axes = [*range(2, x.ndim)]
    return Node(f"ReduceL{p}", x, axes) if p <= 2 else _root(Node("ReduceSum", _powers(x, p), axes), p)


def _unpooled_shape(x: Spec, indices: Spec, output_shape: Array | None, **attrs: Any) -> Shape:
    sizes = spatial_sizes(x.shape, "X")
    require_shape(indices, x.shape, "I")
    kernel, strides = (listed(attrs[name], len(sizes), 1, name) for name in ("kernel_shape", "strides"))
    pads = listed(attrs["pads"], 2 * len(sizes), 0, "pads")
    if output_shape is not None:
        shape = arguments.listed(output_shape, "output_shape")
        require(len(shape) == x.ndim, "output_shape", f"needs output_shape to have {x.ndim} elements.")
        return arguments.checked_sizes(shape, "output_shape")
    spans = [(n - 1) * strides[k] + kernel[k] - pads[k] - pads[k + len(sizes)] for k, n in enumerate(sizes)]
    require(min(spans) >= 0, "pads", "needs pads that leave an image.")
    return (*x.shape[:2], *spans)


def _unpool_sample(draw: Draw, shape: Shape) -> Sample:
    x = draw.floats(shape)
    rows, columns = np.divmod(np.arange(x.size).reshape(shape), shape[3])
    indices = (2 * rows + draw.integers(shape, 0, 1)) * 2 * shape[3] + 2 * columns + draw.integers(shape, 0, 1)
    whole = draw.choice(None, [*shape[:2], 2 * shape[2], 2 * shape[3]])
    return Sample(x, indices, whole, kernel_shape=[2, 2], strides=[2, 2])


@composite(
    "MaxUnpool(X, I: int64, output_shape?: int64) -> output",
    onnx=True,
    moves_data=True,
    shape=_unpooled_shape,
    decides_shape=["output_shape"],
    example=Sample([[[5.0, 7.0]]], [[[1, 2]]], kernel_shape=[2], strides=[2]),
    samples=lambda draw: _unpool_sample(draw, tuple(draw.integer(1, 2) for _ in range(4))),
    large=lambda draw: _unpool_sample(draw, (8, 32, 32, 32)),
)
def max_unpool(
    x: Symbol,
    indices: Symbol,
    output_shape: Array | None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Lazy:
    """Zeros, with each value put back where MaxPool found it.

    X: The first output of MaxPool.
    I: Its second: positions in the flattened result.
    output_shape: The shape of the result. By default the least that the window would pool to X's.
    kernel_shape: As given to MaxPool.
    pads: As given to MaxPool.
    strides: As given to MaxPool.
    """
    pooled, window = Spec(x.dtype, x.shape), {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    shape = _unpooled_shape(pooled, pooled, output_shape, **window)
    zeros = Node("Expand", np.zeros((), x.dtype), [math.prod(shape)])
    return reshaped(Node("ScatterElements", zeros, reshaped(indices, (x.size,)), reshaped(x, (x.size,))), shape)
