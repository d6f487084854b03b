"""Logic on booleans and on the bits of integers."""

from typing import Any, Literal

from ops import Sample, Values, pointwise
from opserve.dtypes import BOOL, INTEGERS

_BINARY: dict[str, Any] = {"onnx": True, "broadcast": True, "inplace": [(0, 0), (1, 0)]}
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
def bitwise_and(a: Values, b: Values) -> Values:
    """The bits that are set in both A and B, with broadcasting."""
    return a & b


@pointwise("Or(A, B) -> C", doc="Whether A or B holds, with broadcasting.", **_LOGICAL)
@pointwise("BitwiseOr(A, B) -> C", **_BITWISE)
def bitwise_or(a: Values, b: Values) -> Values:
    """The bits that are set in A or B, with broadcasting."""
    return a | b


@pointwise("Xor(A, B) -> C", doc="Whether exactly one of A and B holds, with broadcasting.", **_LOGICAL)
@pointwise("BitwiseXor(A, B) -> C", **_BITWISE)
def bitwise_xor(a: Values, b: Values) -> Values:
    """The bits that are set in exactly one of A and B, with broadcasting."""
    return a ^ b


_UNARY: dict[str, Any] = {"onnx": True, "inplace": [(0, 0)]}


@pointwise("Not(X) -> Y", doc="The opposite of each boolean.", types={"T": [BOOL]}, example=[False, True], **_UNARY)
@pointwise("BitwiseNot(X) -> Y", types={"T": INTEGERS}, example=[0, 5, -1], **_UNARY)
def bitwise_not(x: Values) -> Values:
    """Each integer with all its bits flipped."""
    return ~x


@pointwise(
    "BitShift(X, Y) -> Z",
    types={"T": INTEGERS},
    domain={"X": (-100, 100), "Y": (0, 7)},
    example=Sample([1, 4, -8], [1, 2, 1], direction="LEFT"),
    **_BINARY,
)
def bit_shift(x: Values, y: Values, *, direction: Literal["LEFT", "RIGHT"]) -> Values:
    """The bits of X moved by Y places, with broadcasting. A shift to the right keeps the sign.

    X: The integers to shift.
    Y: The number of places. One that is negative, or the dtype's width or more, shifts every bit out.
    direction: LEFT is towards the high bits.
    """
    return x << y if direction == "LEFT" else x >> y
