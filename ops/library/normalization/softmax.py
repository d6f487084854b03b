"""Softmax, LogSoftmax and Hardmax, with libnd4j's forms of the first two."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops import GO, STEP, Array, Draw, Forward, Node, O, Sample, Shape, Spec, Values, along, op, rowwise
from ops.core.spec import checked_axis, require_shape
from ops.library.reduction.exponentials import log_softmax, softmax, through_log_softmax, through_softmax
from opserve.dtypes import ALL


def _options(attribute: str, upstream: str | None = None, gradient_of: str | None = None) -> dict[str, Any]:
    """What the ops along one axis share. `upstream` names the second input of a gradient op."""

    def shape(x: Spec, *others: Spec, **attrs: Any) -> Shape:
        checked_axis(attrs[attribute], x.ndim, attribute)
        if upstream:
            require_shape(others[0], x.shape, upstream)
        return x.shape

    def samples(draw: Draw) -> Sample:
        shape, reach = draw.shape(1), draw.choice(2, 2, 8)
        axis: dict[str, Any] = {attribute: draw.axis(len(shape))}
        return Sample(*[draw.floats(shape, -reach, reach) for _ in range(count)], **axis)

    count = 2 if upstream else 1
    common = {"shape": shape, "flops": 4, "work": lambda x, *_: 4096 * x.size}
    if gradient_of:
        return {**common, "gradient_of": gradient_of}
    return {
        **common,
        "example": Sample(*[[1.0, 2.0, 3.0], [1.0, 0.0, 0.0]][:count]),
        "samples": samples,
        "large": lambda draw: Sample(*draw.floats((count, 12, 256, 256), -6, 6)),
    }


@rowwise("Softmax(input) -> output", onnx=True, gradient=Node("SoftmaxGradient", O(0), GO(0)), **_options("axis"))
def onnx_softmax(x: Values, *, axis: int = -1) -> Values:
    """exp x / Σ exp x along an axis, without overflow.

    Positive infinities share all the weight. If every element along the axis is −∞, the results are NaN.

    axis: The axis along which the results add up to 1.
    """
    return softmax(x, axes=(axis,))


@rowwise("SoftmaxGradient(Y, dY) -> dX", **_options("axis", "dY", "Softmax"))
def softmax_gradient(y: Values, dy: Values, *, axis: int = -1) -> Values:
    """Y · (dY − Σ Y · dY), which stays accurate where Y is near 1.

    axis: The axis of the softmax.
    """
    return through_softmax(y, dy, axes=(axis,))


@rowwise("LogSoftmax(input) -> output", onnx=True, gradient=Node("LogSoftmaxGradient", O(0), GO(0)), **_options("axis"))
def onnx_log_softmax(x: Values, *, axis: int = -1) -> Values:
    """x − log Σ exp x along an axis, accurate both far below 0 and close to it.

    axis: The axis along which the exponentials of the results add up to 1.
    """
    return log_softmax(x, axes=(axis,))


@rowwise("LogSoftmaxGradient(Y, dY) -> dX", **_options("axis", "dY", "LogSoftmax"))
def log_softmax_gradient(y: Values, dy: Values, *, axis: int = -1) -> Values:
    """dY − exp Y · Σ dY, which stays accurate where Y is near 0.

    axis: The axis of the softmax.
    """
    return through_log_softmax(y, dy, axes=(axis,))


@op(
    "Hardmax(input) -> output", onnx=True, batch=along(axes="axis"), gradient=STEP, breaks_ties=True, **_options("axis")
)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    """1 at the first largest element along an axis, and 0 elsewhere.

    axis: The axis to search along.
    """
    y = np.zeros(x.shape, x.dtype)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _from_output(name: str) -> Callable[[Forward], Node]:
    """The `_bp` ops give the same, but must compute the softmax again."""
    return lambda forward: Node(name, O(0), GO(0), axis=forward.attrs["dim"])


@rowwise("softmax(x) -> y", gradient=_from_output("SoftmaxGradient"), **_options("dim"))
def nd4j_softmax(x: Values, *, dim: int = -1) -> Values:
    """Softmax with libnd4j's names.

    dim: The axis along which the results add up to 1.
    """
    return softmax(x, axes=(dim,))


@rowwise("softmax_bp(x, dy) -> dx", gradient_of="softmax", **_options("dim", "dy"))
def softmax_bp(x: Values, dy: Values, *, dim: int = -1) -> Values:
    """s · (dy − Σ s · dy), where s is the softmax of x.

    dim: The axis of the softmax.
    """
    return through_softmax(softmax(x, axes=(dim,)), dy, axes=(dim,))


@rowwise("log_softmax(x) -> y", gradient=_from_output("LogSoftmaxGradient"), **_options("dim"))
def nd4j_log_softmax(x: Values, *, dim: int = -1) -> Values:
    """LogSoftmax with libnd4j's names.

    dim: The axis along which the exponentials of the results add up to 1.
    """
    return log_softmax(x, axes=(dim,))


@rowwise(
    "log_softmax_bp(x: S, dy) -> dx",
    gradient_of="log_softmax",
    types={"S": ALL},
    as_float=True,
    **_options("dim", "dy"),
)
def log_softmax_bp(x: Values, dy: Values, *, dim: int = -1) -> Values:
    """dy − s · Σ dy, where s is the softmax of x. This is the true derivative, which libnd4j's op is not.

    dim: The axis of the softmax.
    """
    return through_log_softmax(log_softmax(x, axes=(dim,)), dy, axes=(dim,))
