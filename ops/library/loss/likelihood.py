"""NegativeLogLikelihoodLoss, and SoftmaxCrossEntropyLoss, which is that loss of a LogSoftmax."""

import functools
from typing import Any

import numpy as np

from ops import GO, Array, Forward, Gradients, I, Node, O, Sample, Shape, Spec, op
from ops.core.spec import require_shape
from ops.library.loss.labels import Labels, Reduction, loss_samples, loss_shape
from ops.library.reduction.exponentials import log_partition, softmax_over
from ops.library.reduction.stretching import stretch
from ops.runtime.summation import wide_sum

_LIKELIHOOD = ("input", "target", "weight")
_ENTROPY = ("scores", "labels", "weights")
_DOCS = """

input: Log-probabilities, of shape [N, C, ...].
scores: Logits, of shape [N, C, ...].
target: The true class of each sample, of shape [N, ...].
labels: The true class of each sample, of shape [N, ...].
weight: A factor for the losses of each class.
weights: A factor for the losses of each class.
loss: One number, or without reduction one for each sample.
output: One number, or without reduction one for each sample.
log_prob: The LogSoftmax of the scores along the class axis.
dWeight: The gradient with respect to the weights.
ignore_index: A label whose samples count for nothing. It need not be a class.
reduction: 'none' keeps each sample's loss, 'sum' adds them, and 'mean' divides that by the sum of their weights.
"""


def _costs(work_per_score: int, copies: int) -> dict[str, Any]:
    return {
        "work": lambda x, labels, *_: work_per_score * x.size + 8192 * labels.size,
        "scratch": lambda x, labels, *_: copies * x.nbytes + 128 * labels.size + 8 * x.shape[1],
    }


def _gradient_shape(
    names: tuple[str, str, str], x: Spec, labels: Spec, dy: Spec, weights: Spec | None, *, reduction: str
) -> Shape:
    require_shape(dy, loss_shape(names, x, labels, weights, reduction=reduction), "dY")
    return x.shape


def _weight_gradient(log_probabilities: Node | None = None) -> Node:
    return Node("NegativeLogLikelihoodLossGradientWeight", log_probabilities or I(0), I(1), GO(0), I(2))


@op(
    "NegativeLogLikelihoodLoss(input, target: Tind, weight?) -> loss",
    doc="Minus the log-probability of each sample's true class, weighted and reduced." + _DOCS,
    onnx=True,
    shape=functools.partial(loss_shape, _LIKELIHOOD),
    flops=lambda x, target, weight: 2 * target.size,
    gradient=[Node("NegativeLogLikelihoodLossGradient", I(0), I(1), GO(0), I(2)), None, _weight_gradient()],
    example=Sample([[-0.1, -2.4], [-1.2, -0.4]], [0, 1]),
    samples=loss_samples,
    large=lambda draw: Sample(draw.floats((4, 21, 128, 128), -6, 0), draw.integers((4, 128, 128), 0, 20)),
    **_costs(0, 1),
)
def negative_log_likelihood(
    x: Array, target: Array, weight: Array | None, *, ignore_index: int | None = None, reduction: Reduction = "mean"
) -> Array:
    labels = Labels("target", x, target, weight, ignore_index, reduction)
    return labels.reduce(0 - labels.pick(x))


