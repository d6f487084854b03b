"""The nest of loops that carries a formula's steps over its arrays, as the text of one LLVM function."""

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import numpy as np

from ops.formula.lowering import Scheduled, scheduled, usual_path
from ops.formula.term import REDUCTIONS, SCANS, Term, make, ordered, row_terms, stages_of
from ops.formula.vectors import Assembly, Lanes, scalar_type
from ops.formula.walk import SUM_LANES, Pattern
from opserve.dtypes import BOOL

Pointers = Sequence[str]
Visit = Callable[[Lanes, Pointers, str | None], None]
"""Emits the work on one vector. Given a label, it skips the careful side of each `rarely`, and jumps to the label if a
lane needs one."""

WIDEST = 64
MOST_STASHED = 4
"""How many values the passes over a row may store for later passes."""
# A value of at most this many steps is recomputed in each pass, and not stored.
_CHEAP = 10
# If one vector needs the careful side of a `rarely`, the next ones often do too, so this many skip the fast path.
_CAREFUL_RUN = 4
# The elements by which a loop that prefetches looks ahead.
_AHEAD = 512


class _Scope:
    """The values at hand for one vector. Inside a pass over a row, `outer` has those of the row."""

    def __init__(self, lanes: Lanes, pointers: Pointers, outer: "_Scope | None" = None) -> None:
        self.lanes = lanes
        self.pointers = pointers
        self.outer = outer
        self.values: dict[Term, str] = {}

    def __getitem__(self, term: Term) -> str:
        if term in self.values or self.outer is None:
            return self.values[term]
        value = self.outer[term]
        return (
            value if self.outer.lanes.width == self.lanes.width else self.lanes.widened(scalar_type(term.dtype), value)
        )


