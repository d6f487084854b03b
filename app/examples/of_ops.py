"""An op's example as requests."""

import numpy as np

from app.examples.values import Json, json_tensor, json_value, uneven
from ops.core.errors import OpError
from ops.core.sample import Sample
from ops.core.schema import Op
from ops.graph.graph import graph_of_op
from ops.graph.plan import get_plan
from ops.graph.wanted import Key, Wanted
from ops.runtime.budget import Budget
from opserve.dtypes import FLOATS, Array

_MADE_UP_DIGITS = 4
_ROUNDING_NOISE = 1e-4


def op_examples(op: Op, sample: Sample) -> Json:
    digits = _MADE_UP_DIGITS if op.example is None else None
    request: Json = {"inputs": [None if x is None else json_tensor(x, digits) for x in sample.inputs]}
    if sample.attrs:
        request["attrs"] = {name: json_value(op.attrs[name].read(value)) for name, value in sample.attrs.items()}
    if sample.output_count is not None:
        request["num_outputs"] = sample.output_count
    try:
        return {"example": request, "gradient_example": request | _gradient_fields(op, sample)}
    except OpError:
        return {"example": request, "gradient_example": None}


def _gradient_fields(op: Op, sample: Sample) -> Json:
    """`output_grads`, if the default hides a gradient: the sum of Softmax's output is 1 whatever its input."""
    graph = graph_of_op(op, [x is not None for x in sample.inputs], sample.attrs, sample.output_count)
    inputs = {name: np.asarray(sample.inputs[position]) for name, position in graph.inputs.items()}

    def differentiate(seeds: dict[Key, Array]) -> tuple[dict[str, Array], int]:
        """The outputs, and how many of the gradients vanish."""
        plan = get_plan(graph, Wanted(differentiate=True), inputs, seeds, Budget())
        results = plan.run([*inputs.values(), *seeds.values()])
        vanishing = sum(bool((abs(x) < _ROUNDING_NOISE).all()) for x in results[len(plan.outputs) :])
        return dict(zip(plan.outputs, results, strict=False)), vanishing

    outputs, vanishing = differentiate({})
    seeds: dict[Key, Array] = {name: uneven(y.dtype, y.shape) for name, y in outputs.items() if y.dtype in FLOATS}
    if vanishing and differentiate(seeds)[1] < vanishing:
        return {"output_grads": {name: json_tensor(seed)["data"] for name, seed in seeds.items()}}
    return {}
