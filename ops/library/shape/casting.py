"""Changes of dtype."""

from typing import Literal

from ops import GO, Array, DType, Sample, pointwise
from opserve.dtypes import ALL, cast


@pointwise(
    "Cast(input) -> output: T2",
    types={"T": ALL, "T2": ALL},
    onnx=True,
    moves_data=True,
    dtype=lambda x, *, to: to,
    gradient=GO(0),
    example=Sample([1.5, -2.5], to="float64"),
)
def cast_to(
    x: Array, *, out: Array, to: DType, saturate: bool = True, round_mode: Literal["up", "down", "nearest"] = "up"
) -> None:
    """Each element in another dtype. Floats become integers by rounding towards 0.

    to: The dtype of the result.
    saturate: Concerns only ONNX's 8-bit floats, so it has no effect.
    round_mode: Concerns only ONNX's 8-bit floats, so it has no effect.
    """
    out[...] = cast(x, to)
