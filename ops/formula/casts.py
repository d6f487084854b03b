"""Changes of dtype, each rounded once and with one result on every processor."""

import numpy as np

from ops.formula.composed import bits
from ops.formula.term import make
from ops.formula.tracing import Tracer, Values, formula, rarely, traces
from opserve.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, DType


def _cast(x: Values, dtype: DType) -> Values:
    return Tracer(make("cast", dtype, (x.term,)))


def canonical(x: Values) -> Values:
    """Give every NaN the same bits, since processors differ in which of two NaN operands they return."""
    return rarely(x != x, np.nan, x)


@traces(np.astype)
def _converted(x: Tracer, dtype: DType, copy: bool = True) -> Values:
    if x.dtype in HALVES:
        return _widened(x).astype(dtype)
    if dtype == BOOL:
        return x != 0
    if dtype in HALVES:
        return _narrowed(x, to=dtype)
    return _saturated(x, to=dtype) if x.dtype in FLOATS and dtype not in FLOATS else _cast(x, dtype)


@formula(pull=lambda dy, x: dy.astype(x.dtype))
def _widened(x: Tracer) -> Values:
    return _cast(x, FLOAT32) if x.dtype == FLOAT16 else (x.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32)


@formula(pull=lambda dy, x, to: dy.astype(x.dtype))
def _narrowed(x: Values, *, to: DType) -> Values:
    single = canonical(x.astype(FLOAT32) if x.dtype == FLOAT32 or x.itemsize < 4 else _rounded_to_odd(x))
    if to == FLOAT16:
        return _cast(single, FLOAT16)
    whole = single.view(np.uint32)
    return ((whole + 0x7FFF + ((whole >> 16) & 1)) >> 16).astype(np.uint16).view(BFLOAT16)


def _rounded_to_odd(x: Values) -> Values:
    """Convert to float32 and set the last bit if any was lost, so that rounding again equals rounding only once."""
    if x.dtype.kind != "f" and x.itemsize == 8:
        x = np.where(abs(x.astype(FLOAT64)) < 2**53, x, (x >> 11 | ((x & 0x7FF) != 0).astype(x.dtype)) << 11)
    exact = x.astype(FLOAT64)
    single = exact.astype(FLOAT32)
    towards_zero = bits(single) - (abs(single) > abs(exact)).astype(np.int32)
    return np.where((single != exact) & np.isfinite(single), (towards_zero | 1).view(FLOAT32), single)


@formula(pull=[None])
def _saturated(x: Values, *, to: DType) -> Values:
    """Cut towards 0. A float past the integer's range gives the nearest end of it, and NaN gives 0."""
    limits = np.iinfo(to)
    above = x >= float(limits.max + 1)
    inside = np.where(above | (x != x), 0, np.clip(x, float(limits.min), None))
    return np.where(above, limits.max, _cast(inside, to))
