"""Softmax, LogSoftmax and Hardmax, with libnd4j's forms of the first two."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops import GO, STEP, Array, Draw, Forward, Node, O, Sample, Shape, Spec, op
from ops.core.spec import checked_axis, require_shape
from ops.library.reduction.exponentials import log_partition, softmax_over
from ops.library.reduction.stretching import by_lines, stretch
from ops.runtime.summation import Axes, accurate_sum, wide_sum
from opserve.dtypes import ALL

# Past this probability, a difference from 1 has lost digits that the other probabilities still hold.
_DOMINANT = 0.75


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

    def scratch(x: Spec, *others: Spec, **attrs: int) -> int:
        return 4 * x.size * max(tensor.dtype.itemsize for tensor in (x, *others)) + 64 * x.size // max(
            x.shape[attrs[attribute]], 1
        )

    count = 2 if upstream else 1
    common = {"shape": shape, "flops": 4, "work": lambda x, *_: 4096 * x.size, "scratch": scratch}
    if gradient_of:
        return {**common, "gradient_of": gradient_of}
    return {
        **common,
        "example": Sample(*[[1.0, 2.0, 3.0], [1.0, 0.0, 0.0]][:count]),
        "samples": samples,
        "large": lambda draw: Sample(*draw.floats((count, 12, 256, 256), -6, 6)),
    }


@op("Softmax(input) -> output", onnx=True, gradient=Node("SoftmaxGradient", O(0), GO(0)), **_options("axis"))
def softmax(x: Array, *, axis: int = -1) -> Array:
    """exp x / Σ exp x along an axis, without overflow.

    Positive infinities share all the weight. If every element along the axis is −∞, the results are NaN.

    axis: The axis along which the results add up to 1.
    """
    return softmax_over(x, (axis % x.ndim,))


@op("SoftmaxGradient(Y, dY) -> dX", **_options("axis", "dY", "Softmax"))
def softmax_gradient(y: Array, dy: Array, *, axis: int = -1) -> Array:
    """Y · (dY − Σ Y · dY), which stays accurate where Y is near 1.

    axis: The axis of the softmax.
    """
    return by_lines(_fill_softmax_gradient, (axis % y.ndim,), y, dy)


def _fill_softmax_gradient(y: Array, dy: Array, axes: Axes, dx: Array) -> None:
    stretch(np.subtract, dy, wide_sum(y, axes, dy), dx)
    if not y.max() <= _DOMINANT:
        # The weighted sum is now 0 but for what the subtraction lost.
        stretch(np.subtract, dx, wide_sum(y, axes, dx), dx)
    dx *= y


@op("LogSoftmax(input) -> output", onnx=True, gradient=Node("LogSoftmaxGradient", O(0), GO(0)), **_options("axis"))
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """x − log Σ exp x along an axis, accurate both far below 0 and close to it.

    axis: The axis along which the exponentials of the results add up to 1.
    """
    return log_partition(x, (axis % x.ndim,)).log_softmax()


@op("LogSoftmaxGradient(Y, dY) -> dX", **_options("axis", "dY", "LogSoftmax"))
def log_softmax_gradient(y: Array, dy: Array, *, axis: int = -1) -> Array:
    """dY − exp Y · Σ dY, which stays accurate where Y is near 0.

    axis: The axis of the softmax.
    """
    return _through_log_softmax(np.exp(y), dy, axis)


def _through_log_softmax(probabilities: Array, dy: Array, axis: int) -> Array:
    """The gradient of LogSoftmax, written over `probabilities`."""
    axes = (axis % dy.ndim,)
    dominant = None if probabilities.max() <= _DOMINANT else probabilities > _DOMINANT
    stretch(np.multiply, probabilities, wide_sum(dy, axes), probabilities)
    dx: Array = np.subtract(dy, probabilities, out=probabilities)
    if dominant is not None:
        # The gradients along the axis add up to 0, so the others give the one that cancels.
        np.copyto(dx, 0, where=dominant)
        np.copyto(dx, 0 - accurate_sum(dx, axes, keepdims=True), where=dominant)
    return dx


@op("Hardmax(input) -> output", onnx=True, gradient=STEP, **_options("axis"))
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


@op("softmax(x) -> y", gradient=_from_output("SoftmaxGradient"), **_options("dim"))
def nd4j_softmax(x: Array, *, dim: int = -1) -> Array:
    """Softmax with libnd4j's names.

    dim: The axis along which the results add up to 1.
    """
    return softmax(x, axis=dim)


@op("softmax_bp(x, dy) -> dx", **_options("dim", "dy"))
def softmax_bp(x: Array, dy: Array, *, dim: int = -1) -> Array:
    """s · (dy − Σ s · dy), where s is the softmax of x.

    dim: The axis of the softmax.
    """
    return softmax_gradient(softmax(x, axis=dim), dy, axis=dim)


@op("log_softmax(x) -> y", gradient=_from_output("LogSoftmaxGradient"), **_options("dim"))
def nd4j_log_softmax(x: Array, *, dim: int = -1) -> Array:
    """LogSoftmax with libnd4j's names.

    dim: The axis along which the exponentials of the results add up to 1.
    """
    return log_softmax(x, axis=dim)


@op("log_softmax_bp(x: S, dy) -> dx", types={"S": ALL}, **_options("dim", "dy"))
def log_softmax_bp(x: Array, dy: Array, *, dim: int = -1) -> Array:
    """dy − s · Σ dy, where s is the softmax of x. This is the true derivative, which libnd4j's op is not.

    dim: The axis of the softmax.
    """
    dtype = np.result_type(x, dy)
    return _through_log_softmax(softmax(x.astype(dtype, copy=False), axis=dim), dy.astype(dtype, copy=False), dim)
