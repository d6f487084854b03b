"""The gradient of broadcasting, which the backward pass adds wherever an input was stretched."""

import math

from ops import GO, Array, Draw, Expression, Forward, Ints, Lazy, Node, Sample, Shape, Spec, op, require
from ops.core.batching import Batching, Lane, Site, Stack, broadcast_lane
from ops.core.spec import broadcast_shape, require_broadcasts_to
from ops.formula.tracing import Formula
from ops.library.reduction.norms import total
from ops.library.reduction.signature import along_rows
from ops.runtime.summation import broadcast_axes, sum_to_shape


def broadcast_size(*tensors: Spec | None) -> int:
    """The number of elements that the tensors of a checked call broadcast to."""
    shape: Shape = ()
    for tensor in filter(None, tensors):
        shape = broadcast_shape(shape, tensor.shape, "inputs")
    return math.prod(shape)


def unbroadcast(gradient: Expression, call: Forward, position: int) -> Expression:
    """The gradient summed to an input's shape at once, so that what follows works on the smaller tensor."""
    shape = call.inputs[position].shape
    return gradient if shape == call.outputs[0].shape else Node("BroadcastGradient", gradient, shape=shape)


def _shape(dy: Spec, *, shape: Ints) -> Shape:
    require(all(size >= 0 for size in shape), "shape", "needs a shape without negative sizes.")
    require_broadcasts_to(shape, dy.shape, "shape")
    return shape


def _as_formula(dy: Spec, *, shape: Ints) -> Formula | None:
    return along_rows(total, dy, broadcast_axes(shape, dy.shape)) if len(shape) == dy.ndim else None


def _stack(call: Stack) -> list[Lazy]:
    shape = call.attrs["shape"]
    return call.again(shape=(call.count, *[1] * (call.inputs[0].ndim - len(shape)), *shape))


def _lanes(call: Site) -> list[Lane]:
    whole = call.inputs[0].shape
    return [Lane([axis], broadcast_lane(axis, [call.attrs["shape"]], whole)) for axis in range(len(whole))]


def _samples(draw: Draw) -> Sample:
    shape = draw.shape()
    return Sample(draw.floats(shape), shape=draw.broadcastable(shape))


@op(
    "BroadcastGradient(dY) -> dX",
    shape=_shape,
    gradient=lambda call: Node("Expand", GO(0), call.inputs[0].shape),
    batch=Batching(_stack, _lanes),
    as_formula=_as_formula,
    gradient_of="Expand",
    example=Sample([[1.0, 2.0], [3.0, 4.0]], shape=[2]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024)), shape=[1024]),
)
def broadcast_gradient(dy: Array, *, shape: Ints) -> Array:
    """dY summed over the axes along which `shape` was broadcast.

    shape: The shape before broadcasting.
    """
    return sum_to_shape(dy, shape)
