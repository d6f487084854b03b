"""A stack of directions is one call of each op, and samples are followed through the ops of real networks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ops.core.errors import OpError
from ops.core.sample import Draw
from ops.graph.plan import make_plan
from ops.graph.trace import Trace
from ops.graph.wanted import Wanted
from ops.inprocess import Function, bind
from ops.runtime.budget import Budget
from ops.testing.expecting import differentiable
from ops.testing.sampling import function_of, sample_of
from tests.ops.graph.building import graph, normal
from tests.ops.library.test_higher_derivatives import FORWARD

# The inputs of a few numbers each, for whose stacks the op is called in a loop.
LOOPED = {("Pad", "constant_value"), ("OneHot", "values")}


def ops_called(function, wanted, inputs, seeds, tangents):
    trace = Trace(function.graph, Budget())
    make_plan(function.graph, trace, wanted, inputs, seeds, tangents=tangents)
    return {step.call.op.name for step in trace.steps}


@pytest.mark.parametrize("op", [op for op in FORWARD if not op.name.startswith("Cast")], ids=repr)
def test_a_stack_of_directions_takes_no_loop(op):
    draw = Draw(0)
    for sample in (sample_of(op, draw) for _ in range(6)):
        function = function_of(op, sample)
        names = {position: name for name, position in function.graph.inputs.items()}
        inputs = {name: sample.inputs[position] for position, name in names.items()}
        wrt = tuple(names[k] for k in differentiable(op, sample) if (op.name, names[k]) not in LOOPED)
        if not wrt:
            continue
        wanted = Wanted(differentiate=True, wrt=wrt, stacked=True)
        seeds = {0: np.stack([next(iter(function.run(inputs).values()))] * 3)}
        assert "Loop" not in ops_called(function, wanted, inputs, seeds, {}), sample
        for name in wrt:
            assert "Loop" not in ops_called(function, wanted, inputs, {}, {name: np.stack([inputs[name]] * 3)}), sample


def test_a_stack_keeps_an_axis_out_of_range():
    function = Function(graph("x axis", [("CumSum", "x axis", "y")], "y"))
    wanted = Wanted(differentiate=True, gradients_only=True, stacked=True)
    with pytest.raises(OpError, match="out of range"):
        function.answer(wanted, [np.ones(3), np.array(-2)], {0: np.ones((2, 3))})


IMAGES = [
    ("Pad", "x pads", "padded", {"mode": "reflect"}),
    ("Conv", "padded w b", "conv", {"group": 2}),
    ("Exp", "conv", "active"),
    ("MaxPool", "active", "pooled", {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ("ConvTranspose", "pooled w", "spread", {"group": 2}),
    ("LRN", "spread", "local", {"size": 3}),
    ("Resize", "pooled roi scales", "resized", {"mode": "linear"}),
    ("DepthToSpace", "pooled", "shuffled", {"blocksize": 2}),
    ("Concat", "local resized shuffled", "joined", {"axis": 1}),
    ("Slice", "joined starts ends axes", "sliced"),
    ("AveragePool", "sliced", "mean", {"kernel_shape": [2, 2]}),
    ("GlobalMaxPool", "mean", "peaks"),
    ("FC", "peaks dense bias", "y"),
]
IMAGE_INPUTS = {
    "x": normal(3, 2, 4, 4, dtype=float),
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "w": normal(4, 1, 3, 3, dtype=float) / 3,
    "b": normal(4, dtype=float),
    "roi": np.zeros(0),
    "scales": np.float32([1, 1, 2, 2]),
    "starts": np.array([0, 1]),
    "ends": np.array([99, 7]),
    "axes": np.array([0, 1]),
    "dense": normal(2, 6, dtype=float),
    "bias": normal(2, dtype=float),
}
TOKENS = [
    ("Split", "x", "q k", {"axis": -1, "num_outputs": 2}),
    ("Einsum", "q k", "scores", {"equation": "bqd,bkd->qbk"}),
    ("Transpose", "scores", "square", {"perm": [1, 0, 2]}),
    ("Trilu", "square", "causal", {"upper": False}),
    ("CumSum", "causal last", "running"),
    ("Tile", "running repeats", "tiled"),
    ("TopK", "tiled count", "best places"),
    ("GatherElements", "tiled places", "picked", {"axis": -1}),
    ("Gather", "table places", "looked_up"),
    ("Mul", "picked looked_up", "mixed"),
    ("Gather", "mixed last", "final", {"axis": 1}),
    ("Dropout", "final", "kept"),
    ("NegativeLogLikelihoodLoss", "kept labels", "y", {"reduction": "none"}),
]
TOKEN_INPUTS = {
    "x": normal(3, 3, 4, dtype=float),
    "last": np.array(-1),
    "repeats": np.array([1, 1, 2]),
    "count": np.array([6]),
    "table": normal(6, dtype=float),
    "labels": np.array([0, 2, 1]),
}


@pytest.mark.parametrize(("nodes", "inputs"), [(IMAGES, IMAGE_INPUTS), (TOKENS, TOKEN_INPUTS)])
def test_per_sample_passes_through_a_network(nodes, inputs):
    function, x = Function(graph(" ".join(inputs), nodes, "y")), inputs["x"]
    jacobians = function.gradient(inputs, wrt=["x"], jacobian=True, per_sample=True).gradients["x"]
    move = Draw(0).floats(x.shape)
    ahead, behind = (function.run(inputs | {"x": x + step * move})["y"] for step in (1e-6, -1e-6))
    claimed = np.einsum("noi,ni->no", jacobians.reshape(3, -1, x[0].size), move.reshape(3, -1))
    assert claimed.all()
    assert_allclose(claimed, (ahead - behind).reshape(3, -1) / 2e-6, rtol=1e-6)
    whole = function.gradient(inputs, wrt=["x"], hessian="diagonal").hessians["x"]
    traces = function.gradient(inputs, wrt=["x"], hessian="trace", per_sample=True).hessians["x"]
    assert_allclose(traces, whole.reshape(3, -1).sum(1), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "others", "attrs"),
    [
        ("Slice", [[-1], [-9], [0], [-1]], {}),
        ("Gather", [[1, 2, 0]], {}),
        ("GatherElements", [np.zeros((3, 3), int)], {}),
        ("GatherND", [[[1], [2], [0]]], {}),
        ("Pad", [[1, 0, -1, 0]], {}),
        ("CumSum", [-2], {}),
        ("TopK", [[3]], {"axis": 0}),
        ("ScatterElements", [np.zeros((3, 3), int), np.ones((3, 3))], {}),
        ("Einsum", [np.ones((3, 3))], {"equation": "ij,ki->kj"}),
    ],
)
def test_per_sample_is_refused_along_the_axis_that_an_op_works_on(name, others, attrs):
    inputs = [normal(3, 3, dtype=float), *map(np.array, others)]
    function = bind(name, inputs, attrs)
    with pytest.raises(OpError, match=f"{name} mixes the samples"):
        function.gradient(inputs, wrt=[0], hessian="trace", per_sample=True)
