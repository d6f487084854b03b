"""Reductions, running sums and products of matrices."""

import math
from typing import Any

import numpy as np

from opserve.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType
from opserve.tracing.elementwise import promoted, typed
from opserve.tracing.symbols import RULES, Recording, Rule, Symbol, hollow, rule, untraceable


def _axes(x: Symbol, axis: Any) -> list[int]:
    if axis is None:
        return list(range(x.ndim))
    np.squeeze(hollow([1] * x.ndim), axis)  # It refuses an axis that is out of range or repeated.
    return [int(each) % x.ndim for each in np.ravel(axis) if x.ndim]


def _reduced(op: str, x: Symbol, axis: Any, keepdims: bool) -> Symbol:
    axes = _axes(x, axis)
    shape = [1 if k in axes else size for k, size in enumerate(x.shape) if keepdims or k not in axes]
    return x.recording.emit(op, [x, axes], x.dtype, shape, keepdims=keepdims, noop_with_empty_axes=True)


def _result_dtype(function: Rule, x: Symbol, dtype: Any) -> DType:
    result: DType = function(np.ones(1, x.dtype), dtype=dtype).dtype
    return result


def _totalling(function: Rule, op: str) -> Rule:
    def record(_: Recording, a: Symbol, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Symbol:
        return _reduced(op, a.astype(_result_dtype(function, a, dtype)), axis, keepdims)

    return record


def _choosing(op: str, dtype: DType | None = None) -> Rule:
    def record(_: Recording, a: Symbol, axis: Any = None, *, keepdims: bool = False) -> Symbol:
        if dtype is None and any(not a.shape[k] for k in _axes(a, axis)):
            raise ValueError("An axis without elements has no largest or smallest one.")
        return _reduced(op, a.astype(dtype or a.dtype), axis, keepdims)

    return record


def _finding(op: str) -> Rule:
    def record(recording: Recording, a: Symbol, axis: Any = None, *, keepdims: bool = False) -> Any:
        axes, x = _axes(a, axis), a.astype(INT64) if a.dtype == BOOL else a
        x, along = (x.reshape(-1), 0) if axis is None else (x, axes[0])
        found = recording.emit(op, [x], INT64, x.shape[:along] + x.shape[along + 1 :], axis=along, keepdims=False)
        return np.expand_dims(found, axes) if keepdims else found

    return record


def _running(function: Rule, op: str) -> Rule:
    def record(recording: Recording, a: Symbol, axis: Any = None, dtype: Any = None) -> Symbol:
        x = (a.reshape(-1) if axis is None else a).astype(_result_dtype(function, a, dtype))
        return recording.emit(op, [x, np.int64(_axes(x, axis or 0)[0])], x.dtype, x.shape)

    return record


def _along_first_axis(record: Rule) -> Rule:
    """A ufunc's methods have another default than the functions."""

    def method(recording: Recording, a: Symbol, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Any:
        return record(
            recording, a if dtype is None else a.astype(dtype), axis, **({"keepdims": True} if keepdims else {})
        )

    return method


_REDUCTIONS: dict[Rule, Rule] = {
    np.sum: _totalling(np.sum, "ReduceSum"),
    np.prod: _totalling(np.prod, "ReduceProd"),
    np.mean: _totalling(np.mean, "ReduceMean"),
    **dict.fromkeys((np.max, np.amax), _choosing("ReduceMax")),
    **dict.fromkeys((np.min, np.amin), _choosing("ReduceMin")),
    np.any: _choosing("ReduceMax", BOOL),
    np.all: _choosing("ReduceMin", BOOL),
    np.argmax: _finding("ArgMax"),
    np.argmin: _finding("ArgMin"),
    np.cumsum: _running(np.cumsum, "CumSum"),
    np.cumprod: _running(np.cumprod, "CumProd"),
}
RULES.update(_REDUCTIONS)
_METHODS: dict[tuple[np.ufunc, str], Rule] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}
RULES.update({method: _along_first_axis(RULES[function]) for method, function in _METHODS.items()})


def _floating(x: Symbol) -> Any:
    return x if x.dtype in FLOATS else x.astype(FLOAT64)


@rule(np.var)
def _var(_: Recording, a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    count = math.prod(a.shape[k] for k in _axes(a, axis))
    return ((a - a.mean(axis, keepdims=True)) ** 2).sum(axis, keepdims=keepdims) / max(count - ddof, 0)


@rule(np.std)
def _std(_: Recording, a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(a.var(axis, ddof=ddof, keepdims=keepdims))


@rule(np.linalg.norm)
def _norm(_: Recording, x: Symbol, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, rank = _floating(x), len(_axes(x, axis))
    if ord is None or (ord, rank) in ((2, 1), ("fro", 2)):
        return _reduced("ReduceL2", x, axis, keepdims)
    if rank != 1 or isinstance(ord, str) or ord == 0:
        raise untraceable(f"np.linalg.norm with ord={ord!r} over {rank} axes")
    if math.isinf(ord):
        return _reduced("ReduceMax" if ord > 0 else "ReduceMin", abs(x), axis, keepdims)
    return _reduced("ReduceSum", abs(x) ** ord, axis, keepdims) ** (1 / ord)


@rule(np.linalg.det)
def _det(recording: Recording, a: Symbol) -> Symbol:
    return recording.emit("Det", [a := _floating(a)], a.dtype, a.shape[:-2])


@rule(np.matmul)
def _matmul(recording: Recording, *operands: Any) -> Symbol:
    (a, b), dtype = typed(recording, np.matmul, operands)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"The shapes {a.shape} and {b.shape} do not fit a matrix product.")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    return recording.emit("MatMul", [a, b], dtype, shape)


@rule(np.tensordot)
def _tensordot(recording: Recording, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = promoted(recording, [a, b])
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    ours, theirs = (_axes(x, tuple(np.ravel(named))) for x, named in ((a, ours), (b, theirs)))
    if (summed := [a.shape[k] for k in ours]) != [b.shape[k] for k in theirs]:
        raise ValueError(f"The shapes {a.shape} and {b.shape} differ along the axes that are summed.")
    a, b = np.moveaxis(a, ours, range(-len(ours), 0)), np.moveaxis(b, theirs, range(len(theirs)))
    rows, columns, inner = a.shape[: a.ndim - len(ours)], b.shape[len(ours) :], math.prod(summed)
    return (a.reshape(math.prod(rows), inner) @ b.reshape(inner, math.prod(columns))).reshape(rows + columns)


@rule(np.dot)
def _dot(recording: Recording, a: Any, b: Any) -> Any:
    a, b = recording.lifted(a), recording.lifted(b)
    return a * b if not (a.ndim and b.ndim) else a @ b if b.ndim <= 2 else np.tensordot(a, b, (-1, -2))


@rule(np.inner)
def _inner(recording: Recording, a: Any, b: Any) -> Any:
    a, b = recording.lifted(a), recording.lifted(b)
    return np.tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@rule(np.outer)
def _outer(recording: Recording, a: Any, b: Any) -> Any:
    return recording.lifted(a).reshape(-1, 1) * recording.lifted(b).reshape(-1)


@rule(np.trace)
def _trace(_: Recording, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


@rule(np.einsum)
def _einsum(recording: Recording, equation: Any, *operands: Any, optimize: Any = False) -> Symbol:
    if not isinstance(equation, str):
        raise untraceable("np.einsum without an equation")
    inputs = promoted(recording, operands)
    # NumPy works out the shape on tiny arrays, whose sizes are equal where these are.
    sizes = sorted({0, 1, *(size for x in inputs for size in x.shape)})
    tiny = np.einsum(equation, *(np.zeros([sizes.index(size) for size in x.shape], BOOL) for x in inputs))
    return recording.emit("Einsum", inputs, inputs[0].dtype, [sizes[k] for k in tiny.shape], equation=equation)
