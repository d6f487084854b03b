"""When each value dies, whose memory may then be overwritten, and how much is held at once."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ops.core.call import input_ports
from ops.core.spec import Spec
from ops.graph.fusion import Group
from ops.graph.trace import Step


def _viewed(step: Step) -> list[int]:
    """The values whose memory the results of a view op may share."""
    ports = input_ports(step.call.op, len(step.inputs))
    return [x for port, x in zip(ports, step.inputs, strict=True) if x is not None and not port.decides_shape]


class Lifetimes:
    """Time is the index of a group. Results live to the end."""

    def __init__(
        self,
        groups: Sequence[Group],
        specs: Mapping[int, Spec],
        inputs: Collection[int],
        constants: Collection[int],
        results: Iterable[int],
    ) -> None:
        self._specs = specs
        self._inputs = inputs
        self.last_use = {value: time for time, group in enumerate(groups) for step in group for value in step.inputs}
        self.last_use.update(dict.fromkeys(results, len(groups)))
        self._views = {time: (step, _viewed(step)) for time, (step, *_) in enumerate(groups) if step.call.op.view}
        self._owner: dict[int, int] = {}
        """For a view, the value whose memory it may be looking at."""
        self._pinned = set(constants)
        for step, viewed in self._views.values():
            owners = [self.owner(value) for value in viewed]
            if len(owners) == 1:
                self._owner.update(dict.fromkeys(step.outputs, owners[0]))
            else:
                self._pinned.update(owners, step.outputs)
        self._last_look: dict[int, int] = {}
        """For a value that has views, the last use of it or of any view of it."""
        for step, viewed in reversed(self._views.values()):
            latest = max(map(self._end, step.outputs))
            self._last_look.update({value: max(latest, self._end(value)) for value in viewed})

    def owner(self, value: int) -> int:
        return self._owner.get(value, value)

    def _end(self, value: int) -> int:
        return self._last_look.get(value) or self.last_use.get(value, 0)

    def spare(self, time: int, sources: Sequence[int]) -> tuple[set[int], set[int]]:
        """The sources of a group that it may overwrite: those that the program made, and those it was given."""
        owners = [self.owner(value) for value in sources]
        looks = Counter(owners) if self._owner else {}
        made, given = set[int](), set[int]()
        for value, owner in zip(sources, owners, strict=True):
            # A result written over part of an array would keep all of it alive.
            whole = value == owner or self._specs[value].size == self._specs[owner].size
            if whole and self._end(owner) == time and looks.get(owner, 1) == 1 and owner not in self._pinned:
                (given if owner in self._inputs else made).add(value)
        return made, given

    def peak(self, writes: Sequence[Sequence[int]], scratch: Sequence[int]) -> int:
        """The most bytes held at once beyond inputs and constants, given what each group writes and borrows."""
        changes = [0] * (len(writes) + 2)
        weights: dict[int, int] = {}

        def hold(size: int, start: int, end: int) -> None:
            changes[start] += size
            changes[max(start, end) + 1] -= size

        for time, values in enumerate(writes):
            hold(scratch[time], time, time)
            # A view op either copies or keeps its source alive. Several views of one source count it once.
            kept = sum(weights.get(value, 0) for value in self._views[time][1]) if time in self._views else 0
            if kept and len(values) > 1:
                hold(kept, time, max(map(self._end, values)))
                kept = 0
            for value in values:
                weights[value] = max(kept, self._specs[value].nbytes)
                hold(weights[value], time, self.last_use.get(value, time))
        return max(itertools.accumulate(changes))
