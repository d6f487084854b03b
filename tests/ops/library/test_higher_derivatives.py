"""Gradient ops have gradients to any order, which stay right at zeros, and in which an exact 0 wins."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops.core.registry import all_ops, find
from ops.core.sample import Draw, Sample
from ops.core.schema import named_ports
from ops.graph.graph import graph_of_op
from ops.graph.trace import Trace
from ops.inprocess import gradient, run
from ops.runtime.budget import Budget
from ops.testing.sampling import example_of, function_of, sample_of
from ops.transforms.reverse import adjoints
from ops.transforms.rules import Rules
from opserve.dtypes import FLOAT64, FLOATS, cast

FAMILIES = {"shape", "indexing", "linalg", "convolution", "reduction", "loss"}
OPS = [op for op in all_ops() if op.family in FAMILIES or op.name.startswith(("LRN", "Dropout"))]
FORWARD = [op for op in OPS if op.has_gradient and not op.gradient_of]


class Derivatives:
    """One call on a trace, and scalars made of it by differentiating again and again along fixed directions."""

    def __init__(self, op, sample):
        graph = graph_of_op(op, [x is not None for x in sample.inputs], sample.attrs, sample.output_count)
        self.trace = Trace(graph, Budget())
        self.inputs = [None if x is None else self.given(x) for x in sample.inputs]
        outputs = self.trace.add(
            op, self.inputs, op.read_attrs(sample.attrs), graph.nodes[0].origin, sample.output_count
        )
        self.outputs = [value for value in outputs if self.trace.specs[value].dtype in FLOATS]

    def given(self, array):
        value = self.trace.fresh()
        self.trace.feed(value, "", np.asarray(array))
        return value

    def pulled(self, values, upstream, wrt):
        seeds = [self.given(array) for array in upstream]
        self.trace.chained.update(seeds)
        found = adjoints(Rules(self.trace), list(zip(values, seeds, strict=True)), wrt)
        return [found.get(value, self.trace.filled(self.trace.specs[value], 0)) for value in wrt]


def varying(op, sample):
    if not any(spec.dtype == FLOAT64 for spec in function_of(op, sample).plan(sample.inputs).results):
        return []
    ports = named_ports(op.inputs, len(sample.inputs))
    return [
        k
        for k, x in enumerate(sample.inputs)
        if x is not None and x.dtype == FLOAT64 and op.differentiable(ports[k][1])
    ]


def derivative(op, sample, order):
    """The gradients in all inputs of a derivative of one order less. The directions depend on the shapes alone."""
    call, draw = Derivatives(op, sample), Draw(1)
    values, wrt = call.outputs, [call.inputs[k] for k in varying(op, sample)]
    for _ in range(order):
        directions = [draw.floats(call.trace.specs[value].shape) for value in values]
        values = call.pulled(values, directions, wrt)
    return [call.trace.value(value) for value in values], directions


def assert_matches_differences(op, sample, order, step=1e-6):
    draw, positions = Draw(2), varying(op, sample)
    claimed, directions = derivative(op, sample, order)
    for position, slopes in zip(positions, claimed, strict=True):
        move = draw.floats(slopes.shape)

        def moved(by, position=position, move=move):
            inputs = [np.asarray(x + by * move) if k == position else x for k, x in enumerate(sample.inputs)]
            lower, _ = derivative(op, sample.with_inputs(inputs), order - 1)
            return sum(np.sum(part * direction) for part, direction in zip(lower, directions, strict=True))

        expected = (moved(step) - moved(-step)) / (2 * step)
        scale = np.abs(slopes * move).sum() + abs(moved(0)) + 1
        assert abs(np.sum(slopes * move) - expected) <= 1e-6 * scale, (sample, position)


def whole_samples(op, count):
    """Calls with no empty input, of which a mean may be NaN."""
    draw = Draw(0)
    samples = (sample_of(op, draw) for _ in range(20 * count))
    return list(itertools.islice((s for s in samples if all(s.inputs[k].size for k in varying(op, s))), count))


@pytest.mark.parametrize("op", [op for op in OPS if op.is_gradient], ids=repr)
def test_a_gradient_op_has_a_gradient_and_names_its_op(op):
    assert op.has_gradient
    assert op.name.startswith(find(op.gradient_of).name.removesuffix("Gradient"))


@pytest.mark.parametrize("op", FORWARD, ids=repr)
def test_second_and_third_derivatives_match_differences(op):
    for sample, order in itertools.product(whole_samples(op, 4), (2, 3)):
        assert_matches_differences(op, sample, order)


def with_rank(size, rank):
    draw = Draw(rank)
    return draw.integers((size, rank), -3, 3) @ draw.integers((rank, size), -3, 3) / 2


FACTORS = np.array([[2.0, 0, 3, -1, 0.5], [0, 2, 0, 3, 1], [0, 0, 2, 0, 1], [0, 0, 0, 0, 2]])
PLACES = np.array([[0, 0, 0, 1, 0], [1, 1, 1, 1, 0], [2, 2, 2, 2, 2], [0, 0, 0, 1, 1]])
AT_ZEROS = [
    *[("Det", Sample(with_rank(5, rank))) for rank in range(6)],
    ("Det", Sample(np.diag([0.0, 2, 0, 3]))),
    ("Det", Sample(np.eye(3))),
    ("ReduceProd", Sample(FACTORS, np.array([1]))),
    ("ReduceProd", Sample(FACTORS[:2, :3], np.array([1, 0]))),
    *[("CumProd", Sample(FACTORS, np.array(1), exclusive=flag, reverse=flag)) for flag in (False, True)],
    ("ScatterElements", Sample(FACTORS[:, :3], PLACES, FACTORS, axis=1, reduction="mul")),
    ("ScatterND", Sample(FACTORS[:2], PLACES[0, 1:, None], FACTORS, reduction="mul")),
    ("LRN", Sample(FACTORS, size=3, alpha=1.0)),
]


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize(("name", "sample"), AT_ZEROS)
def test_derivatives_are_right_at_zeros_and_singular_matrices(name, sample, order):
    assert_matches_differences(find(name), sample, order)


@pytest.mark.parametrize("gap", [1e-4, 1e-9, 1e-14, 0])
def test_the_hessian_of_det_keeps_its_digits_near_a_singular_matrix(gap):
    x, move = with_rank(3, 2) + gap * np.eye(3), Draw(0).floats((3, 3))
    rows, moves = [np.roll(x, -k, 0) for k in (1, 2)], [np.roll(move, -k, 0) for k in (1, 2)]
    expected = np.cross(rows[0], moves[1]) + np.cross(moves[0], rows[1])
    assert_allclose(gradient("DetGradient", x, 1.0, output_grads={0: move}).gradients["X"], expected, atol=1e-13)


def test_a_norm_of_zero_has_no_curvature():
    x, move = np.array([[0.0, 0.0], [3.0, 4.0]]), np.array([[1.0, 2.0], [4.0, -3.0]])
    result = gradient("ReduceL2Gradient", x, np.ones((2, 1)), axes=[1], output_grads={0: move})
    assert_allclose(result.gradients["X"], [[0, 0], [0.8, -0.6]])


def test_cross_entropy_keeps_its_curvature_when_confident():
    result = gradient("SoftmaxCrossEntropyLossGradient", [[50.0, 0]], [0], 1.0, output_grads={0: np.array([[1.0, 0]])})
    assert_allclose(result.gradients["scores"], [[np.exp(-50), -np.exp(-50)]], rtol=1e-12)
    assert_allclose(result.gradients["dY"], -np.exp(-50), rtol=1e-12)


def test_a_window_of_padding_passes_nothing_back():
    x, window = np.array([[[1.0, 2.0]]]), {"kernel_shape": [1], "pads": [1, 0]}
    (y,) = run("MaxPool", x, **window)
    result = gradient("MaxPoolGradient", x, y, np.ones_like(y), output_grads={0: x * 10}, **window)
    assert_array_equal(result.gradients["dY"], [[[0, 10, 20]]])


def test_a_factor_of_zero_starts_a_discounted_sum_afresh():
    (y,) = run("DiscountedCumSum", [1, np.inf, 3, 4, 5], 0, [9, 0.5, 0, 0.5, 9])
    assert_array_equal(y, [0, 1, np.inf, 3, 5.5])


@pytest.mark.parametrize("name", ["Concat", "Conv", "Einsum", "Gather", "Gemm", "MatMul", "Resize", "Slice", "Tile"])
def test_the_adjoint_of_an_adjoint_is_the_op_itself(name):
    sample = example_of(find(name))
    call = Derivatives(find(name), sample)
    (output,), trace = call.outputs, call.trace
    seed = call.given(trace.value(output))
    backward = adjoints(Rules(trace), [(output, seed)], call.inputs[:1])[call.inputs[0]]
    (forward,) = call.pulled([backward], [sample.inputs[0]], [seed])
    assert [step.call.op.name for step in trace.steps_behind([forward], ())] == [name]


def poisoned(op, sample, draw):
    """Calls with one element of an input replaced, and an upstream gradient of 0 wherever that shows."""
    function = function_of(op, sample)
    clean = function.run(sample.inputs)
    for position, poison in itertools.product(varying(op, sample), (np.nan, np.inf, -np.inf)):
        if op.inputs[min(position, len(op.inputs) - 1)].decides_shape:
            continue
        inputs = [x.copy() if k == position else x for k, x in enumerate(sample.inputs)]
        place = draw.integer(0, inputs[position].size - 1)
        upstream = {name: cast(draw.floats(y.shape), y.dtype) for name, y in clean.items() if y.dtype in FLOATS}
        # NaN shows in every output that reads the element, which an infinity need not.
        for value in (np.nan, poison):
            inputs[position].flat[place] = value
            outputs = function.run(inputs)
            for name, dy in upstream.items():
                dy[outputs[name] != clean[name]] = 0
        yield inputs, upstream


@pytest.mark.parametrize("op", FORWARD, ids=repr)
def test_an_upstream_zero_hides_nan_and_infinity(op):
    draw = Draw(3)
    for sample in whole_samples(op, 8):
        function, wrt = function_of(op, sample), varying(op, sample)
        for inputs, upstream in poisoned(op, sample, draw):
            expected = function.gradient(sample.inputs, upstream, wrt).gradients
            for name, actual in function.gradient(inputs, upstream, wrt).gradients.items():
                assert_allclose(actual, expected[name], 1e-9, 1e-12, equal_nan=False, err_msg=f"{name} of {sample}")


@pytest.mark.parametrize("op", FORWARD, ids=repr)
def test_a_direction_of_zero_gives_zero_beside_nan_and_infinity(op):
    draw = Draw(4)
    for sample in whole_samples(op, 4):
        function, wrt = function_of(op, sample), varying(op, sample)
        for inputs, upstream in poisoned(op, sample, draw):
            still = {k: np.zeros_like(inputs[k]) for k in wrt}
            moved = function.gradient(inputs, {0: np.ones_like(next(iter(upstream.values())))}, wrt, tangents=still)
            stacked = function.gradient(
                inputs, {0: np.zeros((2, *next(iter(upstream.values())).shape))}, wrt, stacked=True
            )
            for results in (moved.tangents, moved.gradient_tangents, stacked.gradients):
                assert not any(result.any() for result in results.values()), sample


SMOOTH = ["Gelu", "Swish", "Mish", "Sigmoid", "Tanh", "Softplus", "Erf", "Asinh", "Atan", "Cosh", "Sinh"]


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize(
    ("name", "attrs", "orders"),
    [*[(name, {}, (3, 4)) for name in SMOOTH], ("Gelu", {"approximate": "tanh"}, (3, 4)), ("rationaltanh", {}, (3,))],
)
def test_a_smooth_function_loses_no_derivative_at_zero(name, attrs, orders, zero):
    for order in orders:
        assert_matches_differences(find(name), Sample(np.array([zero]), **attrs), order, step=1e-7)


@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
@pytest.mark.parametrize(
    ("name", "x", "sign"),
    [("Acosh", 1, 1), ("Asin", 1, 1), ("Asin", -1, 1), ("Acos", 1, -1), ("Acos", -1, -1), ("Atanh", 1, 1)],
)
def test_a_vertical_slope_at_the_end_of_a_domain_has_its_sign(name, x, sign, dtype):
    (slope,) = gradient(name, np.array(x, dtype)).gradients.values()
    assert slope == sign * np.inf
