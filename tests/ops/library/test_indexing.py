"""Repeated indices, exact means and refusals of the indexing ops, against plain loops."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops import OpError
from ops.inprocess import gradient, run

REDUCTIONS = {
    "none": lambda group: group[-1],
    "add": lambda group: np.sum(group, axis=0),
    "mul": lambda group: np.prod(group, axis=0),
    "max": lambda group: np.max(group, axis=0),
    "min": lambda group: np.min(group, axis=0),
    "mean": lambda group: np.mean(group, axis=0),
}
# Narrow and wide slices, densely and sparsely addressed, take different routes.
LAYOUTS = [(12, 1), (12, 3), (12, 40), (3000, 1), (12, 3000)]


@pytest.mark.parametrize(("places", "width"), LAYOUTS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_combines_repeated_indices(reduction, places, width):
    rng = np.random.default_rng(0)
    data, updates = rng.normal(size=(places, width)), rng.normal(size=(60, width))
    indices = rng.integers(0, 10, 60)
    updates[7, 0] = data[indices[0], -1] = np.nan
    expected = data.copy()
    for place in set(indices):
        expected[place] = REDUCTIONS[reduction]([data[place], *updates[indices == place]])
    signed = (indices - places * rng.integers(0, 2, 60))[:, None]
    assert_allclose(run("ScatterND", data, signed, updates, reduction=reduction)[0], expected, 1e-9)
    each = np.broadcast_to(signed, updates.shape)
    assert_allclose(run("ScatterElements", data, each, updates, reduction=reduction)[0], expected, 1e-9)


@pytest.mark.parametrize("shape", [(2, 1), (2, 9), (4_000_000, 1)])
def test_many_float32_values_in_one_place_add_up_accurately(shape):
    data, indices = np.zeros(shape, np.float32), np.ones(100_000, np.int64)
    values = np.full((100_000, shape[1]), 0.1, np.float32)
    assert_allclose(gradient("Gather", data, indices, output_grads={0: values}).gradients["data"][1], 10_000, 1e-7)
    assert_allclose(run("ScatterND", data, indices[:, None], values, reduction="add")[0][1], 10_000, 1e-7)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_gradient_over_many_batches(axis):
    rng = np.random.default_rng(0)
    data, indices = np.zeros((40, 40, 40)), rng.integers(-40, 40, 200)
    dy = rng.normal(size=data.take(indices, axis).shape)
    expected = np.zeros_like(data)
    np.add.at(expected.swapaxes(0, axis), indices, dy.swapaxes(0, axis))
    assert_allclose(gradient("Gather", data, indices, axis=axis, output_grads={0: dy}).gradients["data"], expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_elements_of_tensors_longer_than_a_slab(axis):
    rng = np.random.default_rng(0)
    data, indices = rng.normal(size=(120, 40, 40)), rng.integers(-38, 38, (110, 39, 38))
    dy = rng.normal(size=indices.shape)
    coordinates = list(np.indices(indices.shape))
    coordinates[axis] = indices
    added = np.zeros_like(data)
    np.add.at(added, tuple(coordinates), dy)
    result = gradient("GatherElements", data, indices, axis=axis, output_grads={0: dy})
    assert_array_equal(result.outputs["output"], data[tuple(coordinates)])
    assert_allclose(result.gradients["data"], added)
    assert_allclose(run("ScatterElements", data, indices, dy, axis=axis, reduction="add")[0], data + added)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_the_mean_of_integers_is_exact_and_rounds_down(dtype):
    info = np.iinfo(dtype)
    for group in ([info.max, info.max, info.max - 1], [info.min, info.min + 1], [info.max] * 300 + [info.min]):
        data, updates = np.array(group[:1], dtype), np.array(group[1:], dtype)
        (mean,) = run("ScatterElements", data, np.zeros(len(updates), np.int64), updates, reduction="mean")
        assert mean.tolist() == [sum(group) // len(group)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_mean_of_floats_does_not_overflow(dtype):
    x = np.array([np.finfo(dtype).max, -math.inf], dtype)
    assert_array_equal(run("ScatterElements", x, [0, 1], x, reduction="mean")[0], x)


@pytest.mark.parametrize(
    ("reduction", "updates", "ddata", "dupdates"),
    [
        ("none", [5, 6, 7], [0, 1], [0, 0, 1]),
        ("mul", [5, 0, 7], [0, 1], [0, 70, 0]),
        ("mul", [0, 0, 7], [0, 1], [0, 0, 0]),
        ("max", [2, 1, 2], [1 / 3, 1], [1 / 3, 0, 1 / 3]),
        ("min", [1, 1, 3], [0, 1], [0.5, 0.5, 0]),
        ("mean", [5, 6, 7], [0.25, 1], [0.25, 0.25, 0.25]),
    ],
)
def test_scatter_gradients_with_zeros_and_ties(reduction, updates, ddata, dupdates):
    gradients = gradient("ScatterElements", [2.0, 9.0], [0, -2, 0], np.float64(updates), reduction=reduction).gradients
    assert_allclose(gradients["data"], ddata)
    assert_allclose(gradients["updates"], dupdates)


@pytest.mark.parametrize("index", [3, -4, 123456789, -(2**63), 2**63 - 1])
@pytest.mark.parametrize(
    ("name", "updates"),
    [
        ("Gather", None),
        ("GatherElements", None),
        ("GatherND", None),
        ("ScatterElements", [[1.0]]),
        ("ScatterND", [[1.0]]),
    ],
)
def test_an_index_out_of_range_is_refused(name, updates, index):
    with pytest.raises(OpError, match="needs indices from -3 to 2, but an index is out of range") as refusal:
        run(name, np.ones((3, 1)), [[index]], *[updates] * bool(updates))
    assert (refusal.value.code, refusal.value.loc) == ("index_out_of_range", ("inputs", 1))


def test_an_empty_axis_has_no_valid_index():
    with pytest.raises(OpError, match="not empty"):
        run("ScatterElements", np.ones(0), [0], [1.0])


def test_compress_refuses_to_choose_past_the_end():
    assert run("Compress", [1, 2], [False, True, False])[0].tolist() == [2]
    with pytest.raises(OpError, match="among 2 places"):
        run("Compress", [1, 2], [False, True, True])


@pytest.mark.parametrize(
    ("indices", "marked"),
    [
        (np.array([1.9, -0.5, -3.5, 3, np.nan, np.inf]), [[0, 1], [1, 0], [2, 0]]),
        (np.array([2**64 - 1, 2], np.uint64), [[1, 2]]),
        (np.array([-128, -1], np.int8), [[1, 2]]),
    ],
)
def test_one_hot_marks_nothing_for_an_index_out_of_range(indices, marked):
    assert np.argwhere(run("OneHot", indices, 3, [0, 1])[0]).tolist() == marked


def test_non_zero_of_special_values_and_scalars():
    assert run("NonZero", [np.nan, -0.0, 5e-324])[0].tolist() == [[0, 2]]
    assert [run("NonZero", x)[0].shape for x in (0.0, 1.0)] == [(0, 0), (0, 1)]


@pytest.mark.parametrize(
    ("name", "first", "updates", "attrs"),
    [
        ("Gather", (3, 0), [], {}),
        ("GatherGradient", (1, 1, 0), [], {"shape": [3, 0]}),
        ("GatherND", (3, 0), [], {}),
        ("GatherNDGradient", (1, 0), [], {"shape": [3, 0]}),
        ("ScatterND", (3, 0), [np.ones((1, 0))], {}),
        ("ScatterNDGradient", (3, 0), [], {}),
    ],
)
def test_indices_are_checked_even_if_their_slices_are_empty(name, first, updates, attrs):
    assert not run(name, np.ones(first), [[-3]], *updates, **attrs)[0].size
    with pytest.raises(OpError, match="needs indices from -3 to 2"):
        run(name, np.ones(first), [[3]], *updates, **attrs)


@pytest.mark.parametrize("spoilt", [False, True])
def test_one_index_for_all_the_features_of_a_row(spoilt):
    rng = np.random.default_rng(0)
    indices = np.repeat(rng.integers(-9, 9, (40, 1)), 6, 1)
    indices[-1, -1] = (indices[-1, -1] + spoilt) % 9
    data, updates = rng.standard_normal((9, 6)), rng.standard_normal((40, 6))
    expected = data.copy()
    np.add.at(expected, (indices, np.arange(6)), updates)
    np.testing.assert_allclose(run("ScatterElements", data, indices, updates, reduction="add")[0], expected)
    np.testing.assert_array_equal(run("GatherElements", data, indices)[0], np.take_along_axis(data, indices, 0))


def test_many_rows_near_the_largest_float_do_not_overflow_on_the_way():
    places, large = np.repeat(np.arange(100), 3), np.full((300, 256), 3e38, np.float32)
    assert_allclose(run("ScatterND", large[:100], places[:, None], large, reduction="mean")[0], large[:100], 1e-6)
    large[2::3] *= -1
    assert_array_equal(run("GatherGradient", large, places, shape=[100, 256])[0], np.full((100, 256), large[0, 0]))


def test_the_mean_of_many_rows_is_rounded_once():
    places, updates = np.repeat(np.arange(100), 3), np.tile(np.float32([[1e8], [1], [-1e8]]), (100, 256))
    (mean,) = run("ScatterND", np.zeros((100, 256), np.float32), places[:, None], updates, reduction="mean")
    assert_array_equal(mean, np.full((100, 256), 0.25))
