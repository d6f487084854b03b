"""What the losses share: checking labels, weighting them, and reducing over them."""

from typing import Literal, NamedTuple

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, require
from ops.spec import require_shape
from ops.summation import wide_sum
from opserve.dtypes import FLOAT64

Reduction = Literal["none", "sum", "mean"]


def loss_shape(names: tuple[str, str, str], x: Spec, labels: Spec, weights: Spec | None, *, reduction: str) -> Shape:
    """`names` are those of the three inputs."""
    at = names[0]
    require(x.ndim >= 2, at, f"needs {at} to have a batch axis and a class axis, but it has rank {x.ndim}.")
    require(x.shape[1], at, f"needs {at} to have at least one class.")
    require_shape(labels, x.shape[:1] + x.shape[2:], names[1])
    if weights is not None:
        require_shape(weights, x.shape[1:2], names[2])
    return labels.shape if reduction == "none" else ()


def loss_samples(draw: Draw, output_count: int | None = None) -> Sample:
    shape, classes = draw.shape(1, 3), draw.size(1)
    labels = draw.integers(shape, 0, classes - 1)
    ignore_index = draw.choice(None, -100, classes - 1 or None)
    if ignore_index is not None:
        labels[draw.booleans(shape)] = ignore_index
        labels.flat[:1] = 0
    return Sample(
        draw.floats((shape[0], classes, *shape[1:]), -4, 4),
        labels,
        draw.choice(None, draw.floats((classes,), 0.2, 2)),
        output_count=output_count,
        ignore_index=ignore_index,
        reduction=draw.choice("none", "sum", "mean"),
    )


class Labels(NamedTuple):
    """Each array has the shape of the scores, with length 1 along the class axis."""

    classes: Array
    """0 where the label is ignored."""
    counted: Array
    weights: Array
    """In float64, and 0 where the label is ignored."""
    reduction: str

    def pick(self, x: Array) -> Array:
        """The elements of `x` at the labels, and 0 where those are ignored."""
        return np.where(self.counted, np.take_along_axis(x, self.classes, 1), 0)

    def reduce(self, losses: Array) -> Array:
        """The result, from unweighted losses that are 0 where the label is ignored."""
        weighted = losses * self.weights
        if self.reduction == "none":
            return np.asarray(weighted[:, 0])
        return np.asarray(_total(weighted) / self._divisor())

    def _divisor(self) -> Array | float:
        return _total(self.weights) if self.reduction == "mean" else 1.0

    def _arriving(self, dy: Array) -> Array:
        """The gradient of each weighted loss."""
        return np.where(self.counted, dy[:, None] if self.reduction == "none" else dy / self._divisor(), 0)

    def loss_gradient(self, dy: Array) -> Array:
        """The gradient of each unweighted loss."""
        return np.asarray(self._arriving(dy) * self.weights)

    def weight_gradient(self, losses: Array, dy: Array, class_count: int) -> Array:
        excess = losses - self.reduce(losses) if self.reduction == "mean" else losses
        shares = (self._arriving(dy) * excess)[self.counted]
        return np.bincount(self.classes[self.counted], shares, class_count)


def _total(x: Array) -> Array:
    return wide_sum(x, tuple(range(x.ndim))).reshape(())


def read_labels(
    at: str, x: Array, labels: Array, weights: Array | None, ignore_index: int | None, reduction: str
) -> Labels:
    given = labels[:, None].astype(np.int64)
    counted = np.ones(given.shape, bool) if ignore_index is None else given != ignore_index
    classes = given * counted
    inside = classes.min(initial=0) >= 0 and classes.max(initial=0) < x.shape[1]
    message = f"needs {at} to hold classes from 0 to {x.shape[1] - 1}, or the value of ignore_index."
    require(inside, at, message, "index_out_of_range")
    own_weights = counted if weights is None else np.where(counted, weights[classes], 0)
    return Labels(classes, counted, own_weights.astype(FLOAT64), reduction)
