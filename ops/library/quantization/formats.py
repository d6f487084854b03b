"""What floats may be quantized to. A format narrower than any of our dtypes is held in a wider one."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ops import DType
from opserve.dtypes import BY_NAME, BY_ONNX_NUMBER, FLOAT32

INT8, UINT8 = BY_NAME["int8"], BY_NAME["uint8"]
BYTES = frozenset({INT8, UINT8})
CODES = BYTES | {BY_NAME["int16"], BY_NAME["uint16"]}


class Format(NamedTuple):
    native: DType
    held_as: DType
    bits: int

    @property
    def limits(self) -> tuple[float, float]:
        describe: Any = ml_dtypes.finfo if self.held_as == FLOAT32 else ml_dtypes.iinfo
        limits = describe(self.native)
        return float(limits.min), float(limits.max)


NARROW: dict[int, Format] = {
    number: Format(np.dtype(getattr(ml_dtypes, name)), held_as, bits)
    for number, name, held_as, bits in (
        (17, "float8_e4m3fn", FLOAT32, 8),
        (18, "float8_e4m3fnuz", FLOAT32, 8),
        (19, "float8_e5m2", FLOAT32, 8),
        (20, "float8_e5m2fnuz", FLOAT32, 8),
        (21, "uint4", UINT8, 4),
        (22, "int4", INT8, 4),
        (23, "float4_e2m1fn", FLOAT32, 4),
        (24, "float8_e8m0fnu", FLOAT32, 8),
        (25, "uint2", UINT8, 2),
        (26, "int2", INT8, 2),
        (27, "float6_e2m3fn", FLOAT32, 6),
        (28, "float6_e3m2fn", FLOAT32, 6),
    )
}
"""By ONNX's number for the type."""


def format_of(dtype: DType) -> Format:
    return Format(dtype, dtype, 8 * dtype.itemsize)


INTEGER_FORMATS = {number: narrow for number, narrow in NARROW.items() if narrow.held_as in CODES} | {
    number: format_of(dtype) for number, dtype in BY_ONNX_NUMBER.items() if dtype in CODES
}
