"""The dtypes and shapes of a model's inner values. What ONNX's inference leaves open is found by trying sizes."""

import contextlib
import functools
from collections.abc import Mapping

from app.examples.of_models import TRIAL_MEMORY, TRIAL_WORK, Dimension, Sizes, example_inputs
from ops.core.errors import OpError
from ops.core.spec import Spec
from ops.graph.graph import Declared, Graph
from ops.graph.trace import Trace
from ops.runtime.budget import Budget

# Large first, so that a size which is divided or rounded still changes.
_OTHER_SIZES = (97, 224, 64, 7, 2)
_MOST_TRIALS = 40


def _specs(graph: Graph, shapes: Mapping[str, list[int | Dimension]], sizes: Sizes) -> Mapping[int, Spec]:
    """Of every value that inputs of these sizes settle without their data."""
    trace = Trace(graph, Budget(TRIAL_MEMORY, TRIAL_WORK))
    for name, value in graph.inputs.items():
        shape = tuple(size if isinstance(size, int) else sizes[size] for size in shapes[name])
        trace.feed(value, name, Spec(graph.declared[name].dtype, shape))
    for op, inputs, outputs, attrs, origin in graph.nodes:
        if all(x is None or x in trace.specs or x in trace.containers for x in inputs):
            with contextlib.suppress(OpError):
                trace.add(op, inputs, attrs, origin, len(outputs), outputs)
    return {value: trace.specs[value] for value in graph.names.values() if value in trace.specs}


def _trials(graph: Graph) -> list[tuple[Sizes, Mapping[int, Spec]]]:
    """The example's sizes and others. Empty unless every free dimension has taken two."""
    example, shapes, start = example_inputs(graph), dict[str, list[int | Dimension]](), Sizes()
    by_axis: dict[int, list[Dimension]] = {}
    for name in graph.inputs:
        if example is None or (declared := graph.declared[name].shape) is None:
            return []
        shapes[name] = [(name, axis) if size is None else size for axis, size in enumerate(declared)]
        for axis, size in enumerate(shapes[name]):
            if not isinstance(size, int):
                start[size] = example[name].shape[axis]
                by_axis.setdefault(axis, []).append(size)
    trials, varied, left = [(start, _specs(graph, shapes, start))], set[Dimension](), _MOST_TRIALS
    # Dimensions of different names may have to be equal.
    for group in (*([size] for size in start), *by_axis.values(), [*start]):
        for other in _OTHER_SIZES:
            if left and not varied.issuperset(group) and other not in [start[size] for size in group]:
                left, sizes = left - 1, start | dict.fromkeys(group, other)
                if (specs := _specs(graph, shapes, sizes)).keys() >= trials[0][1].keys():
                    trials.append((sizes, specs))
                    varied.update(group)
    return trials if varied.issuperset(start) else []


@functools.cache
def inner_values(graph: Graph) -> dict[str, Declared | None]:
    found, trials = {name: graph.declared_inner(name) for name in graph.names}, _trials(graph)
    if not trials:
        return found
    named = {tuple(sizes[x] for sizes, _ in trials): x for x in reversed(trials[0][0]) if isinstance(x, str)}
    for name, value in graph.names.items():
        is_proved = (known := found[name]) and known.shape is not None and None not in known.shape
        if not is_proved and value in trials[0][1]:
            specs = [specs[value] for _, specs in trials]
            axes = zip(*[spec.shape for spec in specs], strict=False)
            shape = tuple(sizes[0] if len(set(sizes)) == 1 else named.get(sizes) for sizes in axes)
            found[name] = Declared(specs[0].dtype, shape if len({spec.ndim for spec in specs}) == 1 else None)
    return found
