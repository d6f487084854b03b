"""LRN, which normalizes each element by its neighbours across channels."""

import functools
import math
from typing import Any

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, checkpoint, op, require
from ops.core.batching import folding
from ops.core.gradient import GO, I, Lazy, Node, Symbol, reshaped
from ops.core.spec import require_shape
from ops.library.reduction.widening import within_range
from ops.library.zero_wins import Multiply, with_chain_products


def _shape(x: Spec, dy: Spec | None = None, *, size: int) -> Shape:
    require(x.ndim >= 2, "X", f"needs X to have a batch axis and a channel axis, but it has rank {x.ndim}.")
    require(size > 0, "size", "needs a positive size.")
    if dy is not None:
        require_shape(dy, x.shape, "dY")
    return x.shape


def _samples(draw: Draw) -> Sample:
    alpha, beta, bias = draw.number(0.1, 2), draw.choice(0.75, draw.number(0.2, 2)), draw.number(0.5, 2)
    return Sample(draw.floats(draw.shape(2)), size=draw.integer(1, 9), alpha=alpha, beta=beta, bias=bias)


def _window_sums(terms: Array, before: int, after: int) -> Array:
    """For each channel, the sum from `before` channels below it to `after` above.

    Windows of doubling width are added, since differences of a running sum would cancel.
    """
    channels = terms.shape[1]
    before, after = min(before, channels - 1), min(after, channels - 1)
    windows = np.zeros_like(terms, shape=(len(terms), before + channels + after, *terms.shape[2:]))
    windows[:, before : before + channels] = terms
    size, width, covered = before + after + 1, 1, 0
    total = None
    while True:
        checkpoint()
        if size & width:
            part = windows[:, covered : covered + channels]
            total = part if total is None else total + part
            covered += width
        if total is not None and covered == size:
            return total
        windows = windows[:, :-width] + windows[:, width:]
        width *= 2


def _base_and_denominator(x: Array, size: int, alpha: float, beta: float, bias: float) -> tuple[Array, Array]:
    """What the denominator is a power of, and the denominator itself."""
    base = _window_sums(x * x, (size - 1) // 2, size // 2) * (alpha / size)
    base += bias
    if beta != 0.75:
        return base, base**beta
    # The usual exponent. Square roots are vectorised, and powers are not.
    root = np.sqrt(base)
    root *= np.sqrt(root)
    return base, root


_COMMON: dict[str, Any] = {
    "shape": _shape,
    "batch": folding("X", "dY"),
    "flops": lambda x, *_, size: x.size * (min(size, x.shape[1]) + 5),
    "work": lambda x, *_, size: 4096 * x.size * (4 + min(size, x.shape[1]).bit_length()),
    "scratch": lambda x, *_: 32 * x.nbytes,
}


@op(
    "LRN(X) -> Y",
    onnx=True,
    gradient=Node("LRNGradient", I(0), GO(0)),
    example=Sample([[[1.0], [2.0], [3.0]]], size=3, alpha=1.0),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((4, 96, 55, 55)), size=5),
    **_COMMON,
)
def lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    """X / (bias + alpha / size · Σ X²) ^ beta, with the sum over a window of neighbouring channels.

    X: A tensor of shape [N, C, ...].
    size: The width of the window. An even one reaches one channel further up than down.
    alpha: The factor of the mean square.
    beta: The exponent.
    bias: Added before the power is taken.
    """

    def compute(x: Array) -> Array:
        _, denominator = _base_and_denominator(x, size, alpha, beta, bias)
        return np.asarray(np.divide(x, denominator, out=denominator))

    return within_range(compute, x, under="ignore")


def _in_other_ops(x: Symbol, dy: Symbol, *, size: int, alpha: float, beta: float, bias: float) -> Lazy:
    def window_sums(terms: Lazy, *reach: int) -> Lazy:
        before, after = (min(channels, x.shape[1] - 1) for channels in reach)
        planes, width = reshaped(terms, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))), before + after + 1
        means = Node("AveragePool", planes, kernel_shape=[width, 1], pads=[before, 0, after, 0], count_include_pad=True)
        return reshaped(means, x.shape) * width

    base = window_sums(x * x, (size - 1) // 2, size // 2) * (alpha / size) + bias
    direct = dy * base**-beta
    return direct - window_sums(direct * (x / base), size // 2, (size - 1) // 2) * x * (2 * alpha * beta / size)


@op("LRNGradient(X, dY) -> dX", decomposition=_in_other_ops, gradient_of="LRN", **_COMMON)
def lrn_gradient(
    x: Array, dy: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    """The gradient of LRN.

    size: The width of the window.
    alpha: The factor of the mean square.
    beta: The exponent.
    bias: What was added before the power was taken.
    """

    def compute(multiply: Multiply, x: Array, dy: Array) -> Array:
        base, denominator = _base_and_denominator(x, size, alpha, beta, bias)
        dx = multiply(dy, np.reciprocal(denominator, out=denominator))
        shares = multiply(np.divide(x, base, out=base), dx)
        through_windows = multiply(_window_sums(shares, size // 2, (size - 1) // 2), x)
        through_windows *= 2 * alpha * beta / size
        dx -= through_windows
        return dx

    return with_chain_products(lambda times: within_range(functools.partial(compute, times), x, dy, under="ignore"))