class Nest:
    """`loop(arrays, table, box, parameters)`: see `ops.formula.loop` for what each holds."""

    def __init__(self, results: Sequence[Term], pattern: Pattern, register_bytes: int) -> None:
        self._results, self._pattern = results, pattern
        self._code = code = Assembly()
        order = ordered(results)
        self._narrow = register_bytes // 4
        # Several registers at once give the processor independent work. AVX-512 has twice as many.
        self._wide = self._narrow * (4 if register_bytes == 64 else 2)
        self._per_row = (
            row_terms(order, [k for k, flag in enumerate(pattern.per_row) if flag]) if pattern.reduced else set()
        )
        self._stage = stages_of(order)
        self._row_args = functools.cache(self._find_row_args)

        count = len(pattern.steps)
        numbers = (code.let(f"load i64, ptr {code.offset('%table', k, 8)}, align 1") for k in itertools.count())
        self._lengths = [next(numbers) for _ in range(pattern.reduced)]
        self._strides = [[next(numbers) for _ in range(pattern.kept + pattern.reduced)] for _ in range(count)]
        self._lane_axis = pattern.kept + pattern.reduced * pattern.along - 1
        self._first_output = count - len(results)
        self._stash = self._data(count) if pattern.reduced else ""
        box = [code.let(f"load i64, ptr {code.offset('%box', k, 8)}, align 1") for k in range(2 * pattern.kept)]
        bounds = list(enumerate(zip(box[::2], box[1::2], strict=True)))
        self._loops(
            bounds,
            Lanes(code, 1),
            [self._data(k) for k in range(count)],
            self._row if pattern.reduced else self._elements,
        )

    def text(self) -> str:
        code = self._code
        head = "define void @loop(ptr %arrays, ptr %table, ptr %box, ptr noalias readonly %parameters) nounwind {"
        seldom = '!0 = !{!"branch_weights", i32 1, i32 1000}'
        return "\n".join([head, *code.variables, *code.lines, "ret void", "}", *code.declarations, seldom])

    def _data(self, position: int) -> str:
        """An array's memory, read from the tuple and the array objects themselves: asking Python takes 1 µs each."""
        code = self._code
        array = code.let(f"load ptr, ptr {code.offset('%arrays', tuple.__basicsize__ + 8 * position)}")
        return code.let(f"load ptr, ptr {code.offset(array, object.__basicsize__)}")

    def _loops(
        self, bounds: Sequence[tuple[int, tuple[str, str]]], lanes: Lanes, pointers: Pointers, visit: Visit
    ) -> None:
        if not bounds:
            return visit(lanes, pointers, None)
        code, (axis, (start, stop)) = self._code, bounds[0]

        def at(index: str) -> Pointers:
            strides = [strides[axis] for strides in self._strides]
            return [code.offset(pointer, index, stride) for pointer, stride in zip(pointers, strides, strict=True)]

        if axis != self._lane_axis:
            with code.counting(start, stop) as index:
                return self._loops(bounds[1:], lanes, at(index), visit)
        wide, narrow = (SUM_LANES, SUM_LANES) if self._pattern.along else (self._wide, self._narrow)
        counter = code.variable("i64", start)

        def below(limit: str, room: int) -> Callable[[], str]:
            return lambda: code.let(f"icmp sle i64 {code.let(f'add nsw i64 {position()}, {room}')}, {limit}")

        def position() -> str:
            return code.let(f"load i64, ptr {counter}")

        def advance(lanes: Lanes, escape: str | None) -> None:
            for ahead in range(_AHEAD, _AHEAD + lanes.width, 16) if escape and self._pattern.prefetches else ():
                self._prefetch(at(code.let(f"add nsw i64 {position()}, {ahead}")))
            visit(lanes, at(position()), escape)
            code.do(f"store i64 {code.let(f'add nsw i64 {position()}, {lanes.width}')}, ptr {counter}")

        # Full vectors take the fast path. The end of the axis, and vectors that need the careful side of a `rarely`,
        # take a slower path with masks.
        with code.repeating(below(stop, 1)):
            with code.repeating(below(stop, wide)) as end:
                advance(Lanes(code, wide), end)
            ahead = code.let(f"add nsw i64 {position()}, {_CAREFUL_RUN * wide}")
            limit = code.call("i64", "smin.i64", ("i64", ahead), ("i64", stop))
            with code.repeating(below(limit, 1)):
                return advance(Lanes(code, narrow).first(code.let(f"sub i64 {limit}, {position()}")), None)

    def _prefetch(self, pointers: Pointers) -> None:
        """A prefetch never faults, so it may point past the end of an array."""
        for pointer, step in zip(pointers, self._pattern.steps, strict=True):
            if step == 1:
                self._code.call("void", "prefetch.p0", ("ptr", pointer), ("i32", "0"), ("i32", "3"), ("i32", "1"))

    def _compute(self, targets: Sequence[Term], known: Container[Term], scope: _Scope, escape: str | None) -> None:
        if escape is None:
            return self._run(scheduled(targets, known), scope)
        usual, doubts = usual_path(targets, known)
        if doubts:
            doubts = [functools.reduce(lambda a, b: make("bitwise_or", BOOL, (a, b)), doubts)]
        self._run(scheduled([*usual, *doubts], known), scope)
        if doubts:
            self._code.leave_if(scope.lanes.any(scope[doubts[0]]), escape)
        return scope.values.update([(target, scope[term]) for target, term in zip(targets, usual, strict=True)])

    def _run(self, steps: Sequence[Scheduled], scope: _Scope) -> None:
        code, lanes = self._code, scope.lanes
        for term, careful in steps:
            if term in scope.values:
                continue
            if term.kind in REDUCTIONS:
                self._reduce(self._together(term, steps), scope)
            elif term.kind in SCANS:
                scope.values[term] = self._scan(term, scope)
            elif not term.args:
                scope.values[term] = self._leaf(term, scope)
            elif any(step.term.args for step in careful):
                kind, mask, usual = lanes.of(term.dtype), scope[term.args[0]], scope[term.args[2]]
                result = code.variable(kind, usual)
                with code.only_if(lanes.any(mask), seldom=True):
                    self._run(self._by_stage(careful) if scope.outer is None else careful, scope)
                    code.do(f"store {kind} {lanes.select(term.dtype, mask, scope[term.args[1]], usual)}, ptr {result}")
                scope.values[term] = code.let(f"load {kind}, ptr {result}")
            else:
                self._run(careful, scope)
                scope.values[term] = lanes.step(term, [self._operand(x, scope) for x in term.args])

    def _operand(self, term: Term, scope: _Scope) -> str:
        # Numbers are read where they are used, so that none ties up a register.
        return self._leaf(term, scope) if term.kind in ("constant", "parameter") else scope[term]

    def _leaf(self, term: Term, scope: _Scope) -> str:
        code, lanes = self._code, scope.lanes
        if term.kind == "constant":
            return lanes.literal(term.value)
        if term.kind == "parameter":
            return lanes.load(term.dtype, code.offset("%parameters", term.data, 8), 0)
        if term.kind == "count":
            count = functools.reduce(lambda a, b: code.let(f"mul i64 {a}, {b}"), self._lengths)
            return lanes.splat("double", code.let(f"sitofp i64 {count} to double"))
        return lanes.load(term.dtype, *self._place(term.data, scope))

    def _place(self, position: int, scope: _Scope) -> tuple[str, int | None, str]:
        return scope.pointers[position], self._pattern.steps[position], self._strides[position][self._lane_axis]

    def _store(self, results: Mapping[int, Term], scope: _Scope) -> None:
        for position, term in results.items():
            scope.lanes.store(term.dtype, scope[term], *self._place(position, scope))

    def _elements(self, lanes: Lanes, pointers: Pointers, escape: str | None) -> None:
        scope = _Scope(lanes, pointers)
        self._compute(self._results, (), scope, escape)
        self._store(dict(enumerate(self._results, self._first_output)), scope)

    def _find_row_args(self, term: Term) -> Sequence[Term]:
        """For a term with one value for each row, the other such terms that it depends on."""
        return self._row_needs(term.args) if term.kind in REDUCTIONS else term.args

    def _row_needs(self, terms: Sequence[Term]) -> list[Term]:
        inside = ordered(terms, self._per_row)
        return [x for x in dict.fromkeys([*terms, *(x for term in inside for x in term.args)]) if x in self._per_row]

    def _by_stage(self, steps: Sequence[Scheduled]) -> list[Scheduled]:
        return sorted(steps, key=lambda step: (self._stage[step.term], step.term.kind not in REDUCTIONS))

    def _together(self, first: Term, steps: Sequence[Scheduled]) -> list[Term]:
        """The reductions that one pass can take."""
        return [x for x, _ in steps if x.kind in REDUCTIONS and self._stage[x] == self._stage[first]]

    def _row(self, lanes: Lanes, pointers: Pointers, _: str | None) -> None:
        """A pass for each stage of reductions, and a last one that writes. No input is read after that."""
        outputs = dict(enumerate(self._results, self._first_output))
        of_row = {k: term for k, term in outputs.items() if self._pattern.per_row[k] and term in self._per_row}
        of_elements = {k: term for k, term in outputs.items() if k not in of_row}
        steps = self._by_stage(scheduled(self._row_needs(self._results), args=self._row_args))
        passes = dict.fromkeys(
            tuple(x.args[0] for x in self._together(term, steps)) for term, _ in steps if term.kind in REDUCTIONS
        )
        self._stashing = self._plan_stash([*passes, tuple(of_elements.values())])
        self._stashed: dict[Term, int] = {}
        self._stashed_bytes = sum(x.dtype.itemsize for terms in self._stashing.values() for x in terms)
        row = _Scope(lanes, pointers)
        self._run(steps, row)
        if of_elements:
            self._pass(tuple(of_elements.values()), row, functools.partial(self._store, of_elements))
        self._store(of_row, row)

    def _plan_stash(self, passes: Sequence[tuple[Term, ...]]) -> dict[tuple[Term, ...], list[Term]]:
        """For each pass, the values that it stores for later ones."""
        first_pass: dict[Term, tuple[Term, ...]] = {}
        stashing: dict[tuple[Term, ...], list[Term]] = {targets: [] for targets in passes}
        stashed: set[Term] = set()
        for targets in passes if self._pattern.stashes else ():
            for term in ordered(
                targets, self._per_row, lambda x: () if x in first_pass and self._is_dear(x, stashed) else x.args
            ):
                if term in first_pass and len(stashed) < MOST_STASHED and self._is_dear(term, stashed):
                    stashed.add(term)
                    stashing[first_pass[term]].append(term)
            for term, _ in scheduled(targets, self._per_row | stashed):
                first_pass.setdefault(term, targets)
        return stashing

    def _is_dear(self, term: Term, stashed: set[Term]) -> bool:
        steps = ordered([term], self._per_row | stashed)
        return term.dtype != BOOL and (len(steps) > _CHEAP or any(x.kind == "library" for x in steps))

    def _pass(self, targets: tuple[Term, ...], row: _Scope, finish: Callable[[_Scope], None]) -> None:
        """Compute the targets for each vector of the row."""
        code, known, stores = self._code, dict(self._stashed), self._stashing.pop(targets, [])
        width = SUM_LANES if self._pattern.along else self._wide
        for term in stores:
            self._stashed[term] = width * sum(x.dtype.itemsize for x in self._stashed)
        cursor = code.variable("ptr", self._stash)
        scans = [x for x in ordered([*targets, *stores], self._per_row | known.keys()) if x.kind in SCANS]
        self._carries = {x: code.variable(row.lanes.of(x.dtype), row.lanes.literal(_identity(x))) for x in scans}

        def visit(lanes: Lanes, pointers: Pointers, escape: str | None) -> None:
            scope, record, unmasked = (
                _Scope(lanes, pointers, row),
                code.let(f"load ptr, ptr {cursor}"),
                lanes._replace(mask=None),
            )
            for term, place in known.items():
                scope.values[term] = unmasked.load(term.dtype, code.offset(record, place), 1)
            # A scan must see each vector just once.
            self._compute([*scans, *targets, *stores], self._per_row | known.keys(), scope, None if scans else escape)
            for term in stores:
                unmasked.store(term.dtype, scope[term], code.offset(record, self._stashed[term]), 1)
            code.do(f"store ptr {code.offset(record, width, self._stashed_bytes)}, ptr {cursor}")
            finish(scope)

        bounds = [(self._pattern.kept + k, ("0", length)) for k, length in enumerate(self._lengths)]
        self._loops(bounds, row.lanes, row.pointers, visit)

    def _scan(self, term: Term, scope: _Scope) -> str:
        assert scope.outer
        code, kind, name = self._code, scope.outer.lanes.of(term.dtype), SCANS[term.kind]
        carried, value = code.let(f"load {kind}, ptr {self._carries[term]}"), scope[term.args[0]]
        if self._pattern.along:
            result, carried = scope.lanes.running(name, term.dtype, carried, value)
        else:
            result = carried = scope.lanes.exact(name, term.dtype, carried, value)
        code.do(f"store {kind} {carried}, ptr {self._carries[term]}")
        return result

    def _reduce(self, terms: Sequence[Term], row: _Scope) -> None:
        code = self._code
        whole = Lanes(code, SUM_LANES) if self._pattern.along else row.lanes
        totals = [code.variable(whole.of(term.dtype), whole.literal(_identity(term))) for term in terms]

        def accumulate(scope: _Scope) -> None:
            lanes = scope.lanes
            for term, total in zip(terms, totals, strict=True):
                before = code.let(f"load {lanes.of(term.dtype)}, ptr {total}")
                after = _combined(lanes, term, before, scope[term.args[0]])
                if self._pattern.along and lanes.mask:
                    after = lanes.select(term.dtype, lanes.mask, after, before)
                code.do(f"store {lanes.of(term.dtype)} {after}, ptr {total}")

        self._pass(tuple(term.args[0] for term in terms), row, accumulate)
        for term, total in zip(terms, totals, strict=True):
            lanes, value = whole, code.let(f"load {whole.of(term.dtype)}, ptr {total}")
            while lanes.width > row.lanes.width:
                halves = [lanes.shuffled(lanes.of(term.dtype), value, part) for part in _halves(lanes.width)]
                lanes = Lanes(code, lanes.width // 2)
                value = _combined(lanes, term, *halves)
            row.values[term] = lanes.exact("add", term.dtype, value, "zeroinitializer") if term.kind == "max" else value


def _halves(width: int) -> Iterator[range]:
    yield range(width // 2)
    yield range(width // 2, width)


def _identity(term: Term) -> np.ndarray:
    lowest = -np.inf if term.dtype.kind == "f" else np.iinfo(term.dtype).min
    return np.array({"sum": 0, "cumsum": -0.0, "prod": 1, "cumprod": 1, "max": lowest}[term.kind], term.dtype)


def _combined(lanes: Lanes, term: Term, total: str, value: str) -> str:
    dtype = term.dtype
    if term.kind != "max":
        return lanes.exact("add" if term.kind == "sum" else "multiply", dtype, total, value)
    larger = lanes.select(dtype, lanes.exact("greater", dtype, value, total), value, total)
    return lanes.select(dtype, lanes.exact("not_equal", dtype, value, value), value, larger)
