"""Batching: the steps for one value of some inputs, turned into the steps for a stack of them."""

import functools
from collections.abc import Mapping, Sequence

from ops.core.batching import Stack
from ops.core.errors import FAILURES, KernelError, OpError
from ops.core.gradient import Wire
from ops.core.spec import Spec
from ops.graph.program import Optimisations
from ops.graph.recipe import Emitter, Recipe
from ops.graph.trace import Step, Trace
from ops.transforms.loop import looped, steps_on_demand
from opserve.dtypes import MAX_RANK

CHUNK_BYTES = 1 << 20
"""What the largest value of a chunk may take, so that the next step finds it in the cache."""


def _stacked(spec: Spec, count: int) -> Spec:
    return Spec(spec.dtype, (count, *spec.shape))


class Batcher:
    """`thrift` divides the size of every chunk, for a plan that would be past the memory limit."""

    def __init__(self, trace: Trace, optimisations: Optimisations, thrift: int = 1) -> None:
        self.trace = trace
        self._optimisations = optimisations
        self._thrift = thrift
        self.largest_chunk = 0

    def mapped(self, stacks: Mapping[int, int], results: Sequence[int]) -> list[int]:
        """The stack of each result, given the stack of each of some placeholders. It is worked out in chunks."""
        trace = self.trace
        (count,) = {trace.specs[stack].shape[0] for stack in stacks.values()}
        steps = trace.steps_between(stacks, results)
        varying = {*stacks, *(value for step in steps for value in step.outputs)}
        wanted = [value for value in dict.fromkeys(results) if value in varying and count and trace.specs[value].size]
        made: Mapping[int, int] = {}
        if wanted:
            chunk = self._chunk(steps, varying, count)
            self.largest_chunk = max(self.largest_chunk, chunk)
            made = self._in_chunks(stacks, wanted, count, chunk)
        return [made[x] if x in made else self._repeated(x, count, x in varying) for x in results]

    def stack_for(self, value: int, count: int) -> int:
        """A new input of the trace, which holds `count` of the value."""
        return self.trace.placeholder(_stacked(self.trace.specs[value], count), value in self.trace.chained)

    def may_hold(self, count: int, size: int) -> bool:
        """Whether a plan may keep so many bytes for all of `count` directions at once. If so, it is taken to."""
        if fits := self._thrift == 1 and size <= 32 * CHUNK_BYTES:
            self.largest_chunk = max(self.largest_chunk, count)
        return fits

    def _repeated(self, value: int, count: int, empty: bool = False) -> int:
        spec = _stacked(self.trace.specs[value], count)
        return self.trace.filled(spec, 0) if empty else self.trace.expanded(value, spec.shape)

    def _chunk(self, steps: Sequence[Step], varying: set[int], count: int) -> int:
        """Each pass reads the shared operands again, so a chunk may grow as large as they are."""
        specs = self.trace.specs
        if any(specs[value].ndim >= MAX_RANK - 1 for value in varying):
            return 1
        shared = [
            specs[value].nbytes
            for step in steps
            for value in step.inputs
            if not step.call.op.elementwise and value is not None and value not in varying
        ]
        most = min(count, max([CHUNK_BYTES, *shared]) // max(specs[value].nbytes for value in varying))
        passes = -(-count // max(most // self._thrift, 1))
        return -(-count // passes)

    def _in_chunks(self, stacks: Mapping[int, int], results: Sequence[int], count: int, chunk: int) -> dict[int, int]:
        trace = self.trace
        if chunk == count > 1:
            return self.batched(stacks, results, count)
        if chunk == 1:
            made = looped(trace, stacks, results, None, self._optimisations)
        else:
            parts = {x: self.stack_for(x, chunk) for x in stacks}
            inner = self.batched(parts, results, chunk)
            whole = {parts[value]: stack for value, stack in stacks.items()}
            made = looped(trace, whole, [inner[value] for value in results], chunk, self._optimisations)
        return dict(zip(results, made, strict=True))

    def batched(self, stacks: Mapping[int, int], results: Sequence[int], count: int) -> dict[int, int]:
        """The stack of every value between those that have one and `results`, all `count` at once."""
        found = dict(stacks)
        for step in steps_on_demand(self.trace, stacks, results):
            found.update(zip(step.outputs, self._through(step, found, count), strict=True))
        return found

    def _through(self, step: Step, found: Mapping[int, int], count: int) -> Sequence[int]:
        trace, call = self.trace, step.call
        if not call.written:
            return [self._repeated(value, count, empty=True) for value in step.outputs]
        if ruled := self._by_rule(step, found, count):
            return ruled
        own = {x: trace.placeholder(trace.specs[x], x in trace.chained) for x in found.keys() & step.inputs}
        inputs = [None if x is None else own.get(x, x) for x in step.inputs]
        stacks = {placeholder: found[value] for value, placeholder in own.items()}
        if call.op.decomposition is None:
            outputs = trace.add(call.op, inputs, call.attrs, step.origin, call.output_count)
            return looped(trace, stacks, outputs, None, self._optimisations)
        outputs = trace.expand(call, inputs, step.origin)
        inner = self.batched(stacks, outputs, count)
        return [inner[value] if value in inner else self._repeated(value, count) for value in outputs]

    def _by_rule(self, step: Step, found: Mapping[int, int], count: int) -> list[int] | None:
        trace, call = self.trace, step.call
        if (rule := call.op.batching.stack) is None:
            return None
        stacked, data = [x in found for x in step.inputs], functools.partial(trace.input_of, step)
        try:
            made = rule(Stack(call.op, call.inputs, call.outputs, call.attrs, count, stacked, data=data))
        except FAILURES as error:
            raise step.origin.blame(call.op.explain(error))  # noqa: B904
        if made is None:
            return None
        recipe = Recipe(made if isinstance(made, list) else [made], f"the batching rule of {call.op.name}")

        def wired(wire: Wire) -> int | None:
            value = step.inputs[wire.index]
            return None if value is None else found.get(value, value)

        try:
            values = list(map(Emitter(trace, recipe, wired, step.origin), recipe.expressions))
        except OpError as error:
            if isinstance(error, KernelError) or not (call.op.elementwise and call.op.validate):
                raise
            return None  # It takes some input only in the shape that it had, as Clip does its bounds.
        results = []
        for index, spec in enumerate(call.outputs):
            if index >= len(values) or (value := values[index]) is None or trace.specs[value].size != count * spec.size:
                raise recipe.fault(f"Output {index} does not hold {count} of {list(spec.shape)}.", step.origin)
            results.append(trace.cast(trace.reshaped(value, (count, *spec.shape)), spec.dtype))
        return results
