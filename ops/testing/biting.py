"""Calls of any op that careless kernels get wrong: tails, kinks, special values, long axes and empty ones."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, get_args

import numpy as np

from ops.core.errors import KernelError, OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, named_ports
from ops.core.spec import Shape
from ops.testing.memory import SPECIAL
from ops.testing.sampling import emptied, function_of, sample_of
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, Array, DType, cast

Kind = Literal["tails", "kinks", "special", "wide", "empty", "ordinary"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# Just past the widths of vectors and of the tiles of a matrix product.
_LONG_SIZES = (17, 19, 33, 35, 67, 131, 259)
_MOST_DRAWN_ELEMENTS = 1 << 17
_MOST_ELEMENTS = 1 << 13
_LADDER_ELEMENTS = 48
_TRIES = 30
# Where 1 + x loses x, 1 - tanh² and 1 - sigmoid lose everything, and exp overflows in each dtype.
_TAILS = (1e-18, 1e-9, 1e-4, 4.0, 6.0, 9.0, 13.0, 20.0, 30.0, 40.0, 60.0, 100.0, 200.0, 400.0, 800.0)
_KINKS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0)
# A variance taken as E[x²] - E[x]² loses most of its digits at these means.
_OFFSETS = {FLOAT64: 1e6, FLOAT32: 300.0}


class _LongDraw(Draw):
    """Most of its axes are long, for as long as their product allows."""

    def __init__(self, draw: Draw) -> None:
        self.rng, self._elements = draw.rng, 1

    def size(self, smallest: int = 0) -> int:
        fitting = [size for size in _LONG_SIZES if size * self._elements <= _MOST_DRAWN_ELEMENTS]
        size = self.choice(*fitting) if fitting and self.integer(0, 3) else super().size(max(smallest, 1))
        self._elements *= size
        return size


def candidates(op: Op, kind: Kind, draw: Draw, dtype: DType) -> Iterator[Sample]:
    """Calls of this kind, some of which may be invalid. There are none if the op has no such calls."""
    for attempt in range(_TRIES):
        try:
            with np.errstate(all="ignore"):
                sample = _MAKERS[kind](op, draw, dtype, attempt < _TRIES * 2 // 3)
            if sample:
                yield sample
        except KernelError:
            raise
        except OpError:
            continue


def _size(sample: Sample) -> int:
    return max((x.size for x in sample.inputs if x is not None), default=0)


def _wide(op: Op, draw: Draw, dtype: DType, is_choosy: bool) -> Sample | None:
    sample = sample_of(op, _LongDraw(draw), dtype)
    if _size(sample) > _MOST_ELEMENTS:
        return None
    results = function_of(op, sample).plan(sample.inputs).results
    tensors = [x for x in (*sample.inputs[:2], results[0]) if x is not None and x.ndim]
    is_long = [max(x.shape) >= _LONG_SIZES[0] for x in tensors]
    if op.bilinear:  # Each of a product's three sizes has a loop of its own.
        is_long = [min(x.shape[-2:]) >= _LONG_SIZES[0] for x in tensors]
    suits = all(is_long) and bool(is_long) if is_choosy else any(max(x.shape) >= _LONG_SIZES[0] for x in tensors)
    return sample if suits and max(spec.size for spec in results) <= _MOST_ELEMENTS else None


def _empty(op: Op, draw: Draw, dtype: DType, _: bool) -> Sample | None:
    options = list(emptied(sample_of(op, draw, dtype)))
    return draw.choice(*options) if options else None


def _floats(op: Op, sample: Sample) -> list[int]:
    """The positions of the inputs that hold data to compute with."""
    ports = [port for _, port in named_ports(op.inputs, len(sample.inputs))]
    pairs = enumerate(zip(ports, sample.inputs, strict=True))
    return [k for k, (port, x) in pairs if x is not None and x.dtype in FLOATS and x.size and not port.decides_shape]


def _signed(magnitudes: tuple[float, ...] | list[float], shape: Shape, draw: Draw) -> Array:
    """Each magnitude with each sign, as evenly as the shape allows."""
    values = draw.rng.permutation([*magnitudes, *(-x for x in magnitudes)])
    return draw.rng.permutation(np.resize(values, math.prod(shape))).reshape(shape)


def _replaced(op: Op, draw: Draw, dtype: DType, values: Callable[[Sample, Shape], Array]) -> Sample | None:
    """A call of an elementwise op on these values, but for those that it has no one answer to."""
    sample = sample_of(op, draw, dtype)
    inputs, shape = list(sample.inputs), next(iter(function_of(op, sample).plan(sample.inputs).results)).shape
    if not math.prod(shape):
        return None
    long = (*shape[:-1], -(-_LADDER_ELEMENTS // math.prod(shape[:-1])))
    # An input with fewer elements than the result may have to stay so, as the bounds of Clip do.
    whole = [
        k
        for k, x in enumerate(inputs)
        if x is not None and (not k or (x.ndim and op.broadcast) or x.shape == shape != ())
    ]
    for k in whole:
        inputs[k] = np.resize(np.broadcast_to(inputs[k], shape), long)
    usual, chosen = list(inputs), [k for k in _floats(op, sample) if k in whole]
    for k in chosen:
        inputs[k] = cast(values(sample, long), inputs[k].dtype)
    function, holds_nan = function_of(op, sample), np.any([np.isnan(inputs[k]) for k in chosen], 0)
    outputs = list(function.run(inputs).values())
    outside = np.any([np.isnan(y) for y in outputs], 0) & ~holds_nan
    if holds_nan.any() and op.differentiable(op.inputs[0]) and chosen[0] == 0 and outputs[0].dtype in FLOATS:
        # Which piece of a piecewise op holds NaN is each kernel's own choice, and so is its slope there.
        (slope,) = function.gradient(inputs, wrt=[0]).gradients.values()
        outside |= holds_nan & ~np.isnan(slope)
    for k in chosen:
        inputs[k] = np.where(outside, usual[k], inputs[k])
    return sample.with_inputs(inputs) if chosen else None


def _changed(op: Op, draw: Draw, dtype: DType, is_choosy: bool, change: Callable[[Array], Array]) -> Sample | None:
    """A call of another op, with its first floats changed. What it makes of NaN is too much its own choice to test."""
    sample = sample_of(op, draw, dtype)
    inputs, floats = list(sample.inputs), _floats(op, sample)
    if not floats or (is_choosy and inputs[floats[0]].size < 12):
        return None
    inputs[floats[0]] = cast(np.asarray(change(inputs[floats[0]].astype(FLOAT64))), inputs[floats[0]].dtype)
    outputs = function_of(op, sample).run(inputs).values()
    return sample.with_inputs(inputs) if op.moves_data or all(np.isfinite(y).all() for y in outputs) else None


def _tails(op: Op, draw: Draw, dtype: DType, is_choosy: bool) -> Sample | None:
    if op.elementwise:
        return _replaced(op, draw, dtype, lambda _, shape: _signed(_TAILS, shape, draw) * draw.floats(shape, 1, 1.2))
    scale, offset = draw.choice((500, 0), (1, _OFFSETS.get(dtype, 100) * draw.choice(1, -1)))
    return _changed(op, draw, dtype, is_choosy, lambda x: x * scale + offset)


def _kinks(op: Op, draw: Draw, dtype: DType, is_choosy: bool) -> Sample | None:
    def values(sample: Sample, shape: Shape) -> Array:
        bounds = [float(x) for x in sample.inputs[1:] if x is not None and not x.ndim]
        attrs = [x for x in op.read_attrs(sample.attrs).values() if isinstance(x, float)]
        # Another kernel may round an attribute otherwise, and so stand on the other side of the kink.
        return _signed([*_KINKS, *bounds, *(x for x in attrs if x == float(np.float16(x)))], shape, draw)

    if op.elementwise:
        return _replaced(op, draw, dtype, values)
    return _changed(op, draw, dtype, is_choosy, np.round)  # Zeros and ties.


def _special(op: Op, draw: Draw, dtype: DType, is_choosy: bool) -> Sample | None:
    def masked(x: Array) -> Array:
        special = _signed([np.inf, np.nan, 0.0], x.shape, draw) if op.moves_data else -np.inf
        return np.where(draw.rng.permutation(x.size).reshape(x.shape) <= x.size // 8, special, x)

    if op.elementwise:
        return _replaced(op, draw, dtype, lambda _, shape: _signed(SPECIAL, shape, draw))
    return _changed(op, draw, dtype, is_choosy, masked)


_MAKERS: dict[Kind, Callable[[Op, Draw, DType, bool], Sample | None]] = {
    "tails": _tails,
    "kinks": _kinks,
    "special": _special,
    "wide": _wide,
    "empty": _empty,
    "ordinary": lambda op, draw, dtype, _: sample_of(op, draw, dtype),
}
