"""Runs of elementwise steps, found among the others and made into chains."""

from collections.abc import Collection, Mapping, Sequence

from ops.core.spec import Spec
from ops.graph.trace import Step
from ops.runtime.blocks import Chain, Link, Takeover
from opserve.dtypes import DType

Group = list[Step]

# A job can be stopped only between blocks, so one block's way through a chain has to stay short.
LONGEST_CHAIN = 128


def grouped(steps: Sequence[Step]) -> list[Group]:
    """Elementwise steps of one shape together, and every other step alone, in an order that can run.

    A view or a small step in the middle of a run moves ahead of it, if it needs nothing from it.
    """
    groups: list[Group] = []
    run: Group = []
    made: set[int | None] = set()
    for step in steps:
        call = step.call
        if run:
            spec = run[0].call.outputs[0]
            if call.op.elementwise and call.outputs[0].shape == spec.shape and len(run) < LONGEST_CHAIN:
                run.append(step)
                made.update(step.outputs)
                continue
            if made.isdisjoint(step.inputs) and (call.op.view or 8 * call.elements < spec.size):
                groups.append([step])
                continue
            groups.append(run)
        if call.op.elementwise:
            run, made = [step], set(step.outputs)
        else:
            run = []
            groups.append([step])
    return [*groups, run] if run else groups


def _last_readers(group: Group) -> dict[int | None, int]:
    return {value: index for index, step in enumerate(group) for value in step.inputs}


def chain_of(group: Group, writes: Sequence[int]) -> tuple[Chain, tuple[int, ...]]:
    """The group as a chain, and the values that it reads. Values that stay inside it share scratch blocks."""
    made = {step.outputs[0]: step.call.outputs[0].dtype for step in group}
    last_reader = _last_readers(group)
    sources = tuple(value for value in last_reader if value is not None and value not in made)
    register: dict[int | None, int] = {value: index for index, value in enumerate((*sources, *writes))}
    first_scratch = len(register)
    register[None] = -1
    scratch: list[DType] = []
    idle: dict[DType, list[int]] = {}
    links = []
    for index, step in enumerate(group):
        (output,) = step.outputs
        if output not in register:
            if idle.get(made[output]):
                register[output] = idle[made[output]].pop()
            else:
                register[output] = first_scratch + len(scratch)
                scratch.append(made[output])
        reads = tuple([register[value] for value in step.inputs])
        links.append(Link(step.call.block_kernel, reads, register[output], step.explain))
        for value in set(step.inputs):
            if value is not None and last_reader[value] == index and register[value] >= first_scratch:
                idle.setdefault(made[value], []).append(register[value])
    flops = sum([step.call.flops for step in group])
    return Chain(group[0].call.outputs[0].shape, links, [made[value] for value in writes], scratch, flops), sources


def takeovers_of(
    group: Group, sources: Sequence[int], writes: Sequence[int], specs: Mapping[int, Spec], spare: Collection[int]
) -> dict[int, Takeover]:
    """Which outputs take over the memory of a `spare` input, following the ops' in-place pairs along the chain."""
    position = {value: index for index, value in enumerate(sources) if value in spare}
    if not position:
        return {}
    memory_of: dict[int | None, int] = {value: value for value in position}
    slot = {value: index for index, value in enumerate(writes)}
    last_reader = _last_readers(group)
    takeovers = {}
    for index, step in enumerate(group):
        (output,) = step.outputs
        for paired, _ in step.call.op.inplace:
            source = memory_of.get(step.inputs[paired]) if paired < len(step.inputs) else None
            if source is not None and source in position and specs[source] == specs[output]:
                memory_of[output] = source
                if output in slot:
                    direct = last_reader[source] < index or (last_reader[source] == index and step.call.op.one_pass)
                    takeovers[slot[output]] = Takeover(position.pop(source), direct)
                break
    return takeovers
