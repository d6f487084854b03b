"""Reshaping, joining and indexing."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.dtypes import BOOL, INT64
from opserve.tracing.elementwise import promoted
from opserve.tracing.symbols import RULES, Recording, Rule, Symbol, holds_symbols, hollow, rule, untraceable


def _reshaped(x: Symbol, shape: Sequence[int]) -> Symbol:
    same = tuple(shape) == x.shape
    return (x if same else x.recording.emit("Reshape", [x, list(shape)], x.dtype, shape, allowzero=True)).viewing(x)


def _reshaping(function: Rule) -> Rule:
    def record(recording: Recording, a: Any, *arguments: Any, **keywords: Any) -> Symbol:
        if any(isinstance(order, str) and order != "C" for order in (*arguments, *keywords.values())):
            raise untraceable(f"np.{function.__name__} in another order than C's")
        if function in (np.atleast_1d, np.atleast_2d) and arguments:
            raise untraceable(f"np.{function.__name__} of several arrays")
        return _reshaped(a, function(hollow(a.shape), *arguments, **keywords).shape)

    return record


def _transposing(function: Rule) -> Rule:
    def record(recording: Recording, a: Symbol, *arguments: Any, **keywords: Any) -> Symbol:
        # Where each axis has its own number for a length, the new shape is the permutation.
        order = function(hollow(range(a.ndim)), *arguments, **keywords).shape
        return recording.emit("Transpose", [a], a.dtype, [a.shape[k] for k in order], perm=order).viewing(a)

    return record


def _triangle(function: Rule) -> Rule:
    return lambda _, m, k=0: np.where(function(np.ones(m.shape[-2:], BOOL), k), m, np.zeros((), m.dtype))


def _filling(number: float) -> Rule:
    return lambda recording, a, dtype=None: _full_like(recording, a, number, dtype)


RULES.update(
    {f: _reshaping(f) for f in (np.reshape, np.ravel, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d)}
)
RULES.update({f: _transposing(f) for f in (np.transpose, np.swapaxes, np.moveaxis)})
RULES[np.shape] = lambda _, a: a.shape
RULES[np.ndim] = lambda _, a: a.ndim
RULES[np.size] = lambda _, a, axis=None: np.size(hollow(a.shape), axis)
RULES[np.copy] = lambda _, a: a.copy()
RULES.update({np.zeros_like: _filling(0), np.ones_like: _filling(1)})
RULES.update({f: _triangle(f) for f in (np.triu, np.tril)})


@rule(np.full_like)
def _full_like(recording: Recording, a: Symbol, fill_value: Any, dtype: Any = None) -> Any:
    return _broadcast_to(recording, recording.lifted(fill_value, np.dtype(dtype or a.dtype)), a.shape).copy()


@rule(np.broadcast_to)
def _broadcast_to(recording: Recording, array: Any, shape: Any) -> Symbol:
    x = recording.lifted(array)
    shape = np.broadcast_to(hollow(x.shape), shape).shape
    return (x if shape == x.shape else recording.emit("Expand", [x, list(shape)], x.dtype, shape)).viewing(x)


@rule(np.broadcast_arrays)
def _broadcast_arrays(recording: Recording, *arrays: Any) -> tuple[Symbol, ...]:
    inputs = [recording.lifted(x) for x in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return tuple(_broadcast_to(recording, x, shape) for x in inputs)


@rule(np.concatenate)
def _concatenate(recording: Recording, arrays: Any, axis: int | None = 0) -> Symbol:
    inputs = promoted(recording, [recording.lifted(x) for x in arrays])
    if axis is None:
        inputs, axis = [x.reshape(-1) for x in inputs], 0
    shape = np.concatenate([hollow(x.shape) for x in inputs], axis).shape
    return recording.emit("Concat", inputs, inputs[0].dtype, shape, axis=axis)


@rule(np.stack)
def _stack(recording: Recording, arrays: Any, axis: int = 0) -> Any:
    return _concatenate(recording, [np.expand_dims(recording.lifted(x), axis) for x in arrays], axis)


@rule(np.vstack)
def _vstack(recording: Recording, arrays: Any) -> Any:
    return _concatenate(recording, [np.atleast_2d(recording.lifted(x)) for x in arrays])


@rule(np.hstack)
def _hstack(recording: Recording, arrays: Any) -> Any:
    inputs: list[Any] = [np.atleast_1d(recording.lifted(x)) for x in arrays]
    return _concatenate(recording, inputs, int(inputs[0].ndim > 1))


@rule(np.column_stack)
def _column_stack(recording: Recording, arrays: Any) -> Any:
    return _concatenate(recording, [x.reshape(-1, 1) if x.ndim < 2 else x for x in map(recording.lifted, arrays)], 1)


def _along(x: Symbol, axis: int, key: Any) -> Symbol:
    return x[(*[slice(None)] * range(x.ndim)[axis], key)]


def _splitting(function: Rule) -> Rule:
    def record(_: Recording, ary: Symbol, indices_or_sections: Any, axis: int = 0) -> list[Symbol]:
        parts = function(np.arange(ary.shape[axis]), indices_or_sections)
        return [_along(ary, axis, slice(part[0], part[-1] + 1) if len(part) else slice(0)) for part in parts]

    return record


RULES.update({f: _splitting(f) for f in (np.split, np.array_split)})


@rule(np.take)
def _take(recording: Recording, a: Any, indices: Any, axis: int | None = None) -> Any:
    x = recording.lifted(a)
    return (x.reshape(-1)[indices] if axis is None else _along(x, axis, indices)).copy()


@rule(np.take_along_axis)
def _take_along_axis(recording: Recording, arr: Any, indices: Any, axis: int = -1) -> Symbol:
    key: list[Any] = list(np.indices(arr.shape, sparse=True))
    key[axis] = indices
    return recording.lifted(arr)[tuple(key)]


@rule(np.repeat)
def _repeat(recording: Recording, a: Symbol, repeats: Any, axis: int | None = None) -> Any:
    return _take(recording, a, np.repeat(np.arange(a.size if axis is None else a.shape[axis]), repeats), axis)


@rule(np.roll)
def _roll(recording: Recording, a: Symbol, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(recording, a.reshape(-1), shift, 0).reshape(a.shape)
    for steps, along in np.broadcast(shift, axis):
        a = _take(recording, a, np.roll(np.arange(a.shape[along]), steps), along)
    return a


@rule(np.tile)
def _tile(recording: Recording, a: Symbol, reps: Any) -> Symbol:
    shape, counts = np.tile(hollow(a.shape), reps).shape, np.ravel(reps).tolist()
    x = _reshaped(a, (1,) * (len(shape) - a.ndim) + a.shape)
    return recording.emit("Tile", [x, [1] * (len(shape) - len(counts)) + counts], a.dtype, shape)


@rule(np.flip)
def _flip(_: Recording, m: Symbol, axis: Any = None) -> Symbol:
    flipped = range(m.ndim) if axis is None else [range(m.ndim)[k] for k in np.ravel(axis)]
    return m[tuple(slice(None, None, -1 if k in flipped else 1) for k in range(m.ndim))]


@rule(np.diff)
def _diff(_: Recording, a: Any, n: int = 1, axis: int = -1) -> Any:
    for _order in range(n):
        later, earlier = _along(a, axis, slice(1, None)), _along(a, axis, slice(-1))
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@rule(np.diagonal)
def _diagonal(_: Recording, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x = np.moveaxis(a, (axis1, axis2), (-2, -1))
    steps = np.arange(np.diagonal(hollow(x.shape[-2:]), offset).size)
    return x[..., steps + max(-offset, 0), steps + max(offset, 0)].viewing(a)


@rule(np.pad)
def _pad(recording: Recording, array: Symbol, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        raise untraceable(f"np.pad in the mode {mode!r}" if mode != "constant" else "np.pad with several constants")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if mode == "constant":
        inputs = [array, widths.T.ravel().tolist(), recording.lifted(constant_values, array.dtype)]
        return recording.emit("Pad", inputs, array.dtype, np.pad(np.zeros(array.shape, BOOL), widths).shape)
    for axis, width in enumerate(widths):
        array = _take(recording, array, np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
    return array


def _index_parts(recording: Recording, x: Symbol, key: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The key with arrays for lists and places for masks, and the shape that NumPy gives it."""
    parts: list[Any] = []
    checked: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if holds_symbols(part):
            if (part := recording.lifted(part)).dtype == BOOL:
                raise untraceable("Indexing by a traced mask", "Its shape would depend on values. Use np.where.")
            parts.append(part)
            checked.append(np.broadcast_to(np.zeros((), part.dtype), part.shape))
            continue
        checked.append(part)
        if part is None or part is ... or isinstance(part, slice):
            parts.append(part)
        elif (array := np.asarray(part)).dtype != BOOL:
            parts.append(array.astype(INT64) if array.ndim else int(array))
        elif array.ndim:
            parts += array.nonzero()
        else:
            raise untraceable("Indexing by one boolean")
    return parts, hollow(x.shape)[tuple(checked)].shape


