"""The largest and smallest elements along axes, and where they are."""

from collections.abc import Callable

import numpy as np

from ops import Array, Draw, Ints, Sample, Shape, Spec, op, require
from ops.core.batching import along
from ops.core.spec import checked_axis
from ops.formula import Values
from ops.library.reduction.norms import total
from ops.library.reduction.signature import formula_gradient, reduced_shape, reduction
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes
from opserve.dtypes import ALL, BOOL, FLOATS, NUMBERS


def _extreme(choose: np.ufunc, x: Array, axes: Axes) -> Array:
    """The maximum or minimum of a tensor that is not empty. It keeps the axes."""
    if axes == (x.ndim - 1,) and x.flags.c_contiguous:
        # This spends less on each row than `reduce` does.
        return choose.reduceat(x.ravel(), np.arange(0, x.size, x.shape[-1])).reshape(*x.shape[:-1], 1)
    return np.asarray(choose.reduce(x, axes, keepdims=True))


def _of_nothing(x: Array, axes: Axes, highest: bool) -> Array:
    if x.dtype in FLOATS:
        ends = (-np.inf, np.inf)
    else:
        ends = (False, True) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return np.full(kept_shape(x.shape, axes), ends[highest], x.dtype)


def _shared_among_ties(x: Values, y: Values, dy: Values, axes: Axes) -> Values:
    chosen = (x == y) | (x != x)
    return np.where(chosen, dy / total(chosen.astype(x.dtype), axes), 0)


def _smallest(x: Values, axes: Axes) -> Values:
    return 0 - _largest(-x, axes)


def _largest(x: Values, axes: Axes) -> Values:
    return np.max(x, axes, keepdims=True)


@reduction("ReduceMax", reads="XY", types=ALL, work=1024, scratch=0, breaks_ties=True, rows=_largest)
def reduce_max(x: Array, axes: Axes) -> Array:
    """The largest element along axes.

    NaN wins, and the largest of nothing is the dtype's lowest value. Ties share the gradient evenly.
    """
    return _extreme(np.maximum, x, axes) if x.size else _of_nothing(x, axes, highest=False)


@formula_gradient("ReduceMax", reads="XY")
def reduce_max_gradient(x: Values, y: Values, dy: Values, *, axes: Ints) -> Values:
    """dY shared evenly among the elements of X that equal their maximum Y."""
    return _shared_among_ties(x, y, dy, axes)


@reduction("ReduceMin", reads="XY", types=ALL, work=1024, scratch=0, breaks_ties=True, rows=_smallest)
def reduce_min(x: Array, axes: Axes) -> Array:
    """The smallest element along axes.

    NaN wins, and the smallest of nothing is the dtype's highest value. Ties share the gradient evenly.
    """
    return _extreme(np.minimum, x, axes) if x.size else _of_nothing(x, axes, highest=True)


@formula_gradient("ReduceMin", reads="XY")
def reduce_min_gradient(x: Values, y: Values, dy: Values, *, axes: Ints) -> Values:
    """dY shared evenly among the elements of X that equal their minimum Y."""
    return _shared_among_ties(x, y, dy, axes)


def _position_shape(data: Spec, *, axis: int, keepdims: bool) -> Shape:
    axis = checked_axis(axis, data.ndim)
    require(data.shape[axis], "data", f"needs at least one element along axis {axis}.")
    return reduced_shape(data.shape, (axis,), keepdims)


def _position_samples(draw: Draw) -> Sample:
    shape = list(draw.shape(1))
    axis = draw.axis(len(shape))
    shape[axis] = draw.size(1)
    return Sample(draw.floats(tuple(shape)), axis=axis, keepdims=draw.flag(), select_last_index=draw.flag())


def _declare_position(name: str, extreme: str, find: Callable[..., Array]) -> None:
    @op(
        f"{name}(data) -> reduced: int64",
        doc=f"""The index of the {extreme} element along an axis. NaN counts as the {extreme}.

        data: The tensor to search.
        reduced: One index for each position along the other axes.
        axis: The axis to search along.
        keepdims: Whether that axis stays, with length 1.
        select_last_index: Whether the last of equal elements wins, in place of the first.
        """,
        types={"T": NUMBERS},
        onnx=True,
        shape=_position_shape,
        breaks_ties=True,
        batch=along(axes="axis"),
        work=lambda data: 1024 * data.size,
        example=Sample([[1.0, 5.0, 3.0], [6.0, 2.0, 4.0]], axis=1, keepdims=False),
        samples=_position_samples,
        large=lambda draw: Sample(draw.floats((1024, 1024)), axis=1),
    )
    def kernel(data: Array, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Array:
        if select_last_index:
            return np.asarray(data.shape[axis] - 1 - find(np.flip(data, axis), axis, keepdims=keepdims))
        return find(data, axis, keepdims=keepdims)


_declare_position("ArgMax", "largest", np.argmax)
_declare_position("ArgMin", "smallest", np.argmin)
