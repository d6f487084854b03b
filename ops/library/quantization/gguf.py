"""The block formats of GGUF files. Each decoder takes a row of bytes for each block, and gives a row of float32."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

from ops import Array, Draw, DType, Ints, Sample, Shape, Spec, checkpoint, op, require
from ops.core.errors import quoted
from ops.core.spec import require_shape
from ops.library.shape.arguments import checked_sizes
from opserve.dtypes import FLOAT32, FLOATS, cast

_ELEMENTS_AT_ONCE = 1 << 16
# The sixteen levels of the IQ4 formats, which lie closer together near 0.
_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
# GGUF doubles the 4-bit floats and halves their scales. Adding 0 drops the sign of −0.
_DOUBLED_FLOAT4 = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(FLOAT32) * 2 + 0


def _number(blocks: Array, start: int, dtype: str = "<f2") -> Array:
    return blocks[:, start : start + np.dtype(dtype).itemsize].copy().view(dtype).astype(FLOAT32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Of each `run` of bytes: the lowest `bits` of every one, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(len(packed), -1).astype(np.int16)


def _scaled(scales: Array, codes: Array, minima: Array | None = None) -> Array:
    """Each of a block's scales, and minima, serves an equal share of its codes."""
    values: Array = scales[:, :, None] * codes.reshape(*scales.shape, -1).astype(FLOAT32)
    return (values if minima is None else values - minima[:, :, None]).reshape(len(codes), -1)


def _five_bits(packed: Array) -> Array:
    return np.asarray(_fields(packed[:, 4:], 4, 16) + 16 * _fields(packed[:, :4], 1, 1))


def _q2_k(b: Array) -> Array:
    scales, minima = _number(b, 80) * (b[:, :16] & 15), _number(b, 82) * (b[:, :16] >> 4)
    return _scaled(scales, _fields(b[:, 16:80], 2, 32), minima)


