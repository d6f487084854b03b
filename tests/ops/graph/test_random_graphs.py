"""Random graphs give the same results with any optimisations, and gradients that agree with finite differences."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.formula import loop
from ops.graph import program
from ops.graph.program import Optimisations
from tests.ops.graph.building import GRADIENT, UNOPTIMISED, VALUE, graph, normal, plan_of

SIDE = 6
SHAPES = {"a": (SIDE, SIDE), "b": (SIDE, SIDE), "row": (SIDE,), "scalar": ()}
CONSTANTS = {"zero": [0], "one": [1], "back": [-1], "past": [-99], "full": [SIDE, SIDE], "picks": [0, 3, 3, 5, 1, 0]}
NAMES = ["a", "b", "c", "d"]

# Each recipe makes a square `out` from the squares `p` and `q`.
SMOOTH = [
    *([(op, "p", "out")] for op in ("Tanh", "Cos", "Sigmoid", "Neg", "Identity", "Transpose", "Softmax")),
    *([(op, "p q", "out")] for op in ("Add", "Sub", "Mul", "MatMul")),
    [("Sum", "p row q", "out")],
    [("Cos", "row", "t"), ("Mul", "t p", "out")],
    [("Add", "p scalar", "out")],
    [("Tanh", "fixed", "t"), ("Add", "t p", "out")],
    [("ReduceMean", "p one", "t"), ("Sub", "q t", "out")],
    [("Slice", "p zero one", "t"), ("Expand", "t full", "out")],
    [("Slice", "p back past one back", "out")],
    [("Reshape", "p back", "t"), ("Cos", "t", "t"), ("Shape", "q", "u"), ("Reshape", "t u", "out")],
    [("Split", "p", "t u", {"num_outputs": 2}), ("Neg", "t", "t"), ("Concat", "u t", "out", {"axis": 0})],
    [("Concat", "p q", "t", {"axis": 0}), ("Split", "t", "u out", {"num_outputs": 2})],
    [("Gather", "p picks", "out")],
]
KINKED = [
    [("Relu", "p", "out")],
    [("Max", "p q", "out")],
    [("Less", "p q", "t"), ("Where", "t p row", "out")],
    [("Cast", "p", "t", {"to": "float16"}), ("CastLike", "t q", "out")],
]


@st.composite
def graphs(draw, recipes):
    constants = {name: np.array(numbers) for name, numbers in CONSTANTS.items()}
    nodes = [("Constant", "", name, {"value": array}) for name, array in constants.items()]
    nodes += [("Constant", "", "t", {"value": normal(SIDE, SIDE)}), ("CastLike", "t a", "fixed")]
    defined = NAMES[:2]
    for recipe in draw(st.lists(st.sampled_from(recipes), min_size=3, max_size=12)):
        roles = {"p": defined[-1], "q": draw(st.sampled_from(defined)), "out": draw(st.sampled_from(NAMES))}
        if draw(st.booleans()):
            roles["p"] = draw(st.sampled_from(defined))
        for op, reads, writes, *attrs in recipe:
            reads, writes = (" ".join(roles.get(name, name) for name in names.split()) for names in (reads, writes))
            nodes.append((op, reads, writes, *attrs))
        defined = [*(name for name in defined if name != roles["out"]), roles["out"]]
    outputs = {defined[-1], *draw(st.lists(st.sampled_from(defined), max_size=2))}
    return graph(" ".join(SHAPES), nodes, " ".join(sorted(outputs)))


def arrays(shapes, dtype, seed):
    return {
        name: normal(*shape, dtype=dtype, seed=seed + k) / dtype(2) for k, (name, shape) in enumerate(shapes.items())
    }


def inputs_and_seeds(built, dtype):
    inputs = {name: np.asarray(x) for name, x in arrays(SHAPES, dtype, 0).items()}
    return inputs, arrays(dict.fromkeys(built.outputs, (SIDE, SIDE)), dtype, 10)


@pytest.fixture(scope="module", autouse=True)
def short_blocks():
    """Small tensors then take the paths of large ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "BLOCK", 16)
        patch.setattr(program, "REUSED_BYTES", 64)
        yield


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(graphs(SMOOTH + KINKED), st.sampled_from([np.float16, np.float32, np.float64]), st.booleans())
def test_optimisations_change_nothing(built, dtype, differentiate):
    inputs, seeds = inputs_and_seeds(built, dtype)
    wanted, seeds = (GRADIENT, seeds) if differentiate else (VALUE, {})
    feeds = [*inputs.values(), *seeds.values()]
    before = [x.copy() for x in feeds]
    expected = [y.copy() for y in plan_of(built, inputs, wanted, seeds, UNOPTIMISED).run(feeds)]
    # Reuse changes layouts, and so the order in which a sum adds.
    tolerance = 20 * np.finfo(dtype).eps
    for switches in itertools.product([False, True], repeat=3):
        plan = plan_of(built, inputs, wanted, seeds, Optimisations(*switches))
        for results in (plan.run([x.copy() for x in feeds], overwrite=True), plan.run(feeds)):
            for result, plain in zip(results, expected, strict=True):
                assert (result.dtype, result.shape) == (plain.dtype, plain.shape)
                assert np.allclose(result, plain, tolerance, tolerance, equal_nan=True)
    np.testing.assert_equal(feeds, before)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(graphs(SMOOTH))
def test_gradients_agree_with_finite_differences(built):
    inputs, seeds = inputs_and_seeds(built, np.float64)
    forward, step = plan_of(built, inputs), 1e-6
    gradients = plan_of(built, inputs, GRADIENT, seeds).run([*inputs.values(), *seeds.values()])[len(seeds) :]
    for (name, direction), gradient in zip(arrays(SHAPES, np.float64, 20).items(), gradients, strict=True):
        ahead, behind = (
            forward.run([*(inputs | {name: np.asarray(inputs[name] + shift * direction)}).values()])
            for shift in (step, -step)
        )
        slope = np.sum((np.array(ahead) - behind) * [*seeds.values()]) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-5, abs=1e-6)
