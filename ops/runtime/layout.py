"""How arrays lie in memory, and how they are cut into pieces that fit the cache."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ops.core.spec import Shape, Spec
from ops.runtime.acts import assign, fresh
from opserve.dtypes import Array, DType

LINE = 64
_ALIGNED_FROM = 64 << 10


@functools.lru_cache(maxsize=256)
def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """`shape` with a 1 at each of `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def memory_order(strides: Shape) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def shared_order(arrays: Sequence[Array], shape: Shape) -> Sequence[int]:
    """The memory order of most arrays that fill `shape` without broadcasting, the first if even, or else C order."""
    whole = [x for x in arrays if x.shape == shape and all(x.strides[k] or size == 1 for k, size in enumerate(shape))]
    if all(x.flags.c_contiguous for x in whole):
        return range(len(shape))
    innermost = [[k for k in memory_order(x.strides) if shape[k] > 1][-1:] for x in whole]
    chosen = whole[innermost.index(max(innermost, key=innermost.count))]
    return range(len(shape)) if chosen.flags.c_contiguous else memory_order(chosen.strides)


def on_a_line(shape: Sequence[int], dtype: DType) -> Array:
    """A vector that straddles two lines of the cache takes twice as long to load or store."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % LINE)


def empty(shape: Shape, dtype: DType) -> Array:
    """`np.empty`, but a large array starts on a line of the cache."""
    return fresh((np.empty if math.prod(shape) * dtype.itemsize < _ALIGNED_FROM else on_a_line)(shape, dtype))


def zeros(shape: Shape, dtype: DType) -> Array:
    assign(result := empty(shape, dtype), 0)
    return result


def allocator(spec: Spec, order: Sequence[int]) -> Callable[[], Array]:
    """Makes empty arrays whose axes lie in memory in this order."""
    make: Callable[..., Array] = np.empty if spec.nbytes < _ALIGNED_FROM else on_a_line
    if isinstance(order, range):
        return functools.partial(make, spec.shape, spec.dtype)
    moved, restored = [spec.shape[axis] for axis in order], sorted(range(len(order)), key=order.__getitem__)
    return lambda: make(moved, spec.dtype).transpose(restored)


def allocate(shape: Shape, dtype: DType, order: Sequence[int]) -> Array:
    return fresh(allocator(Spec(dtype, shape), order)())


def aligned(x: Array) -> Array:
    """A copy in C order that starts on a line of the cache, whatever its size."""
    assign(copy := fresh(on_a_line(x.shape, x.dtype)), x)
    return copy


def cuts(shape: Shape, block: int, keepdims: bool = False) -> list[tuple[Any, ...]]:
    """Indices that cut an array of `shape` into pieces of at most `block` elements."""
    axis, inner = len(shape) - 1, 1
    while axis > 0 and inner * shape[axis] <= block:
        inner *= shape[axis]
        axis -= 1
    step = block // inner
    outer = [[slice(k, k + 1) if keepdims else k for k in range(size)] for size in shape[:axis]]
    return list(itertools.product(*outer, [slice(start, start + step) for start in range(0, shape[axis], step)]))
