"""Logic on booleans and on the bits of integers."""

from typing import Any, Literal

import numpy as np

from ops import Array, Sample, pointwise
from opserve.dtypes import BOOL, INTEGERS

_BINARY: dict[str, Any] = {"onnx": True, "broadcast": True, "inplace": [(0, 0), (1, 0)], "one_pass": True}
_LOGICAL: dict[str, Any] = {
    **_BINARY,
    "types": {"T": [BOOL]},
    "example": Sample([False, False, True, True], [False, True, False, True]),
}
_BITWISE: dict[str, Any] = {
    **_BINARY,
    "types": {"T": INTEGERS},
    "domain": (-100, 100),
    "example": Sample([12, 5, -1], [10, 3, 7]),
}


@pointwise("And(A, B) -> C", doc="Whether both A and B hold, with broadcasting.", **_LOGICAL)
@pointwise("BitwiseAnd(A, B) -> C", **_BITWISE)
def bitwise_and(a: Array, b: Array, *, out: Array) -> None:
    """The bits that are set in both A and B, with broadcasting."""
    np.bitwise_and(a, b, out=out)


@pointwise("Or(A, B) -> C", doc="Whether A or B holds, with broadcasting.", **_LOGICAL)
@pointwise("BitwiseOr(A, B) -> C", **_BITWISE)
def bitwise_or(a: Array, b: Array, *, out: Array) -> None:
    """The bits that are set in A or B, with broadcasting."""
    np.bitwise_or(a, b, out=out)


@pointwise("Xor(A, B) -> C", doc="Whether exactly one of A and B holds, with broadcasting.", **_LOGICAL)
@pointwise("BitwiseXor(A, B) -> C", **_BITWISE)
def bitwise_xor(a: Array, b: Array, *, out: Array) -> None:
    """The bits that are set in exactly one of A and B, with broadcasting."""
    np.bitwise_xor(a, b, out=out)


_UNARY: dict[str, Any] = {"onnx": True, "inplace": [(0, 0)], "one_pass": True}


@pointwise("Not(X) -> Y", doc="The opposite of each boolean.", types={"T": [BOOL]}, example=[False, True], **_UNARY)
@pointwise("BitwiseNot(X) -> Y", types={"T": INTEGERS}, example=[0, 5, -1], **_UNARY)
def bitwise_not(x: Array, *, out: Array) -> None:
    """Each integer with all its bits flipped."""
    np.invert(x, out=out)


@pointwise(
    "BitShift(X, Y) -> Z",
    types={"T": INTEGERS},
    domain={"X": (-100, 100), "Y": (0, 7)},
    example=Sample([1, 4, -8], [1, 2, 1], direction="LEFT"),
    **_BINARY,
)
def bit_shift(x: Array, y: Array, *, out: Array, direction: Literal["LEFT", "RIGHT"]) -> None:
    """The bits of X moved by Y places, with broadcasting. A shift to the right keeps the sign.

    X: The integers to shift.
    Y: The number of places. One that is negative, or the dtype's width or more, shifts every bit out.
    direction: LEFT is towards the high bits.
    """
    (np.left_shift if direction == "LEFT" else np.right_shift)(x, y, out=out)
