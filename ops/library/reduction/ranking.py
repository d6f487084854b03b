"""TopK."""

import numpy as np

from ops import GO, Array, Draw, I, Ints, Node, O, Sample, Shape, Spec, op, require
from ops.core.batching import along
from ops.core.spec import checked_axis, require_shape
from ops.library.adjoints import adjoint
from opserve.dtypes import NUMBERS


def _shapes(x: Spec, k: Array, *, axis: int) -> list[Shape]:
    axis = checked_axis(axis, x.ndim)
    require(k.size == 1, "K", f"needs K to be one number, but it has the shape {list(k.shape)}.")
    require(0 <= k.item() <= x.shape[axis], "K", f"needs a K from 0 to {x.shape[axis]}, the length of the axis.")
    return [(*x.shape[:axis], k.item(), *x.shape[axis + 1 :])] * 2


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    count = draw.integer(min(1, shape[axis]), shape[axis])
    return Sample(draw.floats(shape), [count], axis=axis, largest=draw.flag(), sorted=draw.flag())


def _ranked(rows: Array, largest: bool) -> Array:
    """The indices of each row from best to worst, and rising among equals."""
    if largest:
        return np.asarray(rows.shape[1] - 1 - np.argsort(rows[:, ::-1], kind="stable")[:, ::-1])
    return np.argsort(rows, kind="stable")


def _best(rows: Array, count: int, largest: bool) -> Array:
    """The indices of the `count` best of each row, in no order but rising among equals."""
    length = rows.shape[1]
    cut = length - count if largest else count - 1
    worst = np.partition(rows, cut)[:, cut, None]
    chosen = ~(rows < worst) if largest else rows <= worst
    if np.isnan(worst).any():
        return _ranked(rows, largest)[:, :count]
    if np.count_nonzero(chosen) > len(rows) * count:
        tied = rows == worst
        chosen ^= tied
        room = count - np.count_nonzero(chosen, axis=1, keepdims=True)
        chosen |= tied & (np.cumsum(tied, axis=1) <= room)
    return np.asarray(np.flatnonzero(chosen).reshape(-1, count) % length)


@op(
    "TopK(X, K: int64) -> Values, Indices: int64",
    types={"T": NUMBERS},
    onnx=True,
    decides_shape=["K"],
    shape=_shapes,
    breaks_ties=True,
    work=lambda x, k, *, axis: 1024 * x.size * (2 + x.shape[axis].bit_length()),
    scratch=lambda x, k: 64 * x.size,
    gradient=lambda forward: Node("TopKGradient", GO(0), O(1), shape=forward.inputs[0].shape),
    batch=along(axes="axis"),
    example=Sample([1.0, 5.0, 3.0, 4.0], [2]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024)), [10]),
)
def top_k(x: Array, k: Array, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    """The K largest or smallest elements along an axis, best first, and their indices.

    Of equal elements, the earlier comes first. NaN counts as larger than any number.

    X: The tensor to choose from.
    K: One number: how many elements to take.
    Values: The chosen elements.
    Indices: Their places along the axis.
    axis: The axis to choose along.
    largest: Whether to take the largest elements, in place of the smallest.
    sorted: Has no effect: the results are always in order.
    """
    moved = x.swapaxes(axis, -1)
    rows = np.ascontiguousarray(moved).reshape(-1, moved.shape[-1])
    row_numbers = np.arange(len(rows))[:, None]
    indices = _best(rows, k.item(), largest)
    values = rows[row_numbers, indices]
    order = _ranked(values, largest)
    return [part[row_numbers, order].reshape(*moved.shape[:-1], -1).swapaxes(axis, -1) for part in (values, indices)]


def _gradient_shape(d_values: Spec, indices: Spec, *, shape: Ints, axis: int) -> Shape:
    axis = checked_axis(axis, d_values.ndim)
    require_shape(indices, d_values.shape, "Indices")
    fits = len(shape) == d_values.ndim and shape[axis] >= d_values.shape[axis]
    fits = fits and all(size == shape[other] for other, size in enumerate(d_values.shape) if other != axis)
    require(fits, "shape", f"needs a shape like {list(d_values.shape)}, and at least as long along axis {axis}.")
    return shape


@op(
    "TopKGradient(dValues, Indices: int64) -> dX",
    shape=_gradient_shape,
    flops=0,
    gradient=adjoint("GatherElements", I(1)),
    batch=along("dValues", "Indices", axes="axis", shape="shape"),
    gradient_of="TopK",
)
def top_k_gradient(d_values: Array, indices: Array, *, shape: Ints, axis: int = -1) -> Array:
    """dValues at the places that TopK chose, and 0 elsewhere.

    dValues: The gradient that arrives at Values.
    Indices: The distinct places that TopK gave.
    shape: The shape of X.
    axis: The axis that TopK chose along.
    """
    inside = not indices.size or (indices.min() >= 0 and indices.max() < shape[axis])
    require(inside, "Indices", f"needs Indices from 0 to {shape[axis] - 1}.", "index_out_of_range")
    dx = np.zeros(shape, d_values.dtype)
    np.put_along_axis(dx, indices, d_values, axis)
    return dx
