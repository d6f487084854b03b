"""The gradient of broadcasting, which the backward pass adds wherever an input was stretched."""

from ops import Array, Draw, Ints, Sample, Shape, Spec, op, require
from ops.spec import require_broadcasts_to
from ops.summation import sum_to_shape


def _shape(dy: Spec, *, shape: Ints) -> Shape:
    require(all(size >= 0 for size in shape), "shape", "needs a shape without negative sizes.")
    require_broadcasts_to(shape, dy.shape, "shape")
    return shape


def _samples(draw: Draw) -> Sample:
    shape = draw.shape()
    return Sample(draw.floats(shape), shape=draw.broadcastable(shape))


@op(
    "BroadcastGradient(dY) -> dX",
    shape=_shape,
    example=Sample([[1.0, 2.0], [3.0, 4.0]], shape=[2]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024)), shape=[1024]),
)
def broadcast_gradient(dy: Array, *, shape: Ints) -> Array:
    """dY summed over the axes along which `shape` was broadcast.

    shape: The shape before broadcasting.
    """
    return sum_to_shape(dy, shape)
