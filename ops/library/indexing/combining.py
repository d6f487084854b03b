"""Values combined into the places that they address, accurately however many meet in one."""

import numpy as np

from ops import Array, DType
from ops.formula import Values, fused
from ops.library.indexing.places import Places
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, UNSIGNED

# `ufunc.at` is fast only on vectors. It beats a sort while a position stands for no more than this many elements.
LANES = 4
# With fewer values than places by this factor, sorting them costs less than widening every place.
_SPARSE = 32
_FEWEST_FOR_A_PRODUCT = 1 << 16
_LONGEST_SUM = 32


def _accumulator(combine: np.ufunc, dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT32 and combine in (np.add, np.multiply) else dtype


@fused
def _total(group: Values) -> Values:
    return np.sum(group, 1, FLOAT64, keepdims=True)


def _suits_a_sparse_product(places: Places, values: Array) -> bool:
    """It adds one row after another in the rows' own dtype, so no place may have many."""
    is_large = values.size >= _FEWEST_FOR_A_PRODUCT and len(places.positions) >= places.grid[1]
    return is_large and values.dtype in (FLOAT32, FLOAT64) and np.bincount(places.positions).max() <= _LONGEST_SUM


def _sparse_sums(places: Places, rows: Array) -> Array:
    from scipy.sparse import csc_array

    count = len(rows)
    adding = csc_array((np.ones(count, rows.dtype), places.positions, np.arange(count + 1)), (places.grid[1], count))
    sums: Array = adding @ rows
    return sums


def combine_into(target: Array, combine: np.ufunc, places: Places, values: Array, blank: bool = False) -> Array:
    """Update and return a contiguous `target`. A `blank` one holds only zeros, and is added to."""
    outer, count, inner = places.grid
    grid, values = target.reshape(places.grid), places.aligned(values)
    wide = _accumulator(combine, target.dtype)
    if outer * inner <= LANES and len(places.positions) * _SPARSE >= count:
        for row, column in np.ndindex(outer, inner):
            lane = grid[row, :, column]
            if wide != lane.dtype:
                lane = np.zeros(count, wide) if blank else lane.astype(wide)
            combine.at(lane, places.positions, values[row, :, column].astype(wide, copy=False))
            grid[row, :, column] = lane
        return target
    if combine is np.add and outer == 1 and values.dtype == target.dtype and _suits_a_sparse_product(places, values):
        sums = _sparse_sums(places, values[0])
        # A partial sum may overflow where a wider one would not.
        if wide == sums.dtype or np.isfinite(sums).all():
            grid[0] += sums
            return target
    for positions, members in places.groups():
        # `take` is faster, but would copy all of a strided array for each batch.
        group = values.take(members, axis=1) if values.flags.c_contiguous else values[:, members]
        if len(members) == 1:
            combined = group[:, 0]
        elif combine is np.add and wide == FLOAT64:
            combined = _total(group)[:, 0]
        else:
            combined = combine.reduce(group, axis=1, dtype=wide)
        grid[:, positions] = combined if blank else combine(grid[:, positions], combined)
    return target


def mean_with(data: Array, places: Places, values: Array) -> Array:
    """The mean of each element and the values that address it. It never overflows, and integers round down."""
    grid, values = data.reshape(places.grid), places.aligned(values)
    wide = FLOAT64 if data.dtype in FLOATS else np.dtype(np.uint64) if data.dtype in UNSIGNED else INT64
    counts = np.bincount(places.positions, minlength=places.grid[1]).astype(wide)[:, None]
    counts += 1

    def total(own: Array, others: Array) -> Array:
        return combine_into(np.ascontiguousarray(own), np.add, places, others)

    if data.dtype in FLOATS:
        mean = total(grid.astype(wide), values)
        mean /= counts
        if data.dtype == FLOAT64 and not np.isfinite(mean).all():
            scale = 0.5 ** len(places.positions).bit_length()
            np.copyto(mean, total(grid * scale, values * scale) / (counts * scale), where=~np.isfinite(mean))
    else:
        shares = counts[places.positions]
        mean = total(grid // counts, values // shares)
        mean += total(grid % counts, values % shares) // counts
    return mean.reshape(data.shape)


def products_of_others(places: Places, values: Array) -> Array:
    """For each value, the product in float64 of the others that address its place. Nothing is divided."""
    values = np.ascontiguousarray(places.aligned(values))
    products = np.ones(values.shape, FLOAT64)
    for _, members in places.groups():
        if len(members) > 1:
            group = values.take(members, axis=1)
            others = np.ones(group.shape, FLOAT64)
            np.cumprod(group[:, :-1], axis=1, dtype=FLOAT64, out=others[:, 1:])
            others[:, -2::-1] *= np.cumprod(group[:, :0:-1], axis=1, dtype=FLOAT64)
            products[:, members] = others
    return products


def overwritten(places: Places) -> Array:
    """Where in the positions one stands that occurs again later."""
    turns = np.arange(len(places.positions), dtype=np.min_scalar_type(len(places.positions)))
    last = np.empty(places.grid[1], turns.dtype)
    last[places.positions] = turns
    return np.flatnonzero(last.take(places.positions) != turns)
