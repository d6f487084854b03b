"""Changes of dtype."""

from typing import Literal

import numpy as np

from ops import GO, Array, Draw, DType, Sample, op, pointwise
from ops.library.shape.arguments import LARGE_TOKENS
from ops.runtime.halves import conversion_scratch, convert_into, converted
from opserve.dtypes import ALL, BFLOAT16, FLOAT64, NAMES, UNSIGNED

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
def cast_to(x: Array, *, out: Array, to: DType, saturate: bool = True, round_mode: RoundMode = "up") -> None:
    """Each element in another dtype.

    Floats become integers by rounding towards 0, and the result is unspecified if that does not fit. Integers wrap.

    to: The dtype of the result.
    saturate: Concerns only ONNX's 8-bit floats, so it has no effect.
    round_mode: Concerns only ONNX's 8-bit floats, so it has no effect.
    """
    convert_into(out, x)


def _cast_like_samples(draw: Draw) -> Sample:
    x, target = _source_and_target(draw)
    return Sample(x, np.zeros(draw.shape(), target))


@op(
    "CastLike(input: T1, target_type: T2) -> output: T2",
    types={"T1": ALL, "T2": ALL},
    onnx=True,
    view=True,
    shape_only=["target_type"],
    scratch=lambda x, like: 24 * x.size if like.dtype == BFLOAT16 else conversion_scratch(x.size),
    gradient=GO(0),
    example=Sample([1.5, -2.5], [0.0]),
    samples=_cast_like_samples,
    large=lambda draw: Sample(draw.integers(LARGE_TOKENS, 0, 255).astype(np.uint8), np.zeros(1)),
)
def cast_like(x: Array, like: Array, *, saturate: bool = True, round_mode: RoundMode = "up") -> Array:
    """Each element in the dtype of another tensor, converted as Cast does.

    target_type: A tensor of which only the dtype matters.
    saturate: Concerns only ONNX's 8-bit floats, so it has no effect.
    round_mode: Concerns only ONNX's 8-bit floats, so it has no effect.
    """
    return converted(x, like.dtype)
