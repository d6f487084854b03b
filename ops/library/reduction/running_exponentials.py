"""The logarithm of a running sum of exponentials."""

import numpy as np

from ops import Array, Draw, Expression, Node, Sample, Shape, Spec, Symbol, along, composite
from ops.core.declare import unlisted
from ops.core.gradient import STEP
from ops.core.spec import checked_axis


def _peaks(x: Array, *, axis: int) -> Array:
    """Finite, so that no infinity is ever taken from itself."""
    largest = np.finfo(x.dtype).max
    return np.asarray(np.maximum.accumulate(x, axis).clip(-largest, largest))


_PEAKS = unlisted(
    "RunningMax(X) -> Y",
    _peaks,
    gradient=STEP,
    no_gradient=["X"],
    batch=along(axes="axis"),
    work=lambda x: 1024 * x.size,
)


def _shape(x: Spec, *, axis: int) -> Shape:
    checked_axis(axis, x.ndim)
    return x.shape


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1, 3)
    return Sample(draw.floats(shape), axis=draw.axis(len(shape)))


@composite(
    "LogCumSumExp(X) -> Y",
    onnx=True,
    shape=_shape,
    example=[0.0, 0.0, 1000.0],
    samples=_samples,
    large=lambda draw: Sample(draw.floats((512, 512)), axis=1),
)
def log_cum_sum_exp(x: Symbol, *, axis: int = 0) -> Expression:
    """The logarithm of the running sum of exp(X), which neither overflows nor underflows.

    axis: The axis to run along.
    """
    # Each sum is held in units of exp(the largest element so far), and `shrink` converts it for the next place.
    peaks = Node(_PEAKS, x, axis=axis)
    following = Node("Pad", peaks, [0, 1], None, [axis], mode="edge")
    terms, shrink = Node("Exp", x - peaks), Node("Exp", peaks - Node("Slice", following, [1], [2**62], [axis]))
    return peaks + Node("Log", Node("DiscountedCumSum", terms * shrink, axis, shrink) + terms)
