"""What the losses share: checking labels, weighting them, and reducing over them."""

from typing import Literal

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, require
from ops.core.spec import require_shape
from ops.library.zero_wins import chain_product
from ops.runtime.summation import wide_mean, wide_sum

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


class Labels:
    """The checked labels of a call. Each array has the shape of the scores, with length 1 along the class axis."""

    def __init__(
        self, at: str, x: Array, labels: Array, weights: Array | None, ignore_index: int | None, reduction: str
    ) -> None:
        self._shape, self._reduction = x.shape, reduction
        classes = labels[:, None].astype(np.int64, copy=False)
        self.counted = None if ignore_index is None else classes != ignore_index
        self.classes = classes if self.counted is None else classes * self.counted
        # Read as unsigned, a negative label is too large.
        inside = self.classes.view(np.uint64).max(initial=0) < x.shape[1]
        message = f"needs {at} to hold classes from 0 to {x.shape[1] - 1}, or the value of ignore_index."
        require(inside, at, message, "index_out_of_range")
        self._weights = None if weights is None else self.masked(weights[self.classes])
        rows = self.classes.reshape((len(x), -1) if classes.size else (0, 0))
        inner = rows.shape[1]
        places = rows * inner
        places += np.arange(inner)
        places += np.arange(len(rows))[:, None] * (x.shape[1] * inner)
        self._places = places.reshape(classes.shape)

    def masked(self, values: Array) -> Array:
        """`values`, and 0 where the label is ignored."""
        return values if self.counted is None else np.where(self.counted, values, 0)

    def pick(self, x: Array) -> Array:
        """The elements of `x` at the labels."""
        return np.asarray(x.take(self._places, mode="wrap"))

    def put(self, values: Array | float, x: Array) -> None:
        """Set the elements of `x`, which is in C order, at the labels."""
        x.reshape(-1)[self._places] = values

    def reduce(self, losses: Array) -> Array:
        """The result, from the unweighted losses."""
        weighted = self.masked(losses if self._weights is None else losses * self._weights)
        if self._reduction == "none":
            return weighted[:, 0]
        every_axis = tuple(range(weighted.ndim))
        if self._reduction == "sum":
            return wide_sum(weighted, every_axis).reshape(())
        mean_weight = np.divide(self._total_weight(), weighted.size)
        return np.asarray(wide_mean(weighted, every_axis).reshape(()) / mean_weight)

    def _total_weight(self) -> float:
        if self._weights is not None:
            return float(wide_sum(self._weights, tuple(range(self._weights.ndim))).item())
        return self.classes.size if self.counted is None else int(np.count_nonzero(self.counted))

    def _arriving(self, dy: Array) -> Array:
        """The gradient of each weighted loss."""
        if self._reduction == "none":
            return dy[:, None]
        return np.asarray(dy / self._total_weight()) if self._reduction == "mean" and dy else dy

    def loss_gradient(self, dy: Array) -> Array:
        """The gradient of each unweighted loss, or one that they all share."""
        arriving = self._arriving(dy)
        return self.masked(arriving if self._weights is None else chain_product(arriving, self._weights))

    def weight_gradient(self, losses: Array, dy: Array) -> Array:
        losses, dy = losses.astype(np.float64), dy.astype(np.float64)
        excess = losses - self.reduce(losses) if self._reduction == "mean" else losses
        terms = self.masked(chain_product(self._arriving(dy), excess))
        return np.bincount(self.classes.ravel(), terms.ravel(), self._shape[1])
