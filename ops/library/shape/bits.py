"""A tensor's bits read as another dtype."""

import numpy as np

from ops import Array, Draw, DType, Sample, Spec, along, op, require
from opserve.dtypes import ALL, BOOL, NAMES


def _same_width(x: Spec, *, to: DType) -> DType:
    bits = 8 * x.dtype.itemsize
    require(to.itemsize == x.dtype.itemsize, "to", f"needs a dtype of {bits} bits, as its input has, not {NAMES[to]}.")
    return to


def _samples(draw: Draw) -> Sample:
    source, target = draw.choice(("int32", "uint32"), ("int64", "uint64"), ("int8", "bool"), ("int16", "float16"))
    return Sample(draw.integers(draw.shape(), -9, 9).astype(source) & 127, to=target)


@op(
    "BitCast(input: T1) -> output: T2",
    types={"T1": ALL, "T2": ALL},
    onnx=True,
    view=True,
    dtype=_same_width,
    no_gradient=["input"],
    batch=along(),
    example=Sample(np.array([1065353216, -1073741824], np.int32), to="float32"),
    samples=_samples,
)
def bit_cast(x: Array, *, to: DType) -> Array:
    """The same bits as another dtype of the same width. No derivative passes it.

    to: The dtype of the result. As `bool`, any byte but 0 is true.
    """
    return np.asarray(x.view(np.uint8) != 0) if to == BOOL else x.view(to)
