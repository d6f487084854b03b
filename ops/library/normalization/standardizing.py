"""Standardizing along axes: the formulas of Layer, RMS, Group, Instance and BatchNormalization, as unlisted ops."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ops import Draw, Expression, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, Values
from ops.core.declare import unlisted_rowwise
from ops.core.schema import Op
from ops.formula import formula, rarely, row_length, times
from ops.library.reduction.norms import average, in_safe_range
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes
from opserve.dtypes import FLOAT64, FLOATS

# Past this ratio of squared mean to variance, float64's difference of squares has too few digits left for float32.
_CANCELS = 2.0**16


class _Moments(NamedTuple):
    """All in float64. The standardized row is `deviations` · `factor`."""

    deviations: Values
    factor: Values
    mean: Values
    variance: Values
    inverse_deviation: Values


def _moments(x: Values, *, axes: Ints, epsilon: float, centred: bool) -> _Moments:
    """If not `centred`, the mean is taken to be 0."""
    wide, zoom = in_safe_range(x, axes, math.sqrt(abs(epsilon)))
    mean = average(wide, axes) if centred else 0.0
    deviations = wide - mean if centred else wide
    variance = average(deviations * deviations, axes)
    if centred and x.dtype == FLOAT64:
        # A large mean was rounded by an amount that matters beside the deviations.
        excess = average(deviations, axes)
        deviations, mean, variance = deviations - excess, mean + excess, variance - excess * excess
    elif centred:
        quick = average(wide * wide, axes) - mean * mean
        variance = rarely(mean * mean > _CANCELS * quick, variance, quick)
    # Zooming out could lose epsilon, which is all that a constant row has.
    own_zoom: Values = np.where(variance == 0, np.maximum(zoom, 1.0), zoom) if x.dtype == FLOAT64 else zoom
    factor = 1 / np.sqrt(variance + epsilon * own_zoom * own_zoom)
    return _Moments(deviations, factor, mean / zoom, variance / zoom / zoom, factor * own_zoom)


def _through_standardized(dz: Values, x: Values, **rows: Any) -> Values:
    axes, z = rows["axes"], _standardized(x, **rows)
    across = (dz - average(dz, axes) if rows["centred"] else dz) - times(z, average(times(dz, z), axes))
    return times(across, _inverse_deviation(x, **rows).astype(x.dtype))


def _through_mean(g: Values, x: Values, **rows: Any) -> Values:
    return (g / row_length(rows["axes"])).astype(x.dtype)


def _through_variance(g: Values, x: Values, **rows: Any) -> Values:
    return times(_through_mean(2 * g, x, **rows), _deviations(x, **rows))


def _through_inverse_deviation(g: Values, x: Values, **rows: Any) -> Values:
    inverse = _inverse_deviation(x, **rows)
    return times(_through_mean(-times(times(g, inverse), inverse), x, **rows), _standardized(x, **rows))


@formula(pull=_through_standardized)
def _standardized(x: Values, **rows: Any) -> Values:
    moments = _moments(x, **rows)
    return (moments.deviations * moments.factor).astype(x.dtype)


@formula(pull=_through_mean)
def _mean(x: Values, **rows: Any) -> Values:
    return _moments(x, **rows).mean


def _deviations(x: Values, **rows: Any) -> Values:
    return (x - _mean(x, **rows)).astype(x.dtype)


@formula(pull=_through_variance)
def _variance(x: Values, **rows: Any) -> Values:
    return _moments(x, **rows).variance


@formula(pull=_through_inverse_deviation)
def _inverse_deviation(x: Values, **rows: Any) -> Values:
    return _moments(x, **rows).inverse_deviation


def _normalized(x: Values, scale: Values, bias: Values, *, axes: Ints, epsilon: float, centred: bool) -> Values:
    y = _standardized(x, axes=axes, epsilon=epsilon, centred=centred) * scale
    return y if bias is None else y + bias


def _scale_terms(x: Values, dy: Values, *, axes: Ints, epsilon: float, centred: bool) -> Values:
    return times(dy, _standardized(x, axes=axes, epsilon=epsilon, centred=centred))


def _input_gradient(
    x: Values, scale: Values, dy: Values, *of_statistics: Values, axes: Ints, epsilon: float, centred: bool
) -> Values:
    rows = {"axes": axes, "epsilon": epsilon, "centred": centred}
    dx = _through_standardized(times(dy, scale), x, **rows)
    for through, g in zip((_through_mean, _through_variance, _through_inverse_deviation), of_statistics, strict=True):
        dx = dx if g is None else dx + through(g.astype(FLOAT64), x, **rows)
    return dx


def _work(x: Spec, *_: Spec | None) -> int:
    return 4096 * x.size


def _statistic(name: str, function: Callable[..., Values]) -> Op:
    def kernel(x: Values, *, axes: Ints, epsilon: float, centred: bool) -> Values:
        return function(x, axes=axes, epsilon=epsilon, centred=centred)

    def shape(x: Spec, *, axes: Ints) -> Shape:
        return kept_shape(x.shape, tuple(axis % x.ndim for axis in axes))

    return unlisted_rowwise(f"{name}(X) -> Y: float64", kernel, shape=shape)


_NORMALIZED = unlisted_rowwise("Normalized(X, Scale, B?) -> Y", _normalized, flops=8, work=_work)
_SCALE_TERMS = unlisted_rowwise("TimesStandardized(X, dY) -> Y", _scale_terms, flops=7, work=_work)
_INPUT_GRADIENT = unlisted_rowwise(
    "ThroughNormalized(X, Scale, dY, dMean?: U, dVariance?: U, dInverseDeviation?: U) -> dX",
    _input_gradient,
    types={"U": FLOATS},
    flops=12,
    work=_work,
)
_MEAN, _VARIANCE = _statistic("RowMean", _mean), _statistic("RowVariance", _variance)
_INVERSE_DEVIATION = _statistic("InverseDeviation", _inverse_deviation)


class Standardizing:
    """The expressions of a composite that standardizes `x` along `axes`. The statistics keep those, and are float64."""

    def __init__(self, x: Lazy, axes: Axes, epsilon: float, centred: bool = True) -> None:
        self._x = x
        self._attrs: dict[str, Any] = {"axes": axes, "epsilon": epsilon, "centred": centred}
        self.mean, self.variance, self.inverse_deviation = map(self._on_rows, (_MEAN, _VARIANCE, _INVERSE_DEVIATION))

    def _on_rows(self, op: Op, *others: Expression) -> Lazy:
        return Node(op, self._x, *others, **self._attrs)

    def normalized(self, scale: Lazy, bias: Lazy | None = None) -> Lazy:
        return self._on_rows(_NORMALIZED, scale, bias)

    def input_gradient(
        self, scale: Lazy, dy: Lazy, mean: Expression = None, variance: Expression = None, inverse: Expression = None
    ) -> Lazy:
        """The last three are the gradients that arrive at the statistics."""
        return self._on_rows(_INPUT_GRADIENT, scale, dy, mean, variance, inverse)

    def scale_gradient(self, dy: Lazy, shape: Shape) -> Lazy:
        return Node("BroadcastGradient", self._on_rows(_SCALE_TERMS, dy), shape=shape)


def widest(*symbols: Symbol) -> list[Lazy]:
    """The tensors in one dtype that holds them all."""
    dtype = np.result_type(*[x.dtype for x in symbols])
    return [x if x.dtype == dtype else Node("Cast", x, to=dtype) for x in symbols]


def calls_of_gradient(forward: Mapping[str, Any], arguments: Callable[[Draw, Sample], Sample]) -> dict[str, Any]:
    """The example and samples of a gradient op, whose `arguments` follow from a call of the forward op."""
    example = forward["example"]
    drawn = arguments(Draw(0), example.with_inputs(list(map(np.asarray, example.inputs))))
    return {
        "example": drawn.with_inputs([x if x is None else np.round(x, 2) for x in drawn.inputs]),
        "samples": lambda draw: arguments(draw, forward["samples"](draw)),
        "large": lambda draw: arguments(draw, forward["large"](draw)),
    }


def with_dy(draw: Draw, forward: Sample) -> Sample:
    """The usual arguments of a gradient op: X, the scale and dY."""
    x, scale = forward.inputs[:2]
    return Sample(x, scale, draw.floats(x.shape), **forward.attrs)
