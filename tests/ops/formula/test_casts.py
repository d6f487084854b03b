"""Half precision is rounded once: casts give NumPy's bits, and every unary op is within 1 ULP at every input."""

import numpy as np
import pytest

from ops.formula.compiling import compiling
from ops.inprocess import gradient, run
from opserve.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INTEGERS, NAMES, cast
from tests.ops.unary_references import CURVES

HALVES = np.arange(1 << 16, dtype=np.uint16).view(FLOAT16)
FINITE = HALVES[np.isfinite(HALVES)]


@np.errstate(all="ignore")
def assert_as_numpy(array, dtype):
    expected = array.astype(dtype)
    expected[expected != expected] = np.nan if dtype in FLOATS else 0
    for when in ("never", "at once"):
        with compiling(when):
            (actual,) = run("Cast", array, to=dtype)
        assert actual.tobytes() == (array if array.dtype == dtype else expected).tobytes()


def test_widening_every_half_in_any_layout():
    square = HALVES.reshape(256, 256)
    for array in (HALVES, FINITE, square.T, square[::-1, ::2], np.broadcast_to(square[60], (99, 256))):
        assert_as_numpy(array, FLOAT32)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_narrowing_at_and_beside_every_tie(dtype):
    exact = np.append(HALVES[:0x7C00], np.float32(65536)).astype(dtype)
    ties = (exact[1:] + exact[:-1]) / 2
    for values in (exact[:-1], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)):
        assert_as_numpy(np.stack([values, -values]).T, FLOAT16)


def test_narrowing_any_bits():
    singles = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(FLOAT32)
    assert_as_numpy(singles, FLOAT16)
    assert_as_numpy(np.sort(singles), FLOAT16)


@pytest.mark.parametrize("dtype", NAMES)
@np.errstate(over="ignore")
def test_to_and_from_every_other_dtype(dtype):
    fitting = FINITE if dtype in FLOATS else FINITE[(FINITE >= 0) & (FINITE < 128)]
    assert_as_numpy(fitting, dtype)
    for bound in (60_000, 1 << 40):
        assert_as_numpy(np.random.default_rng(0).integers(-bound, bound, 1 << 16).astype(dtype), FLOAT16)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@np.errstate(all="ignore")
def test_every_unary_value_and_gradient_is_the_float64_one_or_its_neighbour(dtype):
    every = HALVES.view(dtype)
    every = every[np.isfinite(every.astype(FLOAT32))]

    def places(x):
        bits = x.view(np.int16).astype(int)
        return np.where(np.isnan(x.astype(FLOAT32)), 1 << 20, np.where(bits < 0, -(bits & 0x7FFF), bits))

    for name, attrs, _ in CURVES:
        narrow, wide = (gradient(name, x, **attrs) for x in (every, every.astype(FLOAT64)))
        (value,) = wide.outputs.values()
        for actual, expected, judged in zip(narrow[:2], wide[:2], (True, value == value), strict=True):
            (actual,), (expected,) = actual.values(), expected.values()
            distance = abs(places(actual) - places(cast(expected, dtype))) * judged
            assert distance.max() <= 1, (name, attrs, every[distance.argmax()])


@pytest.mark.parametrize("when", ["never", "at once"])
@pytest.mark.parametrize("source", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], ids=str)
@np.errstate(over="ignore")
def test_a_float_outside_an_integers_range_gives_its_nearest_end(source, when):
    sizes = np.array(
        [0.9, 1, 127.5, 128, 255.5, 256, 32768, 65504, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, 1e30, np.inf], float
    )
    x = cast(np.array([*sizes, *np.negative(sizes), np.nan]), source)
    for target in INTEGERS:
        low, high = np.iinfo(target).min, np.iinfo(target).max
        expected = [
            0 if v != v else low if v <= low else high if v >= high else int(v) for v in x.astype(float).tolist()
        ]
        with compiling(when):
            assert run("Cast", x, to=target)[0].tolist() == expected
            assert run("CastLike", x, np.zeros(1, target))[0].tolist() == expected
