"""The fast float16 conversions give NumPy's results, bit for bit."""

import numpy as np

from ops.halves import converted
from opserve.dtypes import FLOAT16, FLOAT32

HALVES = np.arange(1 << 16, dtype=np.uint16).view(FLOAT16)


@np.errstate(all="ignore")
def assert_as_numpy(array, dtype):
    assert converted(array, dtype).tobytes() == array.astype(dtype).tobytes()


def test_widening_every_half_in_any_layout():
    square = HALVES.reshape(256, 256)
    for array in (HALVES, square.T, square[::-1, ::2], np.broadcast_to(square[60], (99, 256))):
        assert_as_numpy(array, FLOAT32)


def test_narrowing_at_and_beside_every_tie():
    exact = np.append(HALVES[:0x7C00].astype(FLOAT32), np.float32(65536))
    ties = (exact[1:] + exact[:-1]) / 2
    for values in (exact[:-1], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)):
        assert_as_numpy(np.stack([values, -values]).T, FLOAT16)


def test_narrowing_any_bits():
    singles = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(FLOAT32)
    assert_as_numpy(singles, FLOAT16)
    assert_as_numpy(np.sort(singles), FLOAT16)
