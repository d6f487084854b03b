"""Whole Jacobians: one forward pass, then one backward pass for each element of the output."""

from collections.abc import Mapping, Sequence

import numpy as np

from ops.core.call import WORK_PER_CALL, WORK_PER_ELEMENT
from ops.core.spec import Spec
from ops.graph.program import Optimisations, Program
from ops.graph.trace import Step
from ops.runtime.budget import checkpoint
from opserve.dtypes import Array


class JacobianProgram:
    """`results` are `output_count` outputs and then the gradients, which depend on the value `seed`."""

    def __init__(
        self,
        steps: Sequence[Step],
        specs: Mapping[int, Spec],
        inputs: Sequence[int],
        constants: Mapping[int, Array],
        results: Sequence[int],
        optimisations: Optimisations,
        seed: int,
        output_count: int,
    ) -> None:
        self._output_count = output_count
        outputs, gradients = results[:output_count], results[output_count:]
        seeded: set[int | None] = {seed}
        once, repeated = [], []
        for step in steps:
            if seeded.isdisjoint(step.inputs):
                once.append(step)
            else:
                repeated.append(step)
                seeded.update(step.outputs)
        read = dict.fromkeys([*(value for step in repeated for value in step.inputs), *gradients])
        saved = [value for value in read if value is not None and value not in seeded]
        self._forward = Program(once, specs, inputs, constants, [*outputs, *saved], optimisations)
        self._backward = Program(repeated, specs, [seed, *saved], {}, gradients, optimisations)
        self._seed = specs[seed]
        self.jacobians = [Spec(specs[value].dtype, self._seed.shape + specs[value].shape) for value in gradients]
        filling = sum(spec.size for spec in self.jacobians) * WORK_PER_ELEMENT
        row = self._backward.work + WORK_PER_CALL + len(gradients) * WORK_PER_CALL // 8  # Each gradient is stored.
        self.work = self._forward.work + self._seed.size * row + filling
        self.memory = (
            self._forward.memory + self._backward.memory + sum(spec.nbytes for spec in (self._seed, *self.jacobians))
        )

    def __len__(self) -> int:
        return len(self._forward) + len(self._backward)

    def run(self, arrays: Sequence[Array], overwrite: bool = False) -> list[Array]:
        computed = self._forward.run(arrays, overwrite)
        outputs, saved = computed[: self._output_count], computed[self._output_count :]
        jacobians = [np.empty(spec.shape, spec.dtype) for spec in self.jacobians]
        seed = np.zeros(self._seed.shape, self._seed.dtype)
        for index in np.ndindex(seed.shape) if seed.size else ():
            checkpoint()
            seed[index] = 1
            for jacobian, row in zip(jacobians, self._backward.run([seed, *saved]), strict=True):
                jacobian[index] = row
            seed[index] = 0
        return [*outputs, *jacobians]
