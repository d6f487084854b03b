"""What the Reduce ops have in common: their ports, attributes, shapes and samples, and those of their gradients."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from ops import Array, Draw, DType, Ints, Sample, Shape, Spec, composite, op, require
from ops.core.batching import Site, along
from ops.core.declare import Kernel, unlisted_rowwise
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node, O, Symbol, reshaped
from ops.core.schema import Interval
from ops.core.spec import checked_axes, require_shape
from ops.formula.loop import BLOCK
from ops.formula.tracing import Formula
from ops.formula.walk import SUM_LANES
from ops.library.adjoints import alike, filled, times_slopes
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes, term_count
from opserve.dtypes import FLOATS, WIDE_INTEGERS

SUMMABLE = FLOATS | WIDE_INTEGERS

Reducer = Callable[[Array, Axes], Array]
# From X, the reduction's slopes, a direction and the axes: how the slopes change along that direction.
Curvature = Callable[[Symbol, Lazy, Lazy, Axes], Lazy]

_FORWARD_DOCS = """

data: The tensor to reduce.
axes: The axes to reduce. If there are none, `noop_with_empty_axes` decides.
reduced: One value for each position along the other axes.
keepdims: Whether each reduced axis stays, with length 1.
noop_with_empty_axes: Whether an empty or missing `axes` means no axis, in place of all of them.
"""
_GRADIENT_DOCS = """

