"""Shapes, axes and counts that arrive as tensors or attributes."""

from ops import Array, Ints, Shape, Tensor, require

LARGE_IMAGES = (8, 32, 64, 64)
LARGE_TOKENS = (8, 128, 1024)

# The work for each element when short axes leave NumPy's inner loop almost nothing to do.
COPY_WORK = 300
SUM_WORK = 2000


def listed(tensor: Array, at: str, longest: int = 256) -> Ints:
    """A short vector's elements as Python integers, whose arithmetic cannot overflow."""
    require(tensor.ndim == 1, at, f"needs {at} to have one axis, but it has the shape {list(tensor.shape)}.")
    require(tensor.size <= longest, at, f"takes at most {longest} elements in {at}, but it has {tensor.size}.")
    return tuple(tensor.tolist())


def checked_sizes(sizes: Ints, at: str) -> Shape:
    require(min(sizes, default=0) >= 0, at, f"needs every element of {at} to be 0 or more.")
    return sizes


def require_single(tensor: Tensor, at: str) -> None:
    single = tensor.shape in ((), (1,))
    require(single, at, f"needs {at} to be a single number, but it has the shape {list(tensor.shape)}.")


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis, which is counted from the front."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
