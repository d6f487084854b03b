"""Steps turned into something that runs: elementwise runs fused, buffers reused, values freed after their last use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ops.budget import checkpoint
from ops.errors import OpError
from ops.graph.fusion import chain_of, grouped, takeovers_of
from ops.graph.graph import Origin
from ops.graph.lifetimes import Lifetimes
from ops.graph.trace import Step
from ops.spec import Shape, Spec
from opserve.dtypes import Array

Run = Callable[[list[Any]], list[Array]]

# Nearly all the time of these ops goes into finding a shape, which the plan knows.
_RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})


class Optimisations(NamedTuple):
    fold: bool = True
    fuse: bool = True
    reuse: bool = True


class Instruction(NamedTuple):
    run: Run
    run_overwriting: Run
    """The same, but free to overwrite the program's inputs too."""
    reads: tuple[int | None, ...]
    writes: tuple[int, ...]
    frees: tuple[int, ...]
    origin: Origin
    """Blank for a chain, whose links name their own nodes."""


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
        groups = grouped(steps) if optimisations.fuse else [[step] for step in steps]
        lifetimes = Lifetimes(groups, specs, set(inputs), constants, results)
        last_use = lifetimes.last_use
        self._constants: dict[int | None, Array | None] = {None: None}
        self._constants.update((value, _sealed(array)) for value, array in constants.items() if value in last_use)

        self._instructions: list[Instruction] = []
        scratch = []
        run: Run
        overwriting: Run
        reads: tuple[int | None, ...]
        for time, group in enumerate(groups):
            call, reads, writes, origin = group[0]
            if call.op.elementwise:
                writes = tuple(step.outputs[0] for step in group if last_use.get(step.outputs[0], time) > time)
                chain, sources = chain_of(group, writes)
                run = overwriting = chain.run
                if optimisations.reuse and chain.reuses_memory:
                    made, given = lifetimes.spare(time, sources)
                    if takeovers := takeovers_of(group, sources, writes, specs, made):
                        run = overwriting = functools.partial(chain.run, takeovers=takeovers)
                    if given and (takeovers := takeovers_of(group, sources, writes, specs, made | given)):
                        overwriting = functools.partial(chain.run, takeovers=takeovers)
                reads, origin = sources, Origin()
                scratch.append(chain.scratch_bytes(len(sources)))
            else:
                reshapes = optimisations.fold and call.op.name in _RESHAPES
                run = overwriting = _reshaping(call.outputs[0].shape) if reshapes else call.array_kernel
                scratch.append(call.scratch)
            frees = {value for value in (*reads, *writes) if value is not None and last_use.get(value, time) == time}
            self._instructions.append(Instruction(run, overwriting, reads, writes, tuple(frees), origin))
        self.work = sum(step.call.work for step in steps)
        self.memory = lifetimes.peak([instruction.writes for instruction in self._instructions], scratch)
        """The most bytes held at once, beyond the inputs and constants."""

    def __len__(self) -> int:
        return len(self._instructions)

    def run(self, arrays: Sequence[Array], overwrite: bool = False) -> list[Array]:
        values: dict[Any, Any] = self._constants.copy()
        values.update(zip(self._inputs, arrays))  # noqa: B905
        fetch = values.__getitem__
        for run, run_overwriting, reads, writes, frees, origin in self._instructions:
            checkpoint()
            try:
                values.update(zip(writes, (run_overwriting if overwrite else run)([*map(fetch, reads)])))  # noqa: B905
            except OpError as error:
                raise origin.blame(error)  # noqa: B904
            for value in frees:
                del values[value]
        return [*map(fetch, self._results)]


def _reshaping(shape: Shape) -> Run:
    return lambda arrays: [arrays[0].reshape(shape)]


def _sealed(constant: Array) -> Array:
    """A constant may be handed out as a result, and must still be the same for the next call."""
    if constant.flags.writeable:
        constant = constant.view()
        constant.flags.writeable = False
    return constant
