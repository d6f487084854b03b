"""Views, clamping, wide margins and refusals of the shape ops."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops import OpError
from ops.inprocess import gradient, run

LEAST, MOST = -(2**63), 2**63 - 1
MATRIX = np.arange(6.0).reshape(2, 3)
MATRIX.flags.writeable = False


@pytest.mark.parametrize(
    "call",
    [
        ("Identity",),
        ("linear",),
        ("Reshape", [3, -1]),
        ("Flatten",),
        ("Squeeze",),
        ("Unsqueeze", [0]),
        ("Transpose",),
        ("Expand", [4, 2, 3]),
        ("Slice", [1], [2]),
        ("Split", [1, 1]),
    ],
    ids=lambda call: call[0],
)
def test_views_copy_nothing(call):
    assert all(np.shares_memory(result, MATRIX) for result in run(call[0], MATRIX, *call[1:]))


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (LEAST, MOST, 1, [0, 1, 2, 3]),
        (MOST, LEAST, -1, [3, 2, 1, 0]),
        (MOST, LEAST, LEAST, [3]),
        (1, MOST, MOST, [1]),
        (-9, LEAST, -1, [0]),
        (2, 0, -1, [2, 1]),
        (3, 1, 1, []),
        (1, 3, -1, []),
    ],
)
def test_slice_clamps(start, end, step, expected):
    result = gradient("Slice", np.arange(4.0), [start], [end], [0], [step])
    assert result.outputs["output"].tolist() == expected
    assert np.flatnonzero(result.gradients["data"]).tolist() == sorted(expected)


def source_of(position, length, mode):
    if mode == "edge" or length == 1:
        return min(max(position, 0), length - 1)
    if mode == "wrap":
        return position % length
    return length - 1 - abs(position % (2 * length - 2) - (length - 1))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_margins_of_any_width(mode):
    for length, before, after in itertools.product([1, 2, 4], [0, 1, 3, 14], [0, 2, 7]):
        sources = [source_of(position, length, mode) for position in range(-before, length + after)]
        dy = np.arange(1.0, len(sources) + 1)
        result = gradient("Pad", np.arange(float(length)), [before, after], mode=mode, output_grads={0: dy})
        assert result.outputs["output"].tolist() == sources
        assert_array_equal(result.gradients["data"], np.bincount(sources, dy))


def test_pad_cuts_before_it_adds():
    assert run("Pad", [1, 2, 3, 4], [-2, 3], mode="wrap")[0].tolist() == [3, 4, 3, 4, 3]
    assert run("Pad", [1, 2], [-3, 3], MOST)[0].tolist() == [MOST, MOST]


def test_the_fill_value_gets_only_the_gradient_of_the_margins():
    dy = np.array([1.0, np.inf, 2.0])
    assert gradient("Pad", [5.0], [1, 1], 0.0, output_grads={0: dy}).gradients["constant_value"] == 3


@pytest.mark.parametrize(
    ("name", "argument", "attrs"), [("Pad", [0, 0, 99_999, 0], {"mode": "edge"}), ("Tile", [100_000, 1], {})]
)
def test_long_float32_gradient_sums_stay_accurate(name, argument, attrs):
    dy = np.full((100_000, 2), 0.1, np.float32)
    (dx,) = gradient(name, np.ones((1, 2), np.float32), argument, output_grads={0: dy}, **attrs).gradients.values()
    assert_allclose(dx, 10_000, rtol=1e-6)


def test_range_is_exact_for_int64_and_stops_before_its_limit():
    assert run("Range", LEAST, MOST, MOST)[0].tolist() == [LEAST, -1, MOST - 1]
    assert run("Range", MOST, MOST - 2, -1)[0].tolist() == [MOST, MOST - 1]
    assert run("Range", *np.float32([0, 0.3, 0.1]))[0].shape == (3,)
    assert run("Range", -1.5e308, 1.5e308, 1e308)[0].tolist() == pytest.approx([-1.5e308, -0.5e308, 0.5e308])


def test_range_gradients():
    assert list(gradient("Range", 1.0, 3.0, 0.5).gradients.values()) == [4, 0, 0 + 1 + 2 + 3]


def test_an_uneven_split_leaves_the_last_parts_short():
    assert [len(part) for part in run("Split", np.arange(5), num_outputs=4)] == [2, 2, 1, 0]


@pytest.mark.parametrize("k", [LEAST, -2, 3, MOST])
def test_a_diagonal_outside_the_matrix(k):
    assert not run("EyeLike", MATRIX, k=k)[0].any()


def test_casts_wrap_integers_and_round_once():
    assert run("Cast", [200, -129], to="int8")[0].tolist() == [-56, 127]
    assert run("Cast", [np.nan, -0.0, 0.1], to="bool")[0].tolist() == [True, False, True]
    assert float(run("Cast", 1 + 2**-8 + 2**-40, to="bfloat16")[0]) == 1 + 2**-7


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "cause"),
    [
        ("Reshape", [MATRIX, [-1, -1]], {}, "one may be -1"),
        ("Reshape", [MATRIX, [4, -1]], {}, "hold the 6 elements"),
        ("Reshape", [MATRIX, [0, -1]], {"allowzero": 1}, "cannot infer"),
        ("Reshape", [MATRIX, [2, 3, 0]], {}, "cannot copy"),
        ("Reshape", [MATRIX, [6] + [1] * 32], {}, "rank 33"),
        ("Squeeze", [MATRIX, [0]], {}, "axes of size 1"),
        ("Unsqueeze", [MATRIX, [0, -4]], {}, "repeated"),
        ("Transpose", [MATRIX], {"perm": [0, 0]}, "each of the 2 axes once"),
        ("Slice", [MATRIX, [0], [1], [0], [0]], {}, "steps other than 0"),
        ("Split", [MATRIX, [1, 2]], {}, "add up to 2"),
        ("Split", [MATRIX, [1, 1]], {"num_outputs": 2}, "not both"),
        ("Split", [MATRIX], {}, "needs split, or num_outputs"),
        ("Concat", [MATRIX, MATRIX.T], {"axis": 0}, "differ only on axis 0"),
        ("Expand", [MATRIX, [2]], {}, "broadcast"),
        ("Tile", [MATRIX, [2**40, 2**40]], {}, "memory limit"),
        ("Pad", [MATRIX, [-2, 0, -1, 0]], {}, "cut more than there is"),
        ("Pad", [np.ones(0), [1, 1]], {"mode": "edge"}, "empty axis"),
        ("Range", [0, 5, 0], {}, "delta other than 0"),
        ("Range", [0.0, np.inf, 1.0], {}, "finite"),
        ("Range", [0.0, 1e300, 1e-300], {}, "memory limit"),
        ("Constant", [], {"value_int": 1, "value_float": 1.0}, "exactly one"),
    ],
)
def test_refusals_name_the_cause(name, inputs, attrs, cause):
    with pytest.raises(OpError, match=cause):
        run(name, *inputs, **attrs)
