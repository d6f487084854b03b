"""Steps turned into something that runs: formulas fused, buffers reused, values freed after their last use."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.errors import FAILURES, OpError
from ops.core.schema import Op
from ops.core.spec import Shape, Spec
from ops.formula.chain import extent_of
from ops.formula.loop import Loop
from ops.graph.fusion import grouped, loop_of, takeovers_of
from ops.graph.graph import Origin
from ops.graph.lifetimes import Lifetimes
from ops.graph.replaying import Replayer
from ops.graph.trace import Step
from ops.runtime.acts import fresh, heard_by, reshape
from ops.runtime.budget import checkpoint
from ops.runtime.recording import Recorder
from opserve.dtypes import Array

Run = Callable[[list[Any]], list[Array]]

# Overwriting an input saves nothing while the result fits the cache.
REUSED_BYTES = 256 << 10
_BYTES_PER_LOOP = 1024


class Optimisations(NamedTuple):
    fold: bool = True
    fuse: bool = True
    reuse: bool = True


class Instruction(NamedTuple):
    run: Run
    run_overwriting: Run
    """The same, but free to overwrite the program's inputs too."""
    reads: list[int]
    """Registers, as are `frees`."""
    frees: list[int]
    origin: Origin
    """Blank for a loop of several nodes, none of which can fail."""
    op: Op
    replays: bool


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
        groups = grouped(steps) if optimisations.fuse else [[step] for step in steps]
        lifetimes = Lifetimes(groups, specs, set(inputs), constants, results)
        last_use = lifetimes.last_use
        # A run holds its values in a list of registers: the inputs, None, the constants, and then each write in turn.
        register: dict[int | None, int] = {value: index for index, value in enumerate((*inputs, None))}
        self._constants: list[Array | None] = [None]
        for value, array in constants.items():
            if value in last_use and value not in register:
                register[value] = len(register)
                self._constants.append(_sealed(array))
        count, self._inputs = len(register), len(inputs)
        self._loops: list[tuple[Loop, bool]] = []

        self._instructions: list[Instruction] = []
        scratch, written, kernels = [], [], []
        run: Run
        overwriting: Run
        reads: tuple[int | None, ...]
        for time, group in enumerate(groups):
            call, reads, writes, origin = group[0]
            if call.formula:
                writes = tuple(step.outputs[0] for step in group if last_use.get(step.outputs[0], time) > time)
                loop, sources = loop_of(group, writes, specs, constants if optimisations.fold else {})
                run = overwriting = loop.run
                if extent_of(call.formula).is_opaque:
                    run = overwriting = functools.partial(_explaining, call.op, loop.run)
                elif optimisations.reuse and specs[writes[-1]].nbytes > REUSED_BYTES:
                    made, given = lifetimes.spare(time, sources)
                    if takeovers := takeovers_of(sources, writes, specs, made):
                        run = overwriting = functools.partial(loop.run, takeovers=takeovers)
                    if given and (takeovers := takeovers_of(sources, writes, specs, made | given)):
                        overwriting = functools.partial(loop.run, takeovers=takeovers)
                else:
                    self._loops.append((loop, any(specs[value].shape == call.shape for value in sources)))
                reads, origin = sources, origin if len(group) == 1 else Origin()
                replays = not extent_of(call.formula).is_opaque
                scratch.append(loop.scratch_bytes())
                kernels.append(loop.kernel)
            else:
                reshapes = optimisations.fold and call.op.reshapes
                run = overwriting = _reshaping(call.outputs[0].shape) if reshapes else call.array_kernel
                replays = reshapes or call.replays
                scratch.append(call.scratch)
            register.update(zip(writes, itertools.count(count)))
            count += len(writes)
            frees = [register[x] for x in (*reads, *writes) if x is not None and last_use.get(x, time) == time]
            self._instructions.append(
                Instruction(run, overwriting, [register[x] for x in reads], frees, origin, call.op, replays)
            )
            written.append(writes)
        self._results = [register[value] for value in results]
        self.methods = [(step.call.op.name, step.call.method.name) for step in steps if step.call.method]
        """Each op that has several methods, with the one chosen."""
        self.own_bytes = sum(kernel.uncounted_bytes() + _BYTES_PER_LOOP for kernel in kernels)
        """What its loops keep alive."""
        self.work = sum(step.call.work for step in steps)
        self.memory = lifetimes.peak(written, scratch)
        """The most bytes held at once, beyond the inputs and constants."""
        may_pay = Replayer.may_pay(len(self), sum(specs[x].nbytes for x in inputs), self.memory)
        self._replayer = Replayer(len(self)) if may_pay and optimisations.reuse else None

    def __len__(self) -> int:
        return len(self._instructions)

    def for_any_shape(self, shape: Shape) -> "Program | None":
        """The program for inputs of any one small shape in place of `shape`, and scalars. None if it cannot serve."""
        first = self._inputs
        shaped = {first + k for k, x in enumerate(self._constants) if x is not None and x.ndim}
        if len(self._loops) < len(self) or not shaped.isdisjoint(self._results):
            return None
        program = copy.copy(self)
        program._instructions, program._replayer = [], None
        for instruction, (loop, has_shaped_source) in zip(self._instructions, self._loops, strict=True):
            run = loop.for_any_shape(shape)
            if run is None or not has_shaped_source or not shaped.isdisjoint(instruction.reads):
                return None
            program._instructions.append(instruction._replace(run=run, run_overwriting=run))
        return program

    def run(self, arrays: Sequence[Array], overwrite: bool = False) -> list[Array]:
        if self._replayer:
            return self._replayer.run(functools.partial(self._run, overwrite=overwrite), self.recorded, arrays)
        return self._run(arrays, overwrite)

    def recorded(self, arrays: Sequence[Array]) -> tuple[Recorder, list[Array], list[Array]]:
        """Run on copies of contiguous arrays, under a recorder. Gives that, the copies and the results."""
        recorder = Recorder(self._constants)
        with heard_by(recorder):
            copies = [fresh(np.ndarray(x.shape, x.dtype, bytearray(x.tobytes()), 0, x.strides)) for x in arrays]
        registers: list[Any] = [*copies, *self._constants]
        for run, _, reads, frees, origin, op, replays in self._instructions:
            checkpoint()
            try:
                blame = functools.partial(_blamed, op, origin)
                registers += recorder.step(run, [registers[k] for k in reads], replays, blame)
            except OpError as error:
                raise origin.blame(error)  # noqa: B904
            for index in frees:
                registers[index] = None
        return recorder, copies, [registers[k] for k in self._results]

    def _run(self, arrays: Sequence[Array], overwrite: bool) -> list[Array]:
        registers: list[Any] = [*arrays, *self._constants]
        fetch = registers.__getitem__
        for run, run_overwriting, reads, frees, origin, _, _ in self._instructions:
            checkpoint()
            try:
                registers += (run_overwriting if overwrite else run)([*map(fetch, reads)])
            except OpError as error:
                raise origin.blame(error)  # noqa: B904
            for index in frees:
                registers[index] = None
        return [*map(fetch, self._results)]


def _blamed(op: Op, origin: Origin, error: BaseException) -> Exception:
    return origin.blame(op.explain(error))


def _explaining(op: Op, run: Run, arrays: list[Any]) -> list[Array]:
    try:
        return run(arrays)
    except FAILURES as error:
        raise op.explain(error)  # noqa: B904


def _reshaping(shape: Shape) -> Run:
    return lambda arrays: [reshape(arrays[0], *shape)]


def _sealed(constant: Array) -> Array:
    """A constant may be handed out as a result, and must still be the same for the next call."""
    if constant.flags.writeable:
        constant = constant.view()
        constant.flags.writeable = False
    return constant
