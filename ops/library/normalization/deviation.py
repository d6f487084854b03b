"""Values brought to a mean of 0 and a deviation of 1 along any axes."""

import math

from ops import Draw, Expression, Ints, Node, Sample, Shape, Spec, Symbol, composite, require


def _shape(x: Spec, *, axes: Ints) -> Shape:
    distinct = {axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim}
    require(len(distinct) == len(axes), "axes", f"needs distinct axes of X, which has {x.ndim}, but got {list(axes)}.")
    return x.shape


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1, 3, smallest=3)
    return Sample(draw.floats(shape), axes=draw.choice([], [draw.axis(len(shape))]), epsilon=draw.choice(1e-9, 0.5))


@composite(
    "MeanVarianceNormalization(X) -> Y",
    onnx=True,
    shape=_shape,
    example=Sample([1.0, 2.0, 6.0], axes=[0]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((8, 64, 56, 56))),
)
def standardize(x: Symbol, *, axes: Ints = (0, 2, 3), epsilon: float = 9.999999717180685e-10) -> Expression:
    """(X − mean) / (standard deviation + epsilon), at any magnitude and however large the mean.

    axes: The axes of the mean and the deviation. An empty list means all.
    epsilon: Added to the deviation.
    """
    count = math.prod(x.shape[axis] for axis in axes) if axes else x.size
    # Halved, no element is further from the mean than the dtype reaches. The second centring removes the rounding of
    # a large mean, and ReduceL2 never forms a square that leaves the range.
    halved = x * 0.5
    rough = halved - Node("ReduceMean", halved, axes)
    centred = rough - Node("ReduceMean", rough, axes)
    return centred / (Node("ReduceL2", centred * count**-0.5, axes) + epsilon / 2)
