"""The block loop gives NumPy's results however its inputs broadcast."""

import numpy as np
import pytest

from ops.inprocess import run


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
    np.testing.assert_array_equal(run("Sub", a, b)[0], a - b)
    np.testing.assert_array_equal(run("Sub", b, a)[0], b - a)
