"""The element types, and their names here, in the Open Inference Protocol and in ONNX."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

MAX_RANK = 32

_TABLE: list[tuple[str, Any, str, int]] = [
    ("bool", np.bool_, "BOOL", 9),
    ("int8", np.int8, "INT8", 3),
    ("int16", np.int16, "INT16", 5),
    ("int32", np.int32, "INT32", 6),
    ("int64", np.int64, "INT64", 7),
    ("uint8", np.uint8, "UINT8", 2),
    ("uint16", np.uint16, "UINT16", 4),
    ("uint32", np.uint32, "UINT32", 12),
    ("uint64", np.uint64, "UINT64", 13),
    ("float16", np.float16, "FP16", 10),
    ("bfloat16", ml_dtypes.bfloat16, "BF16", 16),
    ("float32", np.float32, "FP32", 1),
    ("float64", np.float64, "FP64", 11),
]

BY_NAME: dict[str, DType] = {name: np.dtype(scalar) for name, scalar, _, _ in _TABLE}
BY_ONNX_NUMBER: dict[int, DType] = {number: BY_NAME[name] for name, _, _, number in _TABLE}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
PROTOCOL_NAMES: dict[DType, str] = {BY_NAME[name]: protocol for name, _, protocol, _ in _TABLE}
SPELLINGS = BY_NAME | {text: dtype for dtype, name in PROTOCOL_NAMES.items() for text in (name, name.lower())}

BOOL, INT32, INT64 = BY_NAME["bool"], BY_NAME["int32"], BY_NAME["int64"]
FLOAT16, BFLOAT16 = BY_NAME["float16"], BY_NAME["bfloat16"]
FLOAT32, FLOAT64 = BY_NAME["float32"], BY_NAME["float64"]

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
SIGNED = frozenset(dtype for dtype in NAMES if dtype.kind == "i")
UNSIGNED = frozenset(dtype for dtype in NAMES if dtype.kind == "u")
INTEGERS = SIGNED | UNSIGNED
WIDE_INTEGERS = frozenset(dtype for dtype in INTEGERS if dtype.itemsize >= 4)
INDICES = frozenset({INT32, INT64})
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | {BOOL}


def parse_dtype(name: str) -> DType:
    """The dtype that `name` spells, in any letter case. Raises ValueError with a message for the user."""
    lowered = name.lower()
    if (dtype := SPELLINGS.get(lowered)) is not None:
        return dtype
    if lowered in ("float", "int", "uint"):
        raise ValueError(
            f"The dtype {name!r} means different widths to different users: write {lowered}32 or {lowered}64."
        )
    raise ValueError(f"There is no dtype {name[:40]!r}. The dtypes are {', '.join(BY_NAME)}.")


def widened(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are computed."""
    return FLOAT32 if dtype in HALVES else dtype


def cast(array: Array, dtype: DType) -> Array:
    """`array` as `dtype`, rounded once. No copy is made if it has that dtype already."""
    if dtype == BFLOAT16 and array.dtype.itemsize >= 4 and array.dtype != FLOAT32:
        # ml_dtypes rounds twice, through float32. Rounding the first step to odd makes that harmless.
        single = array.astype(FLOAT32)
        bits = single.view(np.uint32)
        inexact = (single != array) & np.isfinite(single)
        bits -= inexact & (np.abs(single) > np.abs(array))
        bits |= inexact
        array = single
    return array.astype(dtype, copy=False)
