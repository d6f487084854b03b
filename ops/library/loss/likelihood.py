"""NegativeLogLikelihoodLoss, and SoftmaxCrossEntropyLoss, which is that loss of a LogSoftmax."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ops import GO, Array, Expression, Forward, Gradients, I, Lazy, Node, O, Sample, Shape, Spec, Symbol, op
from ops.core.batching import Batching, Lane, Site, Stack
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.formula import Values, fused, times
from ops.library.adjoints import alike, filled, times_slopes
from ops.library.loss.labels import Labels, Reduction, loss_samples, loss_shape
from ops.library.reduction.exponentials import below, log_partition, log_softmax
from ops.library.reduction.norms import total
from ops.library.reduction.signature import summed
from opserve.dtypes import INT64

Slopes = Callable[[Labels, Array, Array], Array]

_CLASSES = (1,)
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


def _stack(call: Stack) -> list[Lazy] | None:
    """Without a reduction, a stack is just more samples."""
    if call.attrs["reduction"] != "none" or not call.only([0, 1]):
        return None
    return call.again({k: reshaped(call.whole(k), (-1, *call.inputs[k].shape[1:])) for k in (0, 1)})


def _lanes(call: Site) -> list[Lane]:
    return [Lane([0, 0], [0 if y.ndim else None for y in call.outputs])]


def _gradient_lanes(call: Site) -> list[Lane]:
    """A mean divides by the weights of all the labels."""
    reduction = call.attrs["reduction"]
    return [Lane([0, None if reduction == "mean" else 0, 0 if reduction == "none" else None], [0])]


def _around_classes(call: Site) -> Shape:
    x, _, dy, _ = call.inputs
    return (x.shape[0], 1, *x.shape[2:]) if dy.ndim else (1,) * x.ndim


_BATCH = Batching(_stack, _lanes)
_GRADIENT_BATCH = times_slopes(_around_classes, Batching(lanes=_gradient_lanes))


def _gradient_shape(
    names: tuple[str, str, str], x: Spec, labels: Spec, dy: Spec, weights: Spec | None, *, reduction: str
) -> Shape:
    require_shape(dy, loss_shape(names, x, labels, weights, reduction=reduction), "dY")
    return x.shape


def _declare_gradient(signature: str, names: tuple[str, str, str], **options: Any) -> Callable[[Slopes], Slopes]:
    """Declare a gradient op of a loss over a function of the checked labels, the scores and dY."""
    options.setdefault("shape", functools.partial(_gradient_shape, names))

    def declare(slopes: Slopes) -> Slopes:
        @op(signature, doc=f"{slopes.__doc__}{_DOCS}", **options)
        def kernel(
            x: Array,
            labels: Array,
            dy: Array,
            weights: Array | None,
            *,
            ignore_index: int | None = None,
            reduction: Reduction = "mean",
        ) -> Array:
            return slopes(Labels(names[1], x, labels, weights, ignore_index, reduction), x, dy)

        return slopes

    return declare


def _weight_gradient(log_probabilities: Lazy) -> Node:
    return Node("NegativeLogLikelihoodLossGradientWeight", log_probabilities, I(1), GO(0), I(2))


def _shares(call: Forward, dy: Expression, keepdims: bool) -> Lazy:
    """In a gradient op's call, what `dy` makes of each sample's weight: 0 if it is ignored, even if all of them are."""
    return -summed(alike(call, "NegativeLogLikelihoodLossGradient", I(0), I(1), dy, I(3)), (1,), keepdims)


def _through_likelihood(call: Forward, log_probabilities: Lazy) -> list[Expression]:
    """The gradients of dY · NegativeLogLikelihoodLoss in a gradient op's labels, dY and weights."""
    losses = alike(call, "NegativeLogLikelihoodLoss", log_probabilities, I(1), reduction="none")
    d_dy = losses * _shares(call, filled(call.inputs[2], 1), keepdims=False)
    return [None, d_dy, alike(call, "NegativeLogLikelihoodLossGradientWeight", log_probabilities, I(1), I(2), I(3))]


