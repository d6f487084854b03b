"""The fast float16 conversions give NumPy's results, bit for bit."""

import numpy as np
import pytest

from ops.core.registry import all_ops
from ops.inprocess import run
from ops.runtime.halves import converted
from opserve.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, NAMES

HALVES = np.arange(1 << 16, dtype=np.uint16).view(FLOAT16)
FINITE = HALVES[np.isfinite(HALVES)]


@np.errstate(all="ignore")
def assert_as_numpy(array, dtype):
    assert converted(array, dtype).tobytes() == array.astype(dtype).tobytes()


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
def test_a_large_call_from_a_table_equals_a_small_one_that_is_computed(dtype):
    every = HALVES.view(dtype)
    unary = [op for op in all_ops() if op.elementwise and len(op.inputs) == 1 and op.family in ("math", "activation")]
    for op in unary:
        (small,), (large,) = (run(op.name, x) for x in (every, np.stack([every] * 3, axis=1)[::-1]))
        np.testing.assert_array_equal(large[::-1, 1].astype(FLOAT32), small.astype(FLOAT32), op.name)
    assert len(unary) > 50
