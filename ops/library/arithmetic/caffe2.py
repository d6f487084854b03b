"""Caffe2's gradient ops of arithmetic, which give the gradients of all inputs in one call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops import (
    Array,
    Draw,
    Lazy,
    Node,
    Sample,
    Shape,
    Spec,
    Symbol,
    composite,
)
from ops.core.declare import unlisted_pointwise
from ops.core.spec import broadcast_shape, require_shape
from ops.formula.composed import safe_ratio

_LARGE = (1024, 1024)


def _binary_shapes(dc: Spec, a: Spec, b: Spec, c: Spec | None = None) -> list[Shape]:
    shape = broadcast_shape(a.shape, b.shape, "B")
    require_shape(dc, shape, "dC")
    require_shape(c or dc, shape, "C")
    return [a.shape, b.shape]


def _binary(name: str, with_quotient: bool = False) -> dict[str, Any]:
    def call(dc: Array, a: Array, b: Array) -> Sample:
        return Sample(dc, a, b, a / b) if with_quotient else Sample(dc, a, b)

    def drawn(draw: Draw, first: Shape, second: Shape) -> Sample:
        return call(draw.floats(np.broadcast_shapes(first, second)), draw.floats(first), draw.floats(second, 0.25, 2))

    def samples(draw: Draw) -> Sample:
        shape = draw.shape()
        return drawn(draw, draw.broadcastable(shape), draw.broadcastable(shape))

    return {
        "gradient_of": name,
        "shape": _binary_shapes,
        "example": call(np.ones((2, 2)), np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([2.0, 4.0])),
        "samples": samples,
        "large": lambda draw: drawn(draw, _LARGE, _LARGE[1:]),
    }


def _summed_to(gradient: Lazy, x: Symbol, whole: Symbol) -> Lazy:
    return gradient if x.shape == whole.shape else Node("BroadcastGradient", gradient, shape=x.shape)


@composite("AddGradient(dC, A, B) -> dA, dB", shape_only=["A", "B"], inplace=[(0, 0), (0, 1)], **_binary("Add"))
def add_gradient(dc: Symbol, a: Symbol, b: Symbol) -> list[Lazy]:
    """dC summed to the shapes of A and of B."""
    return [_summed_to(dc, a, dc), _summed_to(dc, b, dc)]


@composite("SubGradient(dC, A, B) -> dA, dB", shape_only=["A", "B"], inplace=[(0, 0), (0, 1)], **_binary("Sub"))
def sub_gradient(dc: Symbol, a: Symbol, b: Symbol) -> list[Lazy]:
    """dC and −dC, summed to the shapes of A and of B."""
    return [_summed_to(dc, a, dc), -_summed_to(dc, b, dc)]


@composite("MulGradient(dC, A, B) -> dA, dB", inplace=[(0, 0), (0, 1)], **_binary("Mul"))
def mul_gradient(dc: Symbol, a: Symbol, b: Symbol) -> list[Lazy]:
    """dC · B and dC · A, summed to the shapes of A and of B."""
    return [_summed_to(dc * b, a, dc), _summed_to(dc * a, b, dc)]


_NEGATED_RATIO = unlisted_pointwise(
    "NegatedRatio(dC, C, B) -> dB", lambda dc, c, b: -safe_ratio(dc, c, b), broadcast=True
)


@composite(
    "DivGradient(dC, A, B, C) -> dA, dB", shape_only=["A"], inplace=[(0, 0)], **_binary("Div", with_quotient=True)
)
def div_gradient(dc: Symbol, a: Symbol, b: Symbol, c: Symbol) -> list[Lazy]:
    """dC / B and −dC · C / B, summed to the shapes of A and of B.

    C: The quotient A / B.
    """
    return [_summed_to(dc / b, a, dc), _summed_to(Node(_NEGATED_RATIO, dc, c, b), b, dc)]


def _extreme_shapes(y: Spec, dy: Spec, *operands: Spec) -> list[Shape]:
    shape: Shape = ()
    for position, x in enumerate(operands):
        shape = broadcast_shape(shape, x.shape, f"X_{position}")
    require_shape(y, shape, "Y")
    require_shape(dy, shape, "dY")
    return [x.shape for x in operands]


def _extreme(name: str, combine: Callable[[Array, Array], Array]) -> dict[str, Any]:
    def call(dy: Array, first: Array, second: Array) -> Sample:
        return Sample(combine(first, second), dy, first, second)

    def drawn(draw: Draw, shape: Shape, second: Shape) -> Sample:
        return call(draw.floats(shape), draw.floats(shape), draw.floats(second))

    return {
        "shape": _extreme_shapes,
        "doc": _EXTREME_DOC.format(name),
        "gradient_of": name,
        "example": call(np.ones(3), np.array([1.0, 5.0, 3.0]), np.array([4.0, 2.0, 3.0])),
        "samples": lambda draw: drawn(draw, shape := draw.shape(), draw.broadcastable(shape)),
        "large": lambda draw: drawn(draw, _LARGE, _LARGE),
    }


_EXTREME_DOC = """The gradients of {0}'s inputs: dY where an input equals Y. Ties share it, where Caffe2 repeats it.

Y: The result of {0}.
X: The inputs of {0}.
dX: The gradient of each input.
"""


@composite("MaxGradient(Y, dY, X...) -> dX...", **_extreme("Max", np.maximum))
@composite("MinGradient(Y, dY, X...) -> dX...", **_extreme("Min", np.minimum))
def extreme_gradients(y: Symbol, dy: Symbol, *operands: Symbol) -> list[Lazy]:
    share = Node("TieShareGradient", y, dy, *operands)
    return [_summed_to(Node("ExtremeGradient", y, share, x), x, y) for x in operands]


@composite(
    "MeanGradient(dY) -> dX...",
    gradient_of="Mean",
    shape=lambda dy, *, output_count: [dy.shape] * (output_count or 2),
    inplace=[(0, 0)],
    example=[2.0, 4.0, 6.0],
    samples=lambda draw: Sample(draw.floats(draw.shape()), output_count=draw.choice(None, 1, 3)),
    large=lambda draw: Sample(draw.floats(_LARGE)),
)
def mean_gradient(dy: Symbol, *, output_count: int) -> list[Lazy]:
    """dY divided evenly among the outputs, of which there are 2 unless another number is asked for.

    dX: The gradient of each input of Mean.
    """
    return [dy / output_count] * output_count
