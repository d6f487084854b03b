"""The rounds of a loop, appended to a trace: as one step if they are alike, and else one after another.

Rounds are alike if their values keep their shapes, and nothing that changes decides a shape or an inner loop's length.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ops.control.scan import Rounds, op_for, stacked, work_of_a_round
from ops.control.sequences import Items, as_one_run, as_run, held, item_of, joined, sliced
from ops.control.unfolding import Place, is_callers_fault
from ops.control.windows import gather_ahead, numbers_of
from ops.core.call import WORK_PER_CALL
from ops.core.errors import LimitError, OpError
from ops.core.spec import Spec
from ops.graph.trace import Trace, UnsettledError
from opserve.dtypes import INT64, Array

ENDLESS = 2**63 - 1
# A state often takes its lasting shape in the first round.
_TRIES = 2
_WORK_TO_PLAN_A_STEP = 8 * WORK_PER_CALL


class Round(NamedTuple):
    goes_on: int
    states: Sequence[int]
    collected: Sequence[int]


@dataclasses.dataclass
class Loop:
    at: Place
    body: Callable[[int, Sequence[int], Sequence[int]], Round]
    """Appends one round, given its number, the states and a slice of each stack."""
    stacks: Sequence[int]
    most: int
    """The number of rounds, unless one says not to go on."""
    declared: Sequence[Spec]
    """What is collected, as far as the model says, for a loop whose body neither runs nor fits its inputs."""

    def unfolded(self, states: Sequence[int]) -> list[int]:
        """The last states, then the stack of each collected value."""
        trace, parts = self.at.trace, list[Sequence[int]]()
        if not self.most:
            return [*states, *(trace.filled(stacked(spec, 0), 0) for spec in self._collected(states))]
        for number in range(self.most):
            if number < _TRIES:
                with contextlib.suppress(UnsettledError):
                    results = self._at_once(states, number)
                    states, parts = results[: len(states)], [*parts, results[len(states) :]]
                    break
            before = len(trace.steps)
            goes_on, states, collected = self._round(states, number)
            trace.spend(_WORK_TO_PLAN_A_STEP * (1 + len(trace.steps) - before))
            parts.append([as_run(trace, value) for value in collected])
            if number + 1 < self.most and not trace.value(goes_on):
                break
        return [*states, *(joined(self.at, runs) for runs in zip(*parts, strict=True))]

    def _round(self, states: Sequence[int], number: int) -> Round:
        trace = self.at.trace
        slices = [trace.reshaped(sliced(trace, x, number, number + 1), item_of(trace, x).shape) for x in self.stacks]
        return self._numbered(trace.constant(np.array(number, INT64)), range(number, number + 1), states, slices)

    def _numbered(self, number: int, span: range, states: Sequence[int], slices: Sequence[int]) -> Round:
        """Append a round, whose random ops draw by its number."""
        self.at.trace.rounds.append((number, span))
        try:
            return self.body(number, states, slices)
        finally:
            self.at.trace.rounds.pop()

    def _collected(self, states: Sequence[int]) -> Sequence[Spec]:
        trace = self.at.trace
        slices = [trace.placeholder(item_of(trace, x), chained=False) for x in self.stacks]
        try:
            made = self.body(trace.constant(np.array(0, INT64)), states, slices) if self.declared else None
        except UnsettledError:
            return self.declared
        except OpError as error:
            if is_callers_fault(error):
                return self.declared
            raise
        return [trace.specs[value] for value in made.collected] if made else []

    def _at_once(self, states: Sequence[int], first: int) -> list[int]:
        """As `unfolded`, for the rounds from `first` on. Raises UnsettledError unless they are alike."""
        at, trace = self.at, self.at.trace
        number = trace.placeholder(Spec(INT64, ()), chained=False)
        formals = [_formal(trace, value) for value in states]
        slices = [trace.placeholder(item_of(trace, x), chained=False) for x in self.stacks]
        goes_on, following, collected = self._numbered(number, range(first, self.most), formals, slices)
        rounds, grown = Rounds[int](trace, self.most - first), {}
        for value, formal, result in zip(states, formals, following, strict=True):
            if value not in trace.containers:
                if trace.specs.get(result) != trace.specs[value]:
                    raise UnsettledError
                rounds.initial[formal], rounds.following[formal] = value, result
            elif runs := _added(trace, formal, result):
                grown[formal] = as_one_run(at, runs)
        last: dict[int, Array] = {}
        if not trace.is_settled(goes_on):
            rounds.count, last = _counted(rounds, number, first, goes_on)
        elif not trace.value(goes_on):
            rounds.count = 1
        elif self.most == ENDLESS:
            raise LimitError("work_limit", "The loop never ends, so it is past any limit of work (OPSERVE_MAX_WORK).")
        end = first + rounds.count
        rounds.stacks = {x: sliced(trace, whole, first, end) for x, whole in zip(slices, self.stacks, strict=True)}
        rounds.stacks[number] = numbers_of(trace, range(first, end))
        collected = [*grown.values(), *collected]
        gather_ahead(rounds, number, [*rounds.following.values(), *collected])
        results = iter(appended(at, rounds, collected))
        finals = dict(zip(rounds.initial, results, strict=False))
        trace.known.update({finals[formal]: array for formal, array in last.items()})
        for value, formal in zip(states, formals, strict=True):
            if formal in grown:
                finals[formal] = _extended(trace, trace.containers[value], next(results))
        return [*(finals.get(formal, value) for value, formal in zip(states, formals, strict=True)), *results]


def appended(at: Place, rounds: Rounds[int], collected: Sequence[int]) -> list[int]:
    """Append the scan. Returns its last states, then the stack of each of `collected`."""
    if not (rounds.initial or collected):
        return []
    carried = (rounds.initial, rounds.following, rounds.stacks, rounds.shared)
    if not at.trace.twins.keys().isdisjoint([*collected, *(x for values in carried for x in values.values())]):
        raise UnsettledError  # A quantized value's twin follows it only through rounds that are written out.
    scan, inputs = rounds.scan([*rounds.initial], collected, closed=False)
    return list(at.apply(op_for(scan), inputs, scan=scan))


def _formal(trace: Trace, value: int) -> int:
    """What stands for a state in any round."""
    if value not in trace.containers:
        return trace.placeholder(trace.specs[value], chained=False)
    return value if trace.containers[value] is None else held(trace, Items(after=object()))


def _added(trace: Trace, formal: int, result: int) -> Sequence[int]:
    """The runs that a round appends to a sequence, which must be all that it does to it."""
    before, after = trace.containers[formal], trace.containers.get(result, result)
    if before is None and after is None:
        return ()
    if before is None or not isinstance(after, Items) or after.after is not before.after:
        raise UnsettledError
    return after.runs


def _extended(trace: Trace, items: Items, stack: int) -> int:
    count, each, *shape = trace.specs[stack].shape
    return held(trace, Items((*items.runs, trace.reshaped(stack, (count * each, *shape))), items.after))


@np.errstate(all="ignore")
def _counted(rounds: Rounds[int], number: int, first: int, goes_on: int) -> tuple[int, dict[int, Array]]:
    """Run what the condition depends on, to find the number of rounds. Also gives those states' last values."""
    trace = rounds.trace
    counting = dataclasses.replace(rounds, shared={number: number})
    read = counting.formals_for([goes_on])
    states = [x for x in rounds.initial if x in read]
    scan, inputs = counting.scan(states, [goes_on], closed=False)
    if not all(trace.is_settled(x) for x in inputs if x != number):
        raise UnsettledError
    arrays = [np.array(first, INT64) if x == number else trace.value(x) for x in inputs]
    program, work = scan.body.program, work_of_a_round(scan.body)
    trace.memory += sum(trace.specs[x].nbytes for x in states)
    count, more = 0, True
    while more and count < rounds.count:
        trace.spend(work, program.memory)
        if number in read:
            arrays[len(states)] = np.array(first + count, INT64)
        *arrays[: len(states)], verdict = program.run(arrays)
        count, more = count + 1, bool(verdict)
    return count, {state: np.array(array) for state, array in zip(states, arrays, strict=False)}
