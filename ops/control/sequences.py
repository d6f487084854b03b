"""Sequences and optional values. The plan knows what each holds, so only their tensors exist when it runs."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from ops.control.unfolding import Place, inlined, unfolding
from ops.control.windows import moved_axis
from ops.core.call import MAX_OUTPUTS
from ops.core.errors import require
from ops.core.registry import find
from ops.core.schema import Op
from ops.core.spec import Spec, checked_axis
from ops.graph.graph import Graph
from ops.graph.trace import Trace, UnsettledError
from opserve.dtypes import INT64


@dataclasses.dataclass(frozen=True)
class Items:
    """A sequence, as runs of items that are each one tensor, stacked along a first axis.

    So the items that a loop appends are one value, however many rounds it takes.
    """

    runs: tuple[int, ...] = ()
    after: object = None
    """In the body of a loop, stands for the items that earlier rounds left. They can only be appended to."""


def held(trace: Trace, contents: Items | None) -> int:
    """A new value that is a sequence, or with None an empty optional."""
    trace.containers[value := trace.fresh()] = contents
    return value


def item_of(trace: Trace, run: int) -> Spec:
    spec = trace.specs[run]
    return Spec(spec.dtype, spec.shape[1:])


def as_run(trace: Trace, item: int) -> int:
    return trace.reshaped(item, (1, *trace.specs[item].shape))


def joined(at: Place, parts: Sequence[int], axis: int = 0) -> int:
    return parts[0] if len(parts) == 1 else at.apply(find("Concat"), parts, axis=axis)[0]


def as_one_run(at: Place, runs: Sequence[int]) -> int:
    """For a loop that is planned once, which needs the items to be alike."""
    if len({item_of(at.trace, run) for run in runs}) != 1:
        raise UnsettledError
    return joined(at, runs)


def sliced(trace: Trace, value: int, start: int, stop: int, axis: int = 0) -> int:
    if stop - start == trace.specs[value].shape[axis]:
        return value
    return trace.apply("Slice", value, *[trace.constant(np.array([x], INT64)) for x in (start, stop, axis)])


def _items(at: Place, value: int) -> Items:
    items: Items = at.trace.containers.get(value)  # type: ignore[assignment]
    require(items is not None, "sequence", "needs its first input to be a sequence.", "unsupported_dtype")
    return items


def _runs(at: Place, value: int) -> tuple[int, ...]:
    if (items := _items(at, value)).after is not None:
        raise UnsettledError
    return items.runs


def _length(trace: Trace, runs: Sequence[int]) -> int:
    return sum(trace.specs[run].shape[0] for run in runs)


def _between(trace: Trace, runs: Sequence[int], start: int, stop: int) -> list[int]:
    parts = []
    for run in runs:
        count = trace.specs[run].shape[0]
        if max(start, 0) < min(stop, count):
            parts.append(sliced(trace, run, max(start, 0), min(stop, count)))
        start, stop = start - count, stop - count
    return parts


def _item(trace: Trace, runs: Sequence[int], index: int) -> int:
    (run,) = _between(trace, runs, index, index + 1)
    return trace.reshaped(run, item_of(trace, run).shape)


def _position(at: Place, position: int | None, length: int, last: int) -> int:
    index = last if position is None else int(at.trace.value(at.scalar(position, "position", "i")))
    detail = f"has the position {index}, which is out of range for a sequence of {length}."
    require(-length <= index <= last and last >= 0, "position", detail, "invalid_value")
    return index + length if index < 0 else index


def _empty(at: Place, *, dtype: int = 1) -> int:
    return held(at.trace, Items())


def _construct(at: Place, *tensors: int) -> int:
    return held(at.trace, Items(tuple(as_run(at.trace, at.tensor(x, "inputs")) for x in tensors)))


def _insert(at: Place, sequence: int, tensor: int, position: int | None) -> int:
    trace, run = at.trace, as_run(at.trace, at.tensor(tensor, "tensor"))
    if position is None:
        items = _items(at, sequence)
        return held(trace, Items((*items.runs, run), items.after))
    length = _length(trace, runs := _runs(at, sequence))
    index = _position(at, position, length, length)
    return held(trace, Items((*_between(trace, runs, 0, index), run, *_between(trace, runs, index, length))))


def _erase(at: Place, sequence: int, position: int | None) -> int:
    trace, runs = at.trace, _runs(at, sequence)
    length = _length(trace, runs)
    index = _position(at, position, length, length - 1)
    return held(trace, Items((*_between(trace, runs, 0, index), *_between(trace, runs, index + 1, length))))


def _at(at: Place, sequence: int, position: int) -> int:
    trace, runs = at.trace, _runs(at, sequence)
    if not trace.is_settled(position):
        return at.apply(find("Gather"), [as_one_run(at, runs), at.scalar(position, "position", "i")])[0]
    length = _length(trace, runs)
    return _item(trace, runs, _position(at, position, length, length - 1))


def _count(at: Place, sequence: int) -> int:
    return at.trace.constant(np.array(_length(at.trace, _runs(at, sequence)), INT64))


def _split(at: Place, data: int, split: int | None, *, axis: int = 0, keepdims: bool = True) -> int:
    trace = at.trace
    shape = trace.specs[at.tensor(data, "input")].shape
    size = shape[axis := checked_axis(axis, len(shape))]
    given = np.array(1) if split is None else trace.value(at.tensor(split, "split"))
    require(given.dtype.kind == "i" and given.ndim < 2, "split", "needs split to be an integer or a list of them.")
    if given.ndim:
        fits = given.size <= MAX_OUTPUTS and (given >= 0).all() and sum(given.tolist()) == size
        require(fits, "split", f"needs at most {MAX_OUTPUTS:,} sizes that add up to {size}.", "invalid_value")
        groups = [(len(list(equal)), width) for width, equal in itertools.groupby(given.tolist())]
    else:
        require(given > 0, "split", "needs split to be positive.", "invalid_value")
        whole, rest = divmod(size, int(given))
        groups = [(whole, int(given)), (int(rest > 0), rest)]
    runs, start = [], 0
    for count, width in groups:
        if count:
            part = sliced(trace, data, start, start := start + count * width, axis)
            widths = (width,) if keepdims or split is not None else ()
            part = trace.reshaped(part, (*shape[:axis], count, *widths, *shape[axis + 1 :]))
            runs.append(moved_axis(trace, part, axis, 0))
    return held(trace, Items(tuple(runs)))


def _concat(at: Place, sequence: int, *, axis: int, new_axis: bool = False) -> int:
    trace, runs = at.trace, _runs(at, sequence)
    require(runs, "sequence", "needs a sequence that is not empty.", "invalid_value")
    parts = []
    for run in runs:
        count, *shape = trace.specs[run].shape
        place = checked_axis(axis, len(shape) + new_axis)
        parts.append(moved_axis(trace, run, 0, place))
        if not new_axis:
            shape[place] *= count
            parts[-1] = trace.reshaped(parts[-1], tuple(shape))
    return joined(at, parts, axis)


def map_op(body: Graph, formals: int) -> Op:
    """SequenceMap. Its inputs end with the outer values that the body reads."""

    def unfold(at: Place, *given: int) -> list[int]:
        trace, length = at.trace, _length(at.trace, _runs(at, given[0]))
        mapped = {k: _runs(at, x) for k, x in enumerate(given[:formals]) if x in trace.containers}
        fits = all(_length(trace, runs) == length for runs in mapped.values())
        require(fits, "inputs", "needs sequences of one length.")
        results: list[list[int]] = [[] for _ in body.outputs]
        for index in range(length):
            arguments = [_item(trace, mapped[k], index) if k in mapped else x for k, x in enumerate(given)]
            for runs, value in zip(results, inlined(trace, body, arguments), strict=True):
                runs.append(as_run(trace, at.tensor(value, "each output of the body")))
        return [held(trace, Items(tuple(runs))) for runs in results]

    return unfolding("SequenceMap(inputs...) -> outputs...", unfold)


def _optional(at: Place, element: int | None) -> int:
    return held(at.trace, None) if element is None else element


def _is_present(trace: Trace, value: int | None) -> bool:
    return value is not None and trace.containers.get(value, value) is not None


def _has_element(at: Place, optional: int | None) -> int:
    return at.trace.constant(np.array(_is_present(at.trace, optional)))


def _element(at: Place, optional: int) -> int:
    require(_is_present(at.trace, optional), "input", "is given an optional value that is empty.", "invalid_value")
    return optional


CONTAINER_OPS = {
    op.name: op
    for op in (
        unfolding("SequenceEmpty() -> sequence", _empty),
        unfolding("SequenceConstruct(inputs...) -> sequence", _construct),
        unfolding("SequenceInsert(sequence, tensor, position?) -> longer", _insert, ["position"]),
        unfolding("SequenceErase(sequence, position?) -> shorter", _erase, ["position"]),
        unfolding("SequenceAt(sequence, position) -> tensor", _at, ["position"]),
        unfolding("SequenceLength(sequence) -> length", _count),
        unfolding("SplitToSequence(input, split?) -> sequence", _split, ["split"]),
        unfolding("ConcatFromSequence(sequence) -> tensor", _concat),
        unfolding("Optional(input?) -> optional", _optional),
        unfolding("OptionalHasElement(input?) -> output", _has_element),
        unfolding("OptionalGetElement(input) -> output", _element),
    )
}
