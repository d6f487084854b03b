"""Concrete calls of any op, made from its declaration: the example, small random ones and a large one."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ops.core.registry import find
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, Port, named_ports
from ops.core.seeds import PICKED
from ops.core.spec import Shape
from ops.graph.graph import graph_of_op
from ops.graph.plan import make_plan
from ops.graph.program import Optimisations
from ops.graph.trace import Trace
from ops.graph.wanted import Wanted
from ops.inprocess import Function
from ops.runtime.budget import Budget
from opserve.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, UNSIGNED, Array, DType, cast

LARGE_SHAPE = (1024, 1024)


def function_of(op: Op, sample: Sample) -> Function:
    graph = graph_of_op(op, [x is not None for x in sample.inputs], sample.attrs, sample.output_count)
    function = Function(graph, seed=PICKED[0])  # Every call draws the same, and a node's own seed holds.
    # A check makes each call several times, and equal ones share their plans.
    if not any(isinstance(value, np.ndarray) for value in sample.attrs.values()):
        function.graph.identity = (op, *[x is None for x in sample.inputs], repr(sample.attrs), sample.output_count)
    return function


def example_of(op: Op) -> Sample:
    """The declared example, or one made up to suit the op. Its floats are float32."""
    if op.example is not None:
        return retyped(op, op.example if isinstance(op.example, Sample) else Sample(op.example), FLOAT32)
    if op.gradient_of and (emitted := _emitted(op, example_of(find(op.gradient_of)), Draw(0))):
        return emitted
    drawn = _elementwise(op, Draw(0), (3,), varied=False) if op.elementwise and not op.samples else _draw(op, Draw(0))
    rounded = [np.round(x, 2) if isinstance(x, np.ndarray) and x.dtype == FLOAT64 else x for x in drawn.inputs]
    return retyped(op, drawn.with_inputs(rounded), FLOAT32)


def sample_of(op: Op, draw: Draw, dtype: DType = FLOAT64) -> Sample:
    """A small random valid call."""
    return retyped(op, _draw(op, draw), dtype)


def large_of(op: Op, draw: Draw, dtype: DType = FLOAT32) -> Sample | None:
    """A call of realistic size, if the op has such a thing."""
    if op.large:
        return retyped(op, op.large(draw), dtype)
    if op.elementwise:
        return retyped(op, _elementwise(op, draw, LARGE_SHAPE, varied=False), dtype)
    forward = large_of(find(op.gradient_of), draw, dtype) if op.gradient_of else None
    return forward and _emitted(op, forward, draw)


def emptied(sample: Sample) -> Iterator[Sample]:
    """The call with some axes emptied, in every likely way. Many of these calls are invalid.

    Which axes must agree is not declared, so those of one length are emptied singly, in pairs and all together.
    """
    alike: dict[int, list[tuple[int, int]]] = {}
    for position, x in enumerate(sample.inputs):
        for axis, length in enumerate(() if x is None else x.shape):
            alike.setdefault(length, []).append((position, axis))
    alike.pop(0, None)
    for axes in alike.values():
        pairs = [pair for pair in itertools.combinations(axes, 2) if pair[0][0] != pair[1][0]]
        for chosen in dict.fromkeys([*zip(axes), *pairs, tuple(axes)]):
            inputs = list(sample.inputs)
            for position, axis in chosen:
                inputs[position] = inputs[position].take([], axis)
            yield sample.with_inputs(inputs)


def retyped(op: Op, sample: Sample, dtype: DType) -> Sample:
    """The sample as arrays, with its floats and its inputs of type `T` as `dtype` wherever the op allows that."""
    inputs: list[Array | None] = []
    for (_, port), given in zip(named_ports(op.inputs, len(sample.inputs)), sample.inputs, strict=True):
        if given is None:
            inputs.append(None)
            continue
        array = np.asarray(given)
        target = array.dtype if array.dtype in port.dtypes else port.default_dtype(False)
        if dtype in port.dtypes and (port.variable == "T" or array.dtype in FLOATS):
            target = dtype
        if array.dtype in FLOATS and target not in FLOATS:
            array = np.asarray(array > 0 if target == BOOL else np.ceil(np.abs(array) * 3) * np.sign(array))
        inputs.append(cast(np.asarray(np.abs(array)) if target in UNSIGNED else array, target))
    return sample.with_inputs(inputs)


def _draw(op: Op, draw: Draw) -> Sample:
    if op.samples:
        return op.samples(draw)
    if op.elementwise:
        return _elementwise(op, draw, draw.shape(), varied=True)
    if op.gradient_of:
        for _ in range(200):
            if emitted := _emitted(op, sample_of(find(op.gradient_of), draw), draw):
                return emitted
    if op.example is None:
        raise ValueError(f"{op.name} needs an example or samples in its declaration.")
    example = example_of(op)
    return example.with_inputs([_jittered(x, draw) for x in example.inputs])


def _jittered(array: Array | None, draw: Draw) -> Array | None:
    return array * draw.floats(array.shape, 0.9, 1.1) if array is not None and array.dtype in FLOATS else array


def _elementwise(op: Op, draw: Draw, shape: Shape, varied: bool) -> Sample:
    def values(port: Port) -> Array:
        own = draw.broadcastable(shape) if varied and op.broadcast else shape
        low, high = op.domain.get(port.name, (-2.0, 2.0)) if isinstance(op.domain, Mapping) else op.domain
        if port.dtypes & FLOATS:
            return draw.floats(own, low, high)
        return draw.integers(own, int(low), int(high)) if INT64 in port.dtypes else draw.booleans(own)

    count = len(op.inputs) + (op.inputs[-1].variadic and (draw.integer(0, 2) if varied else 1))
    attrs: dict[str, Any] = dict(op.example.attrs) if isinstance(op.example, Sample) else {}
    variations: dict[str, Callable[[Any], Any]] = {
        "float": lambda usual: (usual or 0.5) * draw.number(0.5, 1.5),
        "bool": lambda _: draw.flag(),
    }
    for name, attribute in op.attrs.items():
        if varied and attribute.choices:
            attrs[name] = draw.choice(*attribute.choices)
        elif varied and attribute.kind in variations and draw.flag():
            attrs[name] = variations[attribute.kind](attrs.get(name, attribute.default))
    return Sample(*[values(port) for _, port in named_ports(op.inputs, count)], **attrs)


def _emitted(op: Op, forward: Sample, draw: Draw) -> Sample | None:
    """The call of the gradient op `op` that differentiating the forward call makes, if it makes one."""
    present = [x is not None for x in forward.inputs]
    graph = graph_of_op(find(op.gradient_of or ""), present, forward.attrs, forward.output_count)
    inputs = dict(zip(graph.inputs, [x for x in forward.inputs if x is not None], strict=True))
    seeds: dict[str | int, Array] = {
        index: cast(np.asarray(np.round(draw.floats(spec.shape), 2)), spec.dtype)
        for index, spec in enumerate(Function(graph).plan(inputs).results)
        if spec.dtype in FLOATS
    }
    trace = Trace(graph, Budget())
    make_plan(graph, trace, Wanted(differentiate=True), inputs, seeds, Optimisations(fold=False))
    for step in (*trace.composites, *trace.steps):
        if step.call.op is op:
            arrays = [None if value is None else np.array(trace.value(value), order="C") for value in step.inputs]
            attrs = {name: value for name, value in step.call.attrs.items() if value is not op.attrs[name].default}
            several = len(step.outputs) > op.fewest_outputs
            return Sample(*arrays, output_count=len(step.outputs) if several else None, **attrs)
    return None