def _q3_k(b: Array) -> Array:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    return _scaled(_number(b, 108) * scales, _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4)


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Of eight scales and eight minima, the last four keep their top bits above those of the first four."""
    scales, minima = (
        np.hstack([first & 63, (b[:, 12:16] >> shift & 15) + 16 * (first >> 6)])
        for first, shift in ((b[:, 4:8], 0), (b[:, 8:12], 4))
    )
    return _scaled(_number(b, 0) * scales, codes, _number(b, 2) * minima)


def _q6_k(b: Array) -> Array:
    codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(_number(b, 208) * b[:, 192:208].view(np.int8), codes)


def _iq4_xs(b: Array) -> Array:
    scales = _fields(b[:, 4:8], 4, 1) + 16 * _fields(b[:, 2:4], 2, 1) - 32
    return _scaled(_number(b, 0) * scales, _LEVELS[_fields(b[:, 8:], 4, 16)])


def _tq1_0(b: Array) -> Array:
    """A byte is a fraction of 256, whose first ternary digits are the codes."""
    runs = [
        (b[:, None, start:stop] * 3 ** np.arange(digits, dtype=np.uint8)[:, None]).reshape(len(b), -1)
        for start, stop, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    ]
    return _scaled(_number(b, 52), (np.hstack(runs).astype(np.int16) * 3 >> 8) - 1)


def _mxfp4(b: Array) -> Array:
    return _scaled(np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128), _DOUBLED_FLOAT4[_fields(b[:, 1:], 4, 16)])


def _nvfp4(b: Array) -> Array:
    """The scales are 8-bit floats with neither a sign nor a NaN."""
    scales = np.nan_to_num((b[:, :4] & 127).view(float8_e4m3fn).astype(FLOAT32), nan=480) * (b[:, :4] != 127) / 2
    return _scaled(scales, _DOUBLED_FLOAT4[_fields(b[:, 4:], 4, 8)])


class _Format(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Array], Array]


_FORMATS = {
    "gguf:q4_0": _Format(32, 18, lambda b: _scaled(_number(b, 0), _fields(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": _Format(32, 20, lambda b: _scaled(_number(b, 0), _fields(b[:, 4:], 4, 16), -_number(b, 2))),
    "gguf:q5_0": _Format(32, 22, lambda b: _scaled(_number(b, 0), _five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": _Format(32, 24, lambda b: _scaled(_number(b, 0), _five_bits(b[:, 4:]), -_number(b, 2))),
    "gguf:q8_0": _Format(32, 34, lambda b: _scaled(_number(b, 0), b[:, 2:].view(np.int8))),
    "gguf:q8_1": _Format(32, 36, lambda b: _scaled(_number(b, 0), b[:, 4:].view(np.int8))),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": _Format(
        256, 176, lambda b: _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32))
    ),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b: _scaled(_number(b, 0, "<f4"), b[:, 4:260].view(np.int8))),
    "gguf:iq4_nl": _Format(32, 18, lambda b: _scaled(_number(b, 0), _LEVELS[_fields(b[:, 2:], 4, 16)])),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq1_0": _Format(256, 54, _tq1_0),
    "gguf:tq2_0": _Format(256, 66, lambda b: _scaled(_number(b, 64), _fields(b[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": _Format(32, 17, _mxfp4),
    "gguf:nvfp4": _Format(64, 36, _nvfp4),
    "gguf:q1_0": _Format(128, 18, lambda b: _scaled(_number(b, 0), 2 * _fields(b[:, 2:], 1, 1) - 1)),
    "gguf:q2_0": _Format(64, 18, lambda b: _scaled(_number(b, 0), _fields(b[:, 2:], 2, 1) - 1)),
}


def _shape(x: Spec, *, format: str, shape: Ints, output_dtype: DType) -> Shape:
    require(format in _FORMATS, "format", f"has no format {quoted(format)}. Its formats are {', '.join(_FORMATS)}.")
    require(output_dtype in FLOATS, "output_dtype", "needs output_dtype to be a float.")
    elements, size, _ = _FORMATS[format]
    fits = checked_sizes(shape, "shape") and shape[-1] % elements == 0
    require(fits, "shape", f"needs shape to end in a multiple of {elements}, the elements of a block.")
    require_shape(x, (math.prod(shape) // elements * size,), "x")
    return shape


def _sample(draw: Draw, name: str, rows: int) -> Sample:
    elements, size, _ = _FORMATS[name]
    return Sample(draw.integers((rows * size,), 0, 255).astype(np.uint8), format=name, shape=[rows, elements])


@op(
    "DequantizePacked(x: uint8) -> y",
    onnx=True,
    shape=_shape,
    dtype=lambda x, *, output_dtype: output_dtype,
    work=lambda x, *, shape: 300 * math.prod(shape),
    scratch=lambda x: x.nbytes + 48 * _ELEMENTS_AT_ONCE,
    example=Sample([0, 60, *range(16)], format="gguf:q4_0", shape=[32]),
    samples=lambda draw: _sample(draw, draw.choice(*_FORMATS), draw.integer(0, 3)),
    large=lambda draw: _sample(draw, "gguf:q4_k", 4096),
)
def dequantize_packed(x: Array, *, format: str, shape: Ints, output_dtype: DType = FLOAT32) -> Array:
    """A tensor from the bytes that a GGUF file stores for it, decoded in float32.

    x: The blocks, end to end.
    format: Such as "gguf:q4_k". The formats iq1, iq2 and iq3, which need large codebooks, are refused.
    shape: The shape of the result. Its last axis holds whole blocks.
    output_dtype: The dtype of the result.
    """
    elements, size, decode = _FORMATS[format]
    blocks, step = np.ascontiguousarray(x).reshape(-1, size), _ELEMENTS_AT_ONCE // elements
    result = np.empty((len(blocks), elements), output_dtype)
    for start in range(0, len(blocks), step):
        checkpoint()
        result[start : start + step] = cast(decode(blocks[start : start + step]), output_dtype)
    return result.reshape(shape)
