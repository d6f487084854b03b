"""A product of samples that are all the same, done for one of them."""

import functools
from collections.abc import Sequence

from ops.core.batching import Site
from ops.core.errors import OpError
from ops.graph.trace import Step, Trace


def once_for_all(trace: Trace, repeated: int, one: int, results: Sequence[int]) -> list[int]:
    """The results again, where `repeated` is `one` along axis 0."""
    new: dict[int, int] = {}
    for step in trace.steps_between([repeated], results):
        inputs = [None if x is None else new.get(x, x) for x in step.inputs]
        if (product := _of_one(trace, step._replace(inputs=tuple(inputs)), repeated, one)) is not None:
            new[step.outputs[0]] = trace.expanded(product, step.call.outputs[0].shape)
        elif not new.keys().isdisjoint(step.inputs):
            outputs = trace.add(step.call.op, inputs, step.call.attrs, step.origin, step.call.output_count)
            new.update(zip(step.outputs, outputs, strict=True))
    return [new.get(value, value) for value in results]


def _of_one(trace: Trace, step: Step, repeated: int, one: int) -> int | None:
    call = step.call
    if not (call.op.bilinear and call.op.batching.lanes and repeated in step.inputs and len(step.outputs) == 1):
        return None
    site = Site(call.op, call.inputs, call.outputs, call.attrs, data=functools.partial(trace.input_of, step))
    alone = [0 if x == repeated else None for x in step.inputs]
    for inputs, outputs in call.op.batching.lanes(site):
        if [*inputs, *[None] * (len(alone) - len(inputs))] == alone and list(outputs) == [0]:
            try:
                return trace.add(call.op, [one if x == repeated else x for x in step.inputs], call.attrs, step.origin)[
                    0
                ]
            except OpError as error:
                if type(error) is not OpError:
                    raise
                break  # An attribute fixes the number of samples.
    return None
