"""Steps turned into something that runs: elementwise runs fused, buffers reused, values freed after their last use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ops.blocks import Chain, Link, Takeover
from ops.budget import checkpoint
from ops.errors import OpError
from ops.graph.trace import Step
from ops.spec import Spec
from opserve.dtypes import Array, DType


class Optimisations(NamedTuple):
    fold: bool = True
    fuse: bool = True
    reuse: bool = True


class Instruction(NamedTuple):
    run: Callable[[list[Any]], list[Array]]
    run_overwriting: Callable[[list[Any]], list[Array]]
    """The same, but free to overwrite the program's inputs too."""
    reads: tuple[int | None, ...]
    writes: tuple[int, ...]
    frees: tuple[int, ...]


class Program:
    """Computes `results` from `inputs` and `constants` by running `steps`."""

    def __init__(
        self,
        steps: Sequence[Step],
        specs: Mapping[int, Spec],
        inputs: Sequence[int],
        constants: Mapping[int, Array],
        results: Sequence[int],
        optimisations: Optimisations,
    ) -> None:
        self._inputs = inputs
        self._results = results
        groups = _grouped(steps, optimisations.fuse)
        last_use = {value: index for index, group in enumerate(groups) for step in group for value in step.inputs}
        last_use.update(dict.fromkeys(results, len(groups)))
        self._constants: dict[int | None, Array | None] = {None: None}
        self._constants.update((value, array) for value, array in constants.items() if value in last_use)
        # Memory that another value may be looking at is never overwritten.
        protected = {value for step in steps if step.call.op.view for value in (*step.inputs, *step.outputs)}
        protected.update(self._constants)

        self._instructions: list[Instruction] = []
        self.work = sum(step.call.work for step in steps)
        self.memory = 0
        """The most bytes held at once, beyond the inputs and constants."""
        held: dict[int | None, int] = {}
        holding, given = 0, set(inputs)
        run: Callable[[list[Any]], list[Array]]
        overwriting: Callable[[list[Any]], list[Array]]
        for index, group in enumerate(groups):
            first = group[0]
            dying = {value for step in group for value in step.inputs if value is not None and last_use[value] == index}
            if first.call.op.elementwise:
                writes = tuple(step.outputs[0] for step in group if last_use.get(step.outputs[0], index) > index)
                chain, sources = _chain(group, writes)
                spare = dying - protected if optimisations.reuse else set()
                run, overwriting = (
                    functools.partial(chain.run, takeovers=takeovers) if takeovers else chain.run
                    for takeovers in (
                        _takeovers(group, sources, writes, specs, free) for free in (spare - given, spare)
                    )
                )
                reads: tuple[int | None, ...] = sources
                scratch = chain.scratch_bytes
            else:
                reads, writes, scratch = first.inputs, first.outputs, first.call.scratch
                run = overwriting = _blaming(first)
            frees = (*dying.intersection(reads), *(value for value in writes if value not in last_use))
            self._instructions.append(Instruction(run, overwriting, reads, writes, frees))

            held.update((value, specs[value].nbytes) for value in writes)
            if first.call.op.view:
                # A view keeps all of its source alive. The one that lives longest answers for it.
                longest = max(writes, key=lambda value: last_use.get(value, index))
                held[longest] = max(held[longest], *(held.get(value, 0) for value in reads), 0)
            holding += sum(held[value] for value in writes)
            self.memory = max(self.memory, holding + scratch)
            holding -= sum(held.pop(value, 0) for value in frees)

    def __len__(self) -> int:
        return len(self._instructions)

    def run(self, arrays: Sequence[Array], overwrite: bool = False) -> list[Array]:
        values: dict[Any, Any] = self._constants.copy()
        values.update(zip(self._inputs, arrays))  # noqa: B905
        for run, run_overwriting, reads, writes, frees in self._instructions:
            checkpoint()
            values.update(zip(writes, (run_overwriting if overwrite else run)([values[value] for value in reads])))  # noqa: B905
            for value in frees:
                del values[value]
        return [values[value] for value in self._results]


def _blaming(step: Step) -> Callable[[list[Any]], list[Array]]:
    kernel, origin = step.call.array_kernel(), step.origin

    def run(arrays: list[Any]) -> list[Array]:
        try:
            return kernel(arrays)
        except OpError as error:
            raise origin.blame(error)  # noqa: B904

    return run


def _grouped(steps: Sequence[Step], fuse: bool) -> list[list[Step]]:
    """Neighbouring elementwise steps of one shape together, and every other step alone."""
    groups: list[list[Step]] = []
    open_shape = None
    for step in steps:
        shape = step.call.outputs[0].shape if fuse and step.call.op.elementwise else None
        if shape is None or shape != open_shape:
            groups.append([])
        groups[-1].append(step)
        open_shape = shape
    return groups


def _last_readers(group: Sequence[Step]) -> dict[int | None, int]:
    return {value: index for index, step in enumerate(group) for value in step.inputs}


def _chain(group: Sequence[Step], writes: Sequence[int]) -> tuple[Chain, tuple[int, ...]]:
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
        reads = tuple(register[value] for value in step.inputs)
        links.append(Link(step.call.block_kernel(), reads, register[output], step.explain))
        for value in set(step.inputs):
            if value is not None and last_reader[value] == index and register[value] >= first_scratch:
                idle.setdefault(made[value], []).append(register[value])
    return Chain(group[0].call.outputs[0].shape, links, [made[value] for value in writes], scratch), sources


def _takeovers(
    group: Sequence[Step], sources: Sequence[int], writes: Sequence[int], specs: Mapping[int, Spec], spare: set[int]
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