axes: The axes that were reduced. An empty list means none.
keepdims: Whether dY has the reduced axes, with length 1.
shape: The shape of the tensor that was reduced.
"""


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    return kept_shape(shape, axes) if keepdims else tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _chosen_axes(rank: int, axes: Array | None, noop_with_empty_axes: bool) -> Axes:
    if axes is None or axes.size == 0:
        return () if noop_with_empty_axes else tuple(range(rank))
    require(axes.ndim <= 1, "axes", f"needs axes to be a list, but it has rank {axes.ndim}.")
    return checked_axes(axes.flat, rank)


def _shape(data: Spec, axes: Array | None, *, keepdims: bool, noop_with_empty_axes: bool) -> Shape:
    return reduced_shape(data.shape, _chosen_axes(data.ndim, axes, noop_with_empty_axes), keepdims)


def _acts_on(call: Site) -> Axes:
    data, axes = call.inputs
    return _chosen_axes(data.ndim, axes, call.attrs["noop_with_empty_axes"])


# With no axis to reduce, an empty list must not come to mean the stack's.
_BATCH = along(acts_on=_acts_on)._replace(
    stack=lambda call: call.again({1: [axis + 1 for axis in _acts_on(call)]}, noop_with_empty_axes=True)
)


def along_rows(reduce: Formula, x: Spec, axes: Axes) -> Formula | None:
    """The formula over these axes, if a loop is the quickest way: BLAS is better at columns and at very short rows.

    A row is never divided, so a long one would hold back the formulas that join its loop.
    """
    suits = (
        x.dtype in FLOATS and x.ndim - 1 in axes and x.shape[-1] > 1 and SUM_LANES <= term_count(x.shape, axes) <= BLOCK
    )
    return (lambda values: reduce(values, axes=axes)) if suits else None


def _samples(domain: Interval, draw: Draw) -> Sample:
    shape = draw.shape()
    chosen = draw.rng.permutation(len(shape))[: draw.integer(0, len(shape))]
    axes = chosen - len(shape) * draw.integers(chosen.shape, 0, 1)
    data = draw.floats(shape, *domain)
    return Sample(data, draw.choice(axes, axes, axes, None), keepdims=draw.flag(), noop_with_empty_axes=draw.flag())


def reduction(
    name: str,
    *,
    reads: str,
    types: Collection[DType] = SUMMABLE,
    flops: int = 1,
    work: int = 1024,
    scratch: int = 6,
    domain: Interval = (-2.0, 2.0),
    breaks_ties: bool = False,
    rows: Formula | None = None,
) -> Callable[[Reducer], Reducer]:
    """Declare a Reduce op over a function of the data and the axes, whose result may keep them or not.

    `reads` says what its gradient op takes before dY: "X", "XY" or nothing. `work` is for each element, and
    `scratch` counts copies of the data. `rows` is the same reduction of floats as a formula.
    """

    def as_formula(data: Spec, axes: Array | None, *, keepdims: bool, noop_with_empty_axes: bool) -> Formula | None:
        chosen = _chosen_axes(data.ndim, axes, noop_with_empty_axes)
        return along_rows(rows, data, chosen) if rows and keepdims else None

    def gradient(forward: Forward) -> Node:
        data, axes = forward.inputs
        chosen = _chosen_axes(data.ndim, axes, forward.attrs["noop_with_empty_axes"])
        if not reads:
            return Node(f"{name}Gradient", GO(0), axes=chosen, shape=data.shape)
        return Node(f"{name}Gradient", *[I(0), O(0)][: len(reads)], GO(0), axes=chosen)

    def declare(reducer: Reducer) -> Reducer:
        @op(
            f"{name}(data, axes?: int64) -> reduced",
            doc=_documented(reducer, _FORWARD_DOCS),
            types={"T": types},
            onnx=True,
            decides_shape=["axes"],
            shape=_shape,
            flops=flops,
            work=lambda data, axes: work * data.size,
            scratch=lambda data, axes, **attrs: (
                scratch * data.nbytes + 32 * Spec(data.dtype, _shape(data, axes, **attrs)).size
            ),
            gradient=gradient,
            as_formula=as_formula,
            batch=_BATCH,
            breaks_ties=breaks_ties,
            example=Sample([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [1], keepdims=False),
            samples=functools.partial(_samples, domain),
            large=lambda draw: Sample(draw.floats((1024, 1024), *domain), [1]),
        )
        def kernel(
            data: Array, axes: Array | None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
        ) -> Array:
            chosen = _chosen_axes(data.ndim, axes, noop_with_empty_axes)
            # NumPy turns results of rank 0 into scalars, which cannot be written in place.
            result = reducer(data if data.ndim else data[None], chosen)
            return result.reshape(reduced_shape(data.shape, chosen, keepdims))

        return reducer

    return declare


def _documented(function: Callable[..., object], ports: str) -> str:
    return "\n".join(line.strip() for line in (function.__doc__ or "").strip().splitlines()) + ports


def _checked_gradient(shape: Shape, axes: Ints, keepdims: bool, *reduced: Spec) -> Shape:
    require(all(size >= 0 for size in shape), "shape", "needs a shape without negative sizes.")
    for name, tensor in zip(("dY", "Y"), reversed(reduced), strict=False):
        require_shape(tensor, reduced_shape(shape, checked_axes(axes, len(shape)), keepdims), name)
    return shape


def summed(terms: Lazy, axes: Axes, keepdims: bool = True) -> Lazy:
    return Node("ReduceSum", terms, axes, keepdims=keepdims, noop_with_empty_axes=True)


def _gradient_options(name: str, function: Callable[..., object], reads: str) -> dict[str, Any]:
    return {
        "signature": f"{name}Gradient({', '.join([*reads, 'dY'])}) -> dX",
        "doc": _documented(function, _GRADIENT_DOCS),
        "shape": (
            (lambda x, *reduced, axes, keepdims: _checked_gradient(x.shape, axes, keepdims, *reduced))
            if reads
            else lambda dy, *, shape, axes, keepdims: _checked_gradient(shape, axes, keepdims, dy)
        ),
        "gradient_of": name,
    }


def composite_gradient(name: str, *, reads: str) -> Callable[[Kernel], Kernel]:
    """Declare the gradient of a Reduce op over a function that gives it in other ops.

    That takes X (or else its shape), dY with the reduced axes kept, and the axes.
    """

    def declare(function: Kernel) -> Kernel:
        def apply(first: Symbol | Shape, shape: Shape, dy: Symbol, axes: Ints) -> Lazy:
            chosen = checked_axes(axes, len(shape))
            result: Lazy = function(first, reshaped(dy, kept_shape(shape, chosen)), chosen)
            return result

        def from_data(x: Symbol, dy: Symbol, *, axes: Ints, keepdims: bool = True) -> Lazy:
            return apply(x, x.shape, dy, axes)

        def from_shape(dy: Symbol, *, shape: Ints, axes: Ints, keepdims: bool = True) -> Lazy:
            return apply(shape, shape, dy, axes)

        composite(**_gradient_options(name, function, reads))(from_data if reads else from_shape)
        return function

    return declare


def formula_gradient(name: str, *, reads: str) -> Callable[[Kernel], Kernel]:
    """Declare the gradient of a Reduce op over a formula of X, any Y, and dY, which reach it with the axes kept."""

    def declare(function: Kernel) -> Kernel:
        ports = ", ".join([*reads, "dY"])
        rows = unlisted_rowwise(f"Through{name}({ports}) -> dX", function, work=lambda x, *_: 4096 * x.size)

        def expansion(x: Symbol, *reduced: Symbol, axes: Ints, keepdims: bool = True) -> Lazy:
            chosen = checked_axes(axes, x.ndim)
            return Node(rows, x, *[reshaped(tensor, kept_shape(x.shape, chosen)) for tensor in reduced], axes=chosen)

        composite(**_gradient_options(name, function, reads))(expansion)
        return function

    return declare


def _kept(call: Site) -> Shape:
    x = call.inputs[0]
    return kept_shape(x.shape, checked_axes(call.attrs["axes"], x.ndim))


def reduction_gradient(
    name: str, *, reads: str, curvature: Curvature, work: int = 1024, scratch: int = 6
) -> Callable[[Kernel], Kernel]:
    """Declare the gradient of a Reduce op over a function of X, any Y, dY and the axes.

    Y and dY reach the function with the reduced axes kept. The result is dY times slopes that depend on X alone.
    """

    def gradient(call: Forward) -> Gradients:
        x, dy = Symbol("I", 0, *call.inputs[0]), Symbol("I", len(reads), *call.inputs[-1])
        axes = checked_axes(call.attrs["axes"], x.ndim)
        slopes = alike(call, f"{name}Gradient", *map(I, range(len(reads))), filled(call.inputs[-1], 1))
        dx = curvature(x, slopes, GO(0), axes) * reshaped(dy, kept_shape(x.shape, axes))
        return [dx, *[None] * (len(reads) - 1), summed(GO(0) * slopes, axes, call.attrs["keepdims"])]

    def declare(function: Kernel) -> Kernel:
        @op(
            **_gradient_options(name, function, reads),
            work=lambda x, *reduced: work * x.size,
            scratch=lambda x, *reduced: scratch * x.nbytes + 32 * reduced[-1].size,
            gradient=gradient,
            batch=times_slopes(_kept, along(*reads, "dY", axes="axes")),
        )
        def kernel(x: Array, *reduced: Array, axes: Ints, keepdims: bool = True) -> Array:
            chosen, ranked = checked_axes(axes, x.ndim), x.shape or (1,)
            kept = [tensor.reshape(kept_shape(ranked, chosen)) for tensor in reduced]
            result: Array = function(x.reshape(ranked), *kept, chosen)
            return result.reshape(x.shape)

        return function

    return declare
