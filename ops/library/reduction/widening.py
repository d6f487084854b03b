"""Running a computation in the narrowest float whose range holds all of its steps."""

import contextlib
from collections.abc import Callable
from typing import Literal

import numpy as np

from ops import Array
from opserve.dtypes import FLOAT32, FLOAT64


def within_range(compute: Callable[..., Array], *arrays: Array, under: Literal["raise", "ignore"]) -> Array:
    """`compute(*arrays)`, done again in a wider dtype if a step overflows or, if `under` says so, underflows."""
    with contextlib.suppress(FloatingPointError), np.errstate(over="raise", under=under):
        return compute(*arrays)
    if arrays[0].dtype == FLOAT32:
        return within_range(compute, *[x.astype(FLOAT64) for x in arrays], under="ignore")
    return compute(*[x.astype(np.longdouble) for x in arrays])