@op(
    "NegativeLogLikelihoodLossGradient(input, target: Tind, dY, weight?) -> dX",
    doc="The gradient of NegativeLogLikelihoodLoss with respect to its input." + _DOCS,
    shape_only=["input"],
    shape=functools.partial(_gradient_shape, _LIKELIHOOD),
    flops=lambda x, target, *_: 2 * target.size,
    gradient_of="NegativeLogLikelihoodLoss",
    **_costs(0, 0),
)
def negative_log_likelihood_gradient(
    x: Array,
    target: Array,
    dy: Array,
    weight: Array | None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Array:
    labels = Labels("target", x, target, weight, ignore_index, reduction)
    dx = np.zeros(x.shape, x.dtype)
    labels.put(0 - labels.loss_gradient(dy), dx)
    return dx


@op(
    "NegativeLogLikelihoodLossGradientWeight(input, target: Tind, dY, weight?) -> dWeight",
    doc="The gradient of NegativeLogLikelihoodLoss with respect to its weights." + _DOCS,
    shape=lambda *inputs, reduction: _gradient_shape(_LIKELIHOOD, *inputs, reduction=reduction)[1:2],
    flops=lambda x, target, *_: 4 * target.size,
    example=Sample([[-0.1, -2.4], [-1.2, -0.4]], [0, 1], 1.0, [1.0, 3.0]),
    gradient_of="NegativeLogLikelihoodLoss",
    **_costs(0, 1),
)
def negative_log_likelihood_gradient_weight(
    x: Array,
    target: Array,
    dy: Array,
    weight: Array | None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Array:
    labels = Labels("target", x, target, weight, ignore_index, reduction)
    return labels.weight_gradient(0 - labels.pick(x), dy)


def _cross_entropy_gradient(forward: Forward) -> Gradients:
    d_scores = Node("SoftmaxCrossEntropyLossGradient", I(0), I(1), GO(0), I(2))
    if any(forward.flowing[1:]):
        d_scores = Node("Add", d_scores, Node("LogSoftmaxGradient", O(1), GO(1), axis=1))
    return [d_scores, None, _weight_gradient(Node("LogSoftmax", I(0), axis=1))]


@op(
    "SoftmaxCrossEntropyLoss(scores, labels: Tind, weights?) -> output, log_prob?",
    doc="Minus the LogSoftmax of each sample's scores at its true class, weighted and reduced." + _DOCS,
    onnx=True,
    shape=lambda *inputs, reduction: [loss_shape(_ENTROPY, *inputs, reduction=reduction), inputs[0].shape],
    flops=4,
    gradient=_cross_entropy_gradient,
    example=Sample([[2.0, 0.0], [0.5, 1.5]], [0, 1]),
    samples=lambda draw: loss_samples(draw, draw.integer(1, 2)),
    large=lambda draw: Sample(draw.floats((1024, 1000), -6, 6), draw.integers((1024,), 0, 999)),
    **_costs(2048, 6),
)
def softmax_cross_entropy(
    scores: Array,
    labels: Array,
    weights: Array | None,
    *,
    output_count: int,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> list[Array]:
    read = Labels("labels", scores, labels, weights, ignore_index, reduction)
    if not scores.size:
        return [read.reduce(read.pick(scores)), scores]
    partition = log_partition(scores, (1,))
    loss = read.reduce(partition.logarithm - read.pick(partition.values))
    return [loss, partition.log_softmax()] if output_count > 1 else [loss]


@op(
    "SoftmaxCrossEntropyLossGradient(scores, labels: Tind, dY, weights?) -> dX",
    doc="The gradient of SoftmaxCrossEntropyLoss with respect to the scores, accurate for confident ones too." + _DOCS,
    shape=functools.partial(_gradient_shape, _ENTROPY),
    flops=5,
    gradient_of="SoftmaxCrossEntropyLoss",
    **_costs(2048, 6),
)
def softmax_cross_entropy_gradient(
    scores: Array,
    labels: Array,
    dy: Array,
    weights: Array | None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Array:
    read = Labels("labels", scores, labels, weights, ignore_index, reduction)
    dx = np.ascontiguousarray(softmax_over(scores, (1,)))
    # At the label the slope is p − 1, which cancels. Minus the sum of the other probabilities does not.
    read.put(0, dx)
    read.put(-wide_sum(dx, (1,)), dx)
    stretch(np.multiply, dx, read.loss_gradient(dy), dx)
    if read.counted is not None:
        np.moveaxis(dx, 1, -1)[~read.counted[:, 0]] = 0
    return dx