@op(
    "NegativeLogLikelihoodLoss(input, target: Tind, weight?) -> loss",
    doc="Minus the log-probability of each sample's true class, weighted and reduced." + _DOCS,
    onnx=True,
    shape=functools.partial(loss_shape, _LIKELIHOOD),
    flops=lambda x, target, weight: 2 * target.size,
    gradient=[Node("NegativeLogLikelihoodLossGradient", I(0), I(1), GO(0), I(2)), None, _weight_gradient(I(0))],
    batch=_BATCH,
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


@_declare_gradient(
    "NegativeLogLikelihoodLossGradient(input, target: Tind, dY, weight?) -> dX",
    _LIKELIHOOD,
    shape_only=["input"],
    flops=lambda x, target, *_: 2 * target.size,
    gradient=lambda call: [None, *_through_likelihood(call, GO(0))],
    batch=_GRADIENT_BATCH,
    gradient_of="NegativeLogLikelihoodLoss",
    **_costs(0, 0),
)
def negative_log_likelihood_gradient(labels: Labels, x: Array, dy: Array) -> Array:
    """The gradient of NegativeLogLikelihoodLoss with respect to its input."""
    dx = np.zeros(x.shape, x.dtype)
    labels.put(0 - labels.loss_gradient(dy), dx)
    return dx


def _sums_by_class(
    x: Symbol, target: Symbol, dy: Symbol, weight: Symbol | None, *, ignore_index: int | None, reduction: str
) -> Lazy:
    def loss(log_probabilities: Expression, reduction: str, weights: Symbol | None = weight) -> Lazy:
        name = "NegativeLogLikelihoodLoss"
        return Node(name, log_probabilities, target, weights, ignore_index=ignore_index, reduction=reduction)

    terms = loss(x, "none", None)
    if reduction == "mean":
        terms = (terms - loss(x, "mean")) / loss(filled(Spec(x.dtype, x.shape), -1), "sum")
    terms = terms * dy
    classes = Node("Cast", target, to=INT64)
    if ignore_index is not None:
        ignored = Node("Equal", classes, ignore_index)
        classes, terms = (Node("Where", ignored, 0, values) for values in (classes, terms))
    return Node("GatherGradient", terms, classes, shape=x.shape[1:2])


@_declare_gradient(
    "NegativeLogLikelihoodLossGradientWeight(input, target: Tind, dY, weight?) -> dWeight",
    _LIKELIHOOD,
    shape=lambda *inputs, reduction: _gradient_shape(_LIKELIHOOD, *inputs, reduction=reduction)[1:2],
    flops=lambda x, target, *_: 4 * target.size,
    decomposition=_sums_by_class,
    example=Sample([[-0.1, -2.4], [-1.2, -0.4]], [0, 1], 1.0, [1.0, 3.0]),
    gradient_of="NegativeLogLikelihoodLoss",
    **_costs(0, 1),
)
def negative_log_likelihood_gradient_weight(labels: Labels, x: Array, dy: Array) -> Array:
    """The gradient of NegativeLogLikelihoodLoss with respect to its weights."""
    return labels.weight_gradient(0 - labels.pick(x), dy)


@fused
def _surprise(scores: Values, at_label: Values) -> Values:
    peak, logarithm = log_partition(scores, _CLASSES)
    return logarithm - below(at_label, peak)


@fused
def _slopes(scores: Values, classes: Values, label: Values, dy: Values) -> Values:
    powers = np.exp(below(scores, np.max(scores, _CLASSES, keepdims=True)))
    # At the label the slope is p − 1, which cancels. Minus the sum of the other probabilities does not.
    others = total(np.where(classes == label, 0, powers), _CLASSES)
    own = np.sum(np.where(classes == label, powers, 0), _CLASSES, keepdims=True)
    return times(np.where(classes == label, -others, powers) * (1 / (own + others)), dy)


def _cross_entropy_gradient(forward: Forward) -> Gradients:
    d_scores = Node("SoftmaxCrossEntropyLossGradient", I(0), I(1), GO(0), I(2))
    if any(forward.flowing[1:]):
        d_scores = d_scores + Node("LogSoftmaxGradient", O(1), GO(1), axis=1)
    return [d_scores, None, _weight_gradient(Node("LogSoftmax", I(0), axis=1))]


@op(
    "SoftmaxCrossEntropyLoss(scores, labels: Tind, weights?) -> output, log_prob?",
    doc="Minus the LogSoftmax of each sample's scores at its true class, weighted and reduced." + _DOCS,
    onnx=True,
    shape=lambda *inputs, reduction: [loss_shape(_ENTROPY, *inputs, reduction=reduction), inputs[0].shape],
    flops=4,
    gradient=_cross_entropy_gradient,
    batch=_BATCH,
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
    loss = read.reduce(_surprise(scores, read.pick(scores)))
    return [loss, fused(log_softmax)(scores, axes=_CLASSES)] if output_count > 1 else [loss]


def _cross_entropy_second_gradient(call: Forward) -> Gradients:
    scores, labels = call.inputs[:2]
    ones = filled(Spec(scores.dtype, labels.shape), 1)
    slopes = alike(call, "SoftmaxCrossEntropyLossGradient", I(0), I(1), ones, reduction="none")
    # How each label's log-probability changes along the arriving gradient. The other classes' are not read.
    change = Node("Expand", -summed(GO(0) * slopes, (1,)), scores.shape)
    d_scores = Node("SoftmaxGradient", Node("Softmax", I(0), axis=1), GO(0), axis=1) * _shares(
        call, I(2), keepdims=True
    )
    return [d_scores, *_through_likelihood(call, change)]


@_declare_gradient(
    "SoftmaxCrossEntropyLossGradient(scores, labels: Tind, dY, weights?) -> dX",
    _ENTROPY,
    flops=5,
    gradient=_cross_entropy_second_gradient,
    batch=_GRADIENT_BATCH,
    gradient_of="SoftmaxCrossEntropyLoss",
    **_costs(2048, 6),
)
def softmax_cross_entropy_gradient(labels: Labels, scores: Array, dy: Array) -> Array:
    """The gradient of SoftmaxCrossEntropyLoss with respect to the scores, accurate for confident ones too."""
    classes = np.arange(scores.shape[1], dtype=np.min_scalar_type(scores.shape[1])).reshape(
        -1, *[1] * (scores.ndim - 2)
    )
    return _slopes(scores, classes, labels.classes.astype(classes.dtype), labels.loss_gradient(dy).astype(scores.dtype))