def _sliced(x: Symbol, slices: Sequence[slice]) -> Symbol:
    ranges = [range(size)[part] or range(0) for size, part in zip(x.shape, slices, strict=True)]
    if not (cut := {k: kept for k, kept in enumerate(ranges) if kept != range(x.shape[k])}):
        return x
    # A range that runs back to the first element ends at -1, which Slice would count from the end.
    ends = [kept.stop if kept.stop >= 0 else -x.shape[k] - 1 for k, kept in cut.items()]
    starts, steps = ([getattr(kept, field) for kept in cut.values()] for field in ("start", "step"))
    return x.recording.emit("Slice", [x, starts, ends, list(cut), steps], x.dtype, list(map(len, ranges)))


@rule(np.ndarray.__getitem__)
def _indexed(recording: Recording, x: Any, key: Any) -> Any:
    parts, shape = _index_parts(recording, x, key)
    picks = [isinstance(part, int | np.ndarray | Symbol) for part in parts]
    are_neighbours = sum(picking for picking, _ in itertools.groupby(picks)) == 1
    at = next((k for k, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    if not any(isinstance(part, np.ndarray | Symbol) for part in parts):
        slices = [slice(k, k + 1 or None) if isinstance(k, int) else k for k in parts if k is not None]
        result = _reshaped(_sliced(x, slices), shape)
        return result.viewing(x) if shape else result.copy()

    x = _sliced(x, [part if isinstance(part, slice) else slice(None) for part in parts if part is not None])
    x = np.expand_dims(x, [k for k, part in enumerate(parts) if part is None])
    indices = {k: recording.lifted(i, INT64) for k, i in enumerate(parts) if isinstance(i, int | np.ndarray | Symbol)}
    first = min(indices)
    if len(indices) == 1:
        return recording.emit("Gather", [x, indices[first]], x.dtype, shape, axis=first)
    places = _stack(recording, _broadcast_arrays(recording, *indices.values()), -1)
    x, rank = np.moveaxis(x, list(indices), range(len(indices))), places.ndim - 1
    picked: Any = recording.emit("GatherND", [x, places], x.dtype, places.shape[:-1] + x.shape[len(indices) :])
    # Arrays that stand side by side in a key leave their axes in their place.
    return np.moveaxis(picked, range(rank), range(first, first + rank)) if are_neighbours and first else picked
