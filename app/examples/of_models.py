"""A model's examples. It does not say which sizes its free dimensions may have, so they are found by trial."""

import functools
import math
import re
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from app.examples.values import Json, json_tensor, uneven
from ops.core.errors import OpError
from ops.core.spec import Spec
from ops.graph.graph import Graph
from ops.graph.plan import make_plan
from ops.graph.trace import Trace
from ops.graph.wanted import Wanted
from ops.runtime.budget import Budget
from opserve.dtypes import FLOATS, NAMES, Array

Dimension = str | tuple[str, int]
"""A free dimension: its name, or else its input and axis."""
Sizes = dict[Dimension, int]
Inputs = Mapping[str, Array | Spec]

_WRITTEN_ELEMENTS = 4096
_USUAL_SIZES = {*range(1, 17), 24, 28, 32, 48, 64, 96, 128, 224, 256, 299, 384, 512, 1024}
_GUESSED_RANKS = (2, 4, 3, 1, 0)
# Describing passes no admission, so the search and its trial runs stay this small.
_SEARCH_STEPS = 40_000
_STEPS_PER_TRIAL = 10
TRIAL_MEMORY = 64 << 20
TRIAL_WORK = 10**9


@functools.cache
def example_inputs(graph: Graph) -> Inputs | None:
    open_rank = any(graph.declared[name].shape is None for name in graph.inputs)
    found = (_Search(graph, rank).inputs() for rank in (_GUESSED_RANKS if open_rank else _GUESSED_RANKS[:1]))
    return next((inputs for inputs in found if inputs is not None), None)


@functools.cache
def model_examples(graph: Graph) -> Json:
    """A request for each verb, or None where there is none that can be written out."""
    examples: Json = dict.fromkeys(("example", "gradient_example", "plan_example"))
    if (inputs := example_inputs(graph)) is None:
        return examples
    request = {"inputs": {name: _written(x) for name, x in inputs.items()}}
    examples["plan_example"] = request
    if not any(isinstance(x, Spec) for x in inputs.values()):
        examples["example"] = request
        if _failure(graph, inputs, Wanted(differentiate=True))[1] is None:
            examples["gradient_example"] = request
    return examples


def _written(x: Array | Spec) -> Json:
    return {"dtype": NAMES[x.dtype], "shape": list(x.shape)} if isinstance(x, Spec) else json_tensor(x)


def _failure(graph: Graph, inputs: Inputs, wanted: Wanted) -> tuple[int, str | None]:
    """How many steps were planned, and what went wrong, if anything. A call that is cheap is also run."""
    trace = Trace(graph, Budget(TRIAL_MEMORY, TRIAL_WORK))
    try:
        plan = make_plan(graph, trace, wanted, inputs, {})
        cheap = plan.memory <= TRIAL_MEMORY and plan.work <= TRIAL_WORK
        if cheap and not any(isinstance(x, Spec) for x in inputs.values()):
            plan.run(list(inputs.values()))
    except OpError as error:
        return len(trace.steps), error.detail
    return len(trace.steps), None


class _Search:
    """Starts with every size 1 and changes one dimension, or the trailing ones together, at a time.

    It goes on from any sizes that fail in a new way, as that means that an earlier obstacle is passed.
    """

    def __init__(self, graph: Graph, rank: int) -> None:
        """`rank` is for the inputs that declare none."""
        self._graph = graph
        self._shapes: dict[str, list[int | Dimension]] = {}
        for name in graph.inputs:
            declared = graph.declared[name].shape
            axes = enumerate((None,) * rank if declared is None else declared)
            self._shapes[name] = [(name, axis) if size is None else size for axis, size in axes]
        free = [
            (axis, size)
            for shape in self._shapes.values()
            for axis, size in enumerate(shape)
            if not isinstance(size, int)
        ]
        trailing = [tuple(size for axis, size in free if axis >= first) for first in (2, 1, 0)]
        self._groups = [group for group in dict.fromkeys([*trailing, *((size,) for _, size in free)]) if group]
        self._start: Sizes = {size: 1 for _, size in free}
        fixed = [*self._shapes.values(), *(spec.shape for spec in graph.weight_specs.values())]
        self._sizes = sorted(
            _USUAL_SIZES | {size for shape in fixed for size in shape if isinstance(size, int) and size}
        )

    def inputs(self) -> Inputs | None:
        pending: list[Iterator[Sizes]] = [iter([self._start])]
        failures: set[Hashable] = set()
        spent = 0
        # An index may have to be 0, and a divisor or a size may not be.
        wholes = (1,) if all(self._graph.declared[name].dtype in FLOATS for name in self._shapes) else (1, 0)
        while pending and spent < _SEARCH_STEPS:
            if (sizes := next(pending[-1], None)) is None:
                pending.pop()
                continue
            for whole in wholes:
                inputs = self._filled(sizes, whole)
                steps, detail = _failure(self._graph, inputs, Wanted())
                if detail is None:
                    return inputs
                spent += steps + _STEPS_PER_TRIAL
                if (failure := (steps, re.sub(r"\d+", "", detail))) not in failures:
                    failures.add(failure)
                    pending.append(self._neighbours(sizes))
        return None

    def _neighbours(self, sizes: Sizes) -> Iterator[Sizes]:
        return (sizes | dict.fromkeys(group, size) for size in self._sizes for group in self._groups)

    def _filled(self, sizes: Sizes, whole: int) -> Inputs:
        inputs: dict[str, Array | Spec] = {}
        for name, declared in self._shapes.items():
            dtype = self._graph.declared[name].dtype
            shape = tuple(size if isinstance(size, int) else sizes[size] for size in declared)
            if math.prod(shape) > _WRITTEN_ELEMENTS:
                inputs[name] = Spec(dtype, shape)
            else:
                varies = dtype in FLOATS and name not in self._graph.deciding
                inputs[name] = uneven(dtype, shape) if varies else np.full(shape, whole, dtype)
        return inputs
