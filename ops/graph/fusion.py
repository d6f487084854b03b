"""Runs of steps that are formulas, found among the others and made into one loop each."""

import math
from collections.abc import Collection, Mapping, Sequence

from ops.core.spec import Shape, Spec
from ops.formula.chain import Link, extent_of, kernel_of
from ops.formula.loop import Loop
from ops.formula.term import Term, constant
from ops.graph.trace import Step
from ops.runtime.layout import kept_shape
from opserve.dtypes import Array

Group = list[Step]

# Compiling takes time in proportion to the steps, and a loop can follow only so many arrays at speed.
MOST_STEPS = 4000
MOST_SOURCES = 48
# Each different run is a kernel of its own, which takes time to make and memory to keep. Single ops share theirs.
MOST_FUSED_STEPS = 20_000


def _formula_of(step: Step) -> Term:
    formula = step.call.formula or step.call.stand_in
    assert formula
    return formula


class _Run:
    """Steps over one shape. Those that sum along rows share their axes, and others may work on the rows' results."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self.axes: tuple[int, ...] = ()
        self.steps: Group = []
        self.waiting: list[Group] = []
        """Steps that read the run's results and follow it, so that it need not end for them."""
        self.awaited: set[int | None] = set()
        self.made: set[int | None] = set()
        self._sources: set[int | None] = set()
        self._length = 0

    def takes(self, step: Step) -> bool:
        call = step.call
        if call.op.view and not (self.axes and step.inputs[0] in self.made):
            return False
        formula = call.formula or call.stand_in
        if formula is None or (extent := extent_of(formula)).is_opaque or not self.awaited.isdisjoint(step.inputs):
            return False
        if self._length + extent.steps > MOST_STEPS or len(self._sources) + len(call.inputs) > MOST_SOURCES:
            return False
        if call.axes:
            return call.shape == self.shape and self.axes in ((), call.axes)
        return call.shape == self.shape or (bool(self.axes) and call.shape == kept_shape(self.shape, self.axes))

    def add(self, step: Step) -> None:
        extent = extent_of(_formula_of(step))
        self._length += MOST_STEPS if extent.is_opaque else extent.steps
        self._sources.update(set(step.inputs) - self.made)
        self.made.update(step.outputs)
        self.axes = self.axes or step.call.axes
        self.steps.append(step)


def grouped(steps: Sequence[Step]) -> list[Group]:
    """Formulas of one shape together, and every other step alone, in an order that can run.

    A view or a small step in the middle of a run moves ahead of it, if it needs nothing from it. A sum or a view
    that a run along rows cannot take waits until after it.
    """
    groups: list[Group] = []
    run: _Run | None = None
    for step in steps:
        call = step.call
        if run and run.takes(step):
            run.add(step)
            continue
        if run:
            is_small = 8 * call.written <= run.size
            if run.made.isdisjoint(step.inputs) and run.awaited.isdisjoint(step.inputs):
                if call.op.view or 8 * call.elements < run.size or (is_small and run.axes and not call.formula):
                    groups.append([step])
                    continue
            elif (is_small or call.op.view) and run.axes and not call.op.elementwise:
                run.waiting.append([step])
                run.awaited.update(step.outputs)
                continue
            groups += [run.steps, *run.waiting]
            run = None
        if call.formula is None:
            groups.append([step])
        else:
            run = _Run(call.shape)
            run.add(step)
    return _affordable([*groups, run.steps, *run.waiting] if run else groups)


def _affordable(groups: list[Group]) -> list[Group]:
    """The groups, with those taken apart that pass a program's allowance. One that repeats is counted once."""
    kept: list[Group] = []
    seen: set[tuple[Term, ...]] = set()
    left = MOST_FUSED_STEPS
    for group in groups:
        if len(group) > 1 and (formulas := tuple(map(_formula_of, group))) not in seen:
            if (steps := sum(extent_of(formula).steps for formula in formulas)) > left:
                kept += [[step] for step in group]
                continue
            seen.add(formulas)
            left -= steps
        kept.append(group)
    return kept


def loop_of(
    group: Group, writes: Sequence[int], specs: Mapping[int, Spec], known: Mapping[int, Array]
) -> tuple[Loop, tuple[int, ...]]:
    """The group as one loop, and the values that it reads. A known value that is one number joins the formula."""
    made = [step.outputs[0] for step in group]
    register: dict[int | None, int | Term | None] = {None: None, **dict.fromkeys(made)}
    sources: list[int] = []
    for value in (value for step in group for value in step.call.operands(step.inputs)):
        if value is not None and value not in register:
            if (array := known.get(value)) is not None and array.size and (array.size == 1 or not any(array.strides)):
                register[value] = constant(array.flat[0], array.dtype)
            else:
                register[value] = len(sources)
                sources.append(value)
    own = {value: index for index, value in enumerate(made, len(sources))}
    register.update(own.items())
    links = [Link(_formula_of(step), tuple([register[x] for x in step.call.operands(step.inputs)])) for step in group]
    kernel = kernel_of(tuple([specs[x].dtype for x in sources]), tuple(links), tuple([own[x] for x in writes]))
    axes = max(step.call.axes for step in group)
    return Loop(kernel, group[0].call.shape, [specs[value] for value in writes], axes), tuple(sources)


def takeovers_of(
    sources: Sequence[int], writes: Sequence[int], specs: Mapping[int, Spec], spare: Collection[int]
) -> dict[int, int]:
    """For outputs that can take over the memory of a `spare` input, that input's position."""
    free = [index for index, value in enumerate(sources) if value in spare]
    takeovers = {}
    for output, value in enumerate(writes):
        if (index := next((index for index in free if specs[sources[index]] == specs[value]), None)) is not None:
            takeovers[output] = index
            free.remove(index)
    return takeovers
