"""A loop gives NumPy's results however its arrays lie in memory, and the same bits compiled or not."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ops.core.sample import Draw
from ops.formula import fused, rarely
from ops.formula.compiling import compiling
from ops.inprocess import run
from ops.testing.memory import awkward, guarded
from opserve.dtypes import FLOAT32, FLOAT64, NAMES


def both_ways(function, *arrays, **keywords):
    results = []
    for when in ("never", "at once"):
        with compiling(when):
            returned = function(*arrays, **keywords)
        results.append(returned if isinstance(returned, list) else [returned])
    for cold, compiled in zip(*results, strict=True):
        assert (cold.tobytes(), cold.strides) == (compiled.tobytes(), compiled.strides)
    return results[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((200_001, 3), (3,)),
        ((3, 70_001, 3), (3,)),
        ((3, 70_001, 3), (3, 1, 3)),
        ((700, 301, 3), (301, 3)),
        ((700, 301, 3), (301, 1)),
        ((200_001, 1), (1, 3)),
    ],
)
def test_short_rows_over_many_blocks(first, second):
    a, b = (np.random.default_rng(len(shape)).standard_normal(shape, np.float32) for shape in (first, second))
    np.testing.assert_array_equal(both_ways(run, "Sub", a, b)[0], a - b)
    np.testing.assert_array_equal(both_ways(run, "Sub", b, np.asfortranarray(a))[0], b - a)


def rows(x, weight, *, axes):
    peak = np.max(x, axes, keepdims=True)
    grown = np.exp(x - peak) * weight
    total = np.sum(grown, axes, keepdims=True)
    spread = np.mean(np.square(grown - total), axes, np.float64, keepdims=True)
    return grown / total, rarely(peak > 7.9, np.sum(abs(x), axes, keepdims=True), spread.astype(x.dtype))


@pytest.mark.parametrize("seed", range(16))
@np.errstate(all="ignore")
def test_sums_and_maxima_along_any_axes_in_any_layout(seed):
    draw = Draw(seed)
    shape = tuple(draw.choice(1, 2, 7, 33, 70) for _ in range(draw.integer(1, 3)))
    axes = tuple(axis for axis in range(len(shape)) if draw.flag()) or (-1,)
    order, dtype = draw.rng.permutation(len(shape)), draw.choice(FLOAT32, FLOAT64)

    def laid_out(x):
        return guarded(x.transpose(order), draw, draw.choice(1, 1, 2, -1)).transpose(np.argsort(order))

    x, weight = draw.floats(shape, -8, 8).astype(dtype), draw.floats(draw.broadcastable(shape), 1, 2).astype(dtype)
    expected = rows(x.astype(FLOAT64), weight, axes=axes)
    for actual, wanted in zip(both_ways(fused(rows), laid_out(x), weight, axes=axes), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 2e-5 if dtype == FLOAT32 else 1e-12, 1e-30)
    both_ways(fused(rows), laid_out(awkward(shape, dtype, draw)), weight, axes=axes)


@pytest.mark.parametrize("shape", [(3, 100_003), (100_003, 3), (700, 301)])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_longer_than_a_block_and_more_rows_than_one_holds(shape, axis):
    x = Draw(0).floats(shape)
    expected = rows(x, 1, axes=(axis,))
    for actual, wanted in zip(both_ways(fused(rows), x, np.ones(()), axes=(axis,)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-10)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_sum_over_windows(stride):
    x, taps = Draw(0).floats((4, 21, 75)).astype(FLOAT32), Draw(1).floats((4, 1, 1, 3, 3)).astype(FLOAT32)
    windows = sliding_window_view(guarded(x, Draw(stride)), (3, 3), (1, 2))[:, ::stride, ::stride]
    (y,) = both_ways(fused(lambda a, b: np.sum(a * b, (3, 4), keepdims=True)), windows, taps)
    np.testing.assert_allclose(y[..., 0, 0], np.einsum("chwij,cij->chw", windows, taps[:, 0, 0]), atol=1e-5)


@pytest.mark.parametrize("dtype", NAMES, ids=str)
@pytest.mark.parametrize("step", [1, 3])
@compiling("at once")
def test_no_byte_outside_an_output_is_written(dtype, step):
    draw, choose = Draw(0), fused(np.where)
    for length in range(1, 130, 3):
        mask, a, b = draw.booleans((length,)), *(awkward((length,), dtype, draw) for _ in range(2))
        holder = guarded(np.zeros((length - 1) * step + 1, dtype), draw)
        expected = holder.copy()
        expected[::step] = np.where(mask, a, b)
        choose(mask, a, b, out=holder[::step])
        assert holder.tobytes() == expected.tobytes()


def test_an_output_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="out must be"):
        fused(np.negative)(np.ones(5), out=np.ones(4))


@pytest.mark.parametrize("when", ["never", "at once"])
@pytest.mark.parametrize(("count", "length"), [(40_001, 3), (32_768, 2), (1_100, 63)])
def test_many_short_rows_with_one_that_repeats(when, count, length):
    rng = np.random.default_rng(length)
    x, row, scale = rng.random((count, length), np.float32), rng.random(length), np.array(1.5, np.float32)
    formula = fused(lambda x, row, scale: (x * scale + row, row - x))
    with compiling(when):
        for given in (row, np.repeat(row, 2)[::2], np.broadcast_to(row, x.shape), x[:, :1].astype(np.float64)):
            np.testing.assert_array_equal(formula(x, given, scale), [x * scale + given, given - x])
