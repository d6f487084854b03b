"""Codes of a few bits, packed into words and out again."""

from typing import Any, NamedTuple

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, along, op, require
from ops.library.quantization.formats import UINT8
from opserve.dtypes import BY_NAME, BY_ONNX_NUMBER

_WORDS = {UINT8, BY_NAME["uint32"]}
_DOC = """
axis: The axis along which codes share words. Each row starts at the lowest bit of a new word.
bits: The width of a code, from 1 to 8. Give either this, or radix and group_size.
radix: The number of values that a code may have, from 2 to 256.
group_size: How many codes make one number in that radix, with the first as its lowest digit.
"""


class Layout(NamedTuple):
    radix: int
    group: int

    @property
    def width(self) -> int:
        """The bits of one group."""
        return int(self.radix**self.group - 1).bit_length()

    def groups(self, count: int) -> int:
        return -(-count // self.group)

    def words(self, count: int, word_bytes: int) -> int:
        return -(-self.groups(count) * self.width // (8 * word_bytes))

    @property
    def places(self) -> Array:
        return np.array([self.radix**digit for digit in range(self.group)], np.uint64)


def _layout(bits: int | None, radix: int | None, group_size: int | None) -> Layout:
    if bits is not None:
        require(radix is None and group_size is None, "bits", "needs either bits, or radix and group_size.")
        require(1 <= bits <= 8, "bits", "needs bits to be from 1 to 8.")
        return Layout(2**bits, 1)
    radix, group_size = radix or 0, group_size or 0
    require(2 <= radix <= 256, "radix", "needs bits, or else a radix from 2 to 256.")
    message = "needs a positive group_size whose groups have fewer than 2⁶³ values."
    require(0 < group_size < 63 and radix**group_size < 2**63, "group_size", message)
    return Layout(radix, group_size)


def _resized(x: Spec, axis: int, size: int) -> Shape:
    return tuple(size if k == axis % x.ndim else own for k, own in enumerate(x.shape))


def _checked(x: Spec, attrs: dict[str, Any]) -> tuple[Layout, int]:
    """The layout, and the length of the axis."""
    require(-x.ndim <= attrs["axis"] < x.ndim, "axis", f"needs an axis of X, which has {x.ndim}.")
    return _layout(attrs["bits"], attrs["radix"], attrs["group_size"]), x.shape[attrs["axis"]]


def _packed_shape(x: Spec, **attrs: Any) -> Shape:
    layout, count = _checked(x, attrs)

    require(attrs["output_type"] in (2, 12), "output_type", "needs output_type to be 2 for uint8 or 12 for uint32.")
    return _resized(x, attrs["axis"], layout.words(count, BY_ONNX_NUMBER[attrs["output_type"]].itemsize))


def _padded(rows: Array, length: int) -> Array:
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, length - rows.shape[-1])])


def _draw_layout(draw: Draw) -> tuple[Shape, dict[str, Any]]:
    shape = draw.shape(1, 3)
    layout = draw.choice({"bits": draw.integer(1, 8)}, {"radix": draw.integer(2, 9), "group_size": draw.integer(1, 5)})
    return shape, {"axis": draw.axis(len(shape)), **layout}


def _pack_samples(draw: Draw) -> Sample:
    shape, attrs = _draw_layout(draw)
    return Sample(draw.integers(shape, 0, 1).astype(UINT8), output_type=draw.choice(2, 12), **attrs)


@op(
    "Pack(X: uint8) -> Y: W",
    doc=f"""Small unsigned codes, packed tightly into words.

X: The codes.
Y: The words.
output_type: ONNX's number for the words' type: 2 for uint8 or 12 for uint32.{_DOC}""",
    types={"W": _WORDS},
    onnx=True,
    shape=_packed_shape,
    dtype=lambda x, *, output_type: BY_ONNX_NUMBER[output_type],
    flops=64,
    scratch=lambda x, *, group_size: x.size * (160 + 10 * (group_size or 1)),
    batch=along(axes="axis"),
    example=Sample(np.array([0, 1, 2, 3, 4, 5, 6, 7], UINT8), bits=3),
    samples=_pack_samples,
    large=lambda draw: Sample(draw.integers((512, 1024), 0, 15).astype(UINT8), bits=4),
)
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    layout, word, rows = _layout(bits, radix, group_size), BY_ONNX_NUMBER[output_type], np.moveaxis(x, axis, -1)
    *lead, count = rows.shape
    digits = _padded(rows, layout.groups(count) * layout.group).reshape(*lead, -1, layout.group)
    numbers = (digits * layout.places).sum(-1, keepdims=True).astype("<u8", order="C")
    stream = np.unpackbits(numbers.view(UINT8), -1, layout.width, "little").reshape(*lead, -1)
    packed = _padded(np.packbits(stream, -1, "little"), layout.words(count, word.itemsize) * word.itemsize)
    return np.moveaxis(np.ascontiguousarray(packed).view(word), -1, axis)


def _unpacked_shape(x: Spec, count: Array, **attrs: Any) -> Shape:
    layout, words = _checked(x, attrs)
    require(count.ndim == 0 and count >= 0, "count", "needs count to be one number, 0 or more.")
    needed = layout.words(int(count), x.dtype.itemsize)
    require(words == needed, "X", f"needs {needed} words along the axis for {count} codes, but X has {words}.")
    return _resized(x, attrs["axis"], int(count))


def _unpack_samples(draw: Draw) -> Sample:
    shape, attrs = _draw_layout(draw)
    codes = draw.integers(tuple(size or 1 for size in shape), 0, 1).astype(UINT8)
    return Sample(pack(codes, output_type=draw.choice(2, 12), **attrs), codes.shape[attrs["axis"]], **attrs)


@op(
    "Unpack(X: W, count: int64) -> Y: uint8",
    doc=f"""The codes that Pack packed.

X: The words.
count: How many codes each row holds.
Y: The codes.{_DOC}""",
    types={"W": _WORDS},
    onnx=True,
    shape=_unpacked_shape,
    decides_shape=["count"],
    flops=16,
    scratch=lambda x, count, *, bits, group_size: (
        x.nbytes * (17 if bits in (1, 2, 4, 8) else 200 + 160 * (group_size or 1))
    ),
    batch=along(axes="axis"),
    example=Sample(np.array([136, 198, 250], UINT8), 8, bits=3),
    samples=_unpack_samples,
    large=lambda draw: Sample(draw.integers((1024, 512), 0, 255).astype(UINT8), 1024, bits=4),
)
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    layout, rows = _layout(bits, radix, group_size), np.ascontiguousarray(np.moveaxis(x, axis, -1)).view(UINT8)
    *lead, _ = rows.shape
    if bits and 8 % bits == 0:
        codes = np.stack([(rows >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    else:
        stream = np.unpackbits(rows, -1, layout.groups(int(count)) * layout.width, "little")
        numbers = _padded(np.packbits(stream.reshape(*lead, -1, layout.width), -1, "little"), 8).view("<u8")
        codes = (numbers // layout.places % layout.radix).astype(UINT8)
    return np.moveaxis(codes.reshape(*lead, -1)[..., : int(count)], -1, axis)
