"""Jacobians and Hessians: a derivative along one direction, batched over a basis."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ops.core.call import MAX_OUTPUTS
from ops.core.declare import unlisted_rowwise
from ops.core.errors import LimitError, OpError
from ops.core.spec import Shape, Spec
from ops.graph.graph import Origin
from ops.transforms.batch import CHUNK_BYTES, Batcher
from ops.transforms.forward import pushed
from ops.transforms.repeated import once_for_all
from ops.transforms.reverse import adjoints, pulled, summed_to
from ops.transforms.rules import Link, Rules
from opserve.dtypes import MAX_RANK, DType, widened

_FOLDED_WORK = 500_000_000
_ROW_DOT = unlisted_rowwise(
    "RowDot(A, B) -> Y",
    lambda a, b: np.sum(a * b, axis=-1, keepdims=True),
    shape=lambda a, b: (*np.broadcast_shapes(a.shape, b.shape)[:-1], 1),
    flops=2,
)


class Matrices:
    """With `samples`, axis 0 holds that many independent ones. One direction then moves them all at once."""

    def __init__(self, rules: Rules, batcher: Batcher, samples: int | None) -> None:
        self._trace = rules.trace
        self._rules = rules
        self._batcher = batcher
        self._lead: Shape = () if samples is None else (samples,)
        self._samples = math.prod(self._lead)

    def _shape(self, value: int) -> Shape:
        """That of one sample."""
        return self._trace.specs[value].shape[len(self._lead) :]

    def _size(self, value: int) -> int:
        return math.prod(self._shape(value))

    def _spec(self, what: str, dtype: DType, *values: int) -> Spec:
        shape = self._lead + tuple(size for value in values for size in self._shape(value))
        if len(shape) > MAX_RANK:
            raise LimitError("rank_limit", f"The {what} would be past the fixed limit of {MAX_RANK} on rank.")
        if math.prod(filter(None, shape)) >= 2**56:
            raise LimitError("memory_limit", f"The {what} would be past any memory limit (OPSERVE_MAX_MEMORY).")
        return Spec(dtype, shape)

    def _sweep(
        self, value: int, along: Callable[[int], Sequence[int | None]], specs: Sequence[Spec], last: bool = False
    ) -> list[int]:
        """The matrices whose rows, or with `last` whose columns, `along` gives for each unit direction of `value`."""
        trace, size = self._trace, self._size(value)
        rows: dict[int, int] = {}
        if size and self._samples:
            spec, positions = trace.specs[value], self._positions(size)
            index, indices = trace.placeholder(Spec(trace.specs[positions].dtype, ()), True), trace.marked(positions)
            trace.chained.add(indices)
            hot = trace.apply("Equal", trace.reshaped(positions, self._shape(value)), index)
            unit = trace.cast(hot, widened(spec.dtype))
            found = along(direction := trace.expanded(unit, spec.shape))
            for k, row in enumerate(found):
                if row is not None and specs[k].size:
                    rows[k] = trace.cast(self._by_sample(row), specs[k].dtype)
            made = list(rows.values())
            if self._samples > 1:
                made = once_for_all(trace, direction, trace.reshaped(unit, (1, *self._shape(value))), made)
            rows = dict(zip(rows, self._batcher.mapped({index: indices}, made), strict=True))
            self._fold(indices, rows.values())
        order = [1, 2, 0] if last else [1, 0, 2]
        return [
            trace.reshaped(trace.apply("Transpose", rows[k], perm=order), spec.shape)
            if k in rows
            else trace.filled(spec, 0)
            for k, spec in enumerate(specs)
        ]

    def _fold(self, basis: int, results: Iterable[int]) -> None:
        """A basis times a model's first or last weights is the same for every request, so the plan keeps it."""
        trace = self._trace
        for call, inputs, outputs, _ in trace.steps_between([basis], results):
            small = sum(spec.nbytes for spec in call.outputs) <= CHUNK_BYTES and call.work <= _FOLDED_WORK
            if small and trace.foldable.issuperset(value for value in inputs if value is not None):
                trace.foldable.update(outputs)

    def _by_sample(self, value: int) -> int:
        return self._trace.reshaped(value, (self._samples, self._trace.specs[value].size // self._samples))

    def _positions(self, size: int) -> int:
        dtype = np.int32 if size < 2**31 else np.int64
        return self._trace.apply("Range", *[self._trace.constant(np.array(bound, dtype)) for bound in (0, size, 1)])

    def jacobians(self, output: int, wrt: Sequence[int]) -> list[int]:
        """By the mode that has fewer directions to take, or by reverse mode where an op has no other."""
        rules, specs = self._rules.hoisting(), self._trace.specs
        shapes = {x: self._spec("Jacobian", specs[x].dtype, output, x) for x in wrt}

        def columns(x: int) -> int:
            return self._sweep(x, lambda dx: [pushed(rules, {x: dx}, [output]).get(output)], [shapes[x]], True)[0]

        if sum(map(self._size, shapes)) < self._size(output):
            try:
                made = {x: columns(x) for x in shapes}
                return [made[x] for x in wrt]
            except OpError as error:
                if error.code != "no_gradient":
                    raise
        return self._sweep(
            output, lambda dy: [*map(adjoints(rules, [(output, dy)], wrt).get, wrt)], [shapes[x] for x in wrt]
        )

    def hessians(self, wrt: Sequence[int], outputs: Sequence[int], found: Mapping[int, int]) -> list[int]:
        """The block of every pair, row by row, given the `adjoints`. This is forward mode over reverse mode."""
        rules, specs = self._rules.hoisting(), self._trace.specs
        if len(wrt) ** 2 > MAX_OUTPUTS:
            detail = f"A full Hessian has a block for each pair of wrt, and they may be at most {MAX_OUTPUTS:,}."
            raise OpError("arity", detail, ("wrt",))
        if len(wrt) == 1 and not self._lead and (whole := self._from_bends(wrt[0], outputs, found)) is not None:
            return [whole]

        def row(a: int) -> list[int]:
            def along(da: int) -> list[int | None]:
                moved = pushed(rules, {a: da}, [found[b] for b in wrt if b in found])
                return [moved.get(found[b]) if b in found else None for b in wrt]

            return self._sweep(a, along, [self._spec("Hessian", _common(specs[a], specs[b]), a, b) for b in wrt])

        return [block for a in wrt for block in row(a)]

    def _bends(self, path: Sequence[Link], x: int, found: Mapping[int, int]) -> list[tuple[int, int]]:
        """Each input of a step that is not linear, with what the step passes back to it from a gradient held fixed.

        The curvature along u and v is the sum over these pairs of the first's tangent along u times the second's along
        v. So a direction costs one tangent forward, and nothing backward.
        """
        trace, pairs = self._trace, []
        for link in path:
            arriving = [trace.stopped(found[y]) if y in found else None for y in link.step.outputs]
            if any(gradient is not None for gradient in arriving):
                for k, part in pulled(self._rules, link, arriving).items():
                    pairs.append((link.varying[k], summed_to(trace, part, trace.specs[link.varying[k]])))
        moving = {x, *(y for step, _ in self._rules.path([x], [part for _, part in pairs]) for y in step.outputs)}
        return [(value, part) for value, part in pairs if part in moving and trace.specs[value].size]

    def _moved(self, x: int, dx: int, bends: Sequence[tuple[int, int]]) -> Mapping[int, int]:
        return pushed(self._rules.hoisting(), {x: dx}, [value for pair in bends for value in pair])

    def _from_bends(self, x: int, outputs: Sequence[int], found: Mapping[int, int]) -> int | None:
        """The whole Hessian, if there are so few directions that pairing them costs less than carrying them back."""
        trace, path, count = self._trace, self._rules.path([x], outputs), self._size(x)
        spec, dtype = self._spec("Hessian", trace.specs[x].dtype, x, x), widened(trace.specs[x].dtype)
        bends = self._bends(path, x, found)
        values = [value for pair in bends for value in pair]
        held = count * sum(trace.specs[value].size for value in values)
        if not 0 < held < sum(step.call.flops for step, _ in path) or not self._batcher.may_hold(count, held * 8):
            return None
        shapes = [Spec(dtype, (count, trace.specs[value].size)) for value in values]
        rows = self._sweep(x, lambda dx: [*map(self._moved(x, dx, bends).get, values)], shapes)
        terms = [trace.apply("Gemm", u, v, transB=True) for u, v in zip(rows[::2], rows[1::2], strict=True)]
        return trace.reshaped(trace.cast(self._total(terms), spec.dtype), spec.shape)

    def diagonal(self, x: int, outputs: Sequence[int], found: Mapping[int, int], strides: Mapping[int, int]) -> int:
        """The Hessian's diagonal, widened. `found` holds the `adjoints`, and `strides` places any samples."""
        trace, bends = self._trace, self._bends(self._rules.path([x], outputs), x, found)
        dtype = widened(trace.specs[x].dtype)

        def along(dx: int) -> list[int | None]:
            moved, terms = self._moved(x, dx, bends), []
            for value, part in bends:
                stride = strides.get(value) if self._lead else trace.specs[value].size
                if stride and value in moved and part in moved:
                    terms.append(trace.cast(self._dot(moved[value], moved[part], stride), dtype))
            return [self._total(terms) if terms else None]

        return self._sweep(x, along, [self._spec("Hessian", dtype, x)])[0]

    def _total(self, terms: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._trace.apply, "Add"), terms)

    def trace_of(self, diagonal: int) -> int:
        trace, spec = self._trace, self._trace.specs[diagonal]
        if not spec.size:
            return trace.filled(Spec(spec.dtype, self._lead), 0)
        return trace.reshaped(self._sum(diagonal, self._size(diagonal)), self._lead)

    def _dot(self, a: int, b: int, stride: int) -> int:
        """Each sample's sum of products. A sum along rows joins the loop that makes the factors."""
        trace, shape = self._trace, self._trace.specs[a].shape
        if not shape or stride % shape[-1]:
            return self._sum(trace.apply("Mul", a, b), stride)
        return self._sum(trace.add(_ROW_DOT, [a, b], {}, Origin())[0], stride // shape[-1])

    def _sum(self, value: int, stride: int) -> int:
        """Each sample's total, as a column."""
        trace, count = self._trace, self._samples
        if (size := trace.specs[value].size) > count:
            runs = trace.reshaped(value, (size // (count * stride), count, stride))
            value = trace.apply("ReduceSum", runs, trace.constant(np.array([0, 2])))
        return trace.reshaped(value, (count, 1))


def _common(a: Spec, b: Spec) -> DType:
    return a.dtype if a.dtype == b.dtype else np.result_type(widened(a.dtype), widened(b.dtype))
