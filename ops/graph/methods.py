"""The planner's choice of a method for each step whose op has several."""

import functools
from collections.abc import Iterator, Sequence

from ops.core.call import Call
from ops.core.declare import unlisted
from ops.core.methods import Packer, Setting
from ops.core.registry import find
from ops.core.spec import Shape, Tensor
from ops.graph.trace import Step, Trace
from opserve.dtypes import HALVES, Array


def _per_channel_shape(bias: Tensor, *, rank: int) -> Shape:
    return (*bias.shape, *[1] * (rank - 2))


def _per_channel(bias: Array, *, rank: int) -> Array:
    return bias.reshape(_per_channel_shape(bias, rank=rank))


_PER_CHANNEL = unlisted("PerChannel(B) -> Y", _per_channel, shape=_per_channel_shape, reshapes=True)


def _compared(steps: Sequence[Step], results: Sequence[int]) -> set[int | None]:
    """The values whose ties matter: all that lead to a step that breaks ties, and results but for a last formula."""
    deciding, shown = set[int | None](), set[int | None](results)
    for call, inputs, outputs, _ in reversed(steps):
        if call.op.breaks_ties or not deciding.isdisjoint(outputs):
            deciding.update(x for position, x in enumerate(inputs) if position not in call.derivatives)
        elif (call.op.elementwise or call.op.moves_data) and not call.derivatives and not shown.isdisjoint(outputs):
            shown.update(inputs)
    return deciding | shown


def _bias_apart(step: Step, position: int, trace: Trace) -> Iterator[Step]:
    """The step without its bias, and then the addition, which fuses with the formulas after it."""
    call, inputs, outputs, origin = step
    (spec,), column, product = call.outputs, trace.fresh(), trace.fresh()
    reshaping = Call(_PER_CHANNEL, [call.inputs[position]], {"rank": spec.ndim})
    trace.specs.update({column: reshaping.outputs[0], product: spec})
    yield Step(reshaping, (inputs[position],), (column,), origin)
    yield Step(call, (*inputs[:position], None, *inputs[position + 1 :]), (product,), origin)
    yield Step(Call(find("Add"), [spec, *reshaping.outputs], {}), (product, column), outputs, origin)


def with_methods(steps: Sequence[Step], results: Sequence[int], trace: Trace) -> Sequence[Step]:
    if not any(step.call.op.method for step in steps):
        return steps
    compared, graph = _compared(steps, results), trace.graph
    read = {*results, *(x for step in steps for x in step.inputs)}
    planned: list[Step] = []
    for step in steps:
        call = step.call
        if call.op.method is None or not call.written:
            planned.append(step)
            continue
        stored = {
            position: Packer(functools.partial(graph.packings.get, x))
            for position, x in enumerate(step.inputs)
            if x in graph.weights
        }
        ties_matter = not call.derivatives and not compared.isdisjoint(step.outputs)
        unread = frozenset(k for k, x in enumerate(step.outputs) if x not in read)
        step = step._replace(call=call.planned(Setting(stored, ties_matter, unread)))
        bias = step.call.method.bias if step.call.method else None
        # Half precision is rounded once, after the bias.
        if bias is None or step.inputs[bias] is None or call.outputs[0].dtype in HALVES:
            planned.append(step)
        else:
            planned += _bias_apart(step, bias, trace)
    return planned
