"""Changes of dtype."""

from typing import Literal

import numpy as np

from ops import GO, Array, Draw, DType, Expression, Node, Sample, Symbol, Values, composite, pointwise
from ops.library.shape.arguments import LARGE_TOKENS
from opserve.dtypes import ALL, FLOAT64, NAMES, UNSIGNED

RoundMode = Literal["up", "down", "nearest"]


def _source_and_target(draw: Draw) -> tuple[Array, DType]:
    target = draw.choice(FLOAT64, draw.choice(*NAMES))
    return draw.floats(draw.shape(), 0 if target in UNSIGNED else -9, 9), target


def _cast_samples(draw: Draw) -> Sample:
    x, target = _source_and_target(draw)
    return Sample(x, to=NAMES[target])


@pointwise(
    "Cast(input) -> output: T2",
    types={"T": ALL, "T2": ALL},
    onnx=True,
    moves_data=True,
    dtype=lambda x, *, to: to,
    gradient=GO(0),
    example=Sample([1.5, -2.5], to="float64"),
    samples=_cast_samples,
)
def cast_to(x: Values, *, to: DType, saturate: bool = True, round_mode: RoundMode = "up") -> Values:
    """Each element in another dtype.

    Floats become integers by rounding towards 0. One past the integer's range gives the nearest end of it, and NaN
    gives 0. Integers wrap.

    to: The dtype of the result.
    saturate: Concerns only ONNX's 8-bit floats, so it has no effect.
    round_mode: Concerns only ONNX's 8-bit floats, so it has no effect.
    """
    return x.astype(to)


def _cast_like_samples(draw: Draw) -> Sample:
    x, target = _source_and_target(draw)
    return Sample(x, np.zeros(draw.shape(), target))


@composite(
    "CastLike(input: T1, target_type: T2) -> output: T2",
    types={"T1": ALL, "T2": ALL},
    onnx=True,
    moves_data=True,
    shape_only=["target_type"],
    gradient=GO(0),
    example=Sample([1.5, -2.5], [0.0]),
    samples=_cast_like_samples,
    large=lambda draw: Sample(draw.integers(LARGE_TOKENS, 0, 255).astype(np.uint8), np.zeros(1)),
)
def cast_like(x: Symbol, like: Symbol, *, saturate: bool = True, round_mode: RoundMode = "up") -> Expression:
    """Each element in the dtype of another tensor, converted as Cast does.

    target_type: A tensor of which only the dtype matters.
    saturate: Concerns only ONNX's 8-bit floats, so it has no effect.
    round_mode: Concerns only ONNX's 8-bit floats, so it has no effect.
    """
    return x if x.dtype == like.dtype else Node("Cast", x, to=like.dtype)
