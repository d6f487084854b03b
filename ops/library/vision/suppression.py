"""Of boxes that overlap, only the best."""

import numpy as np

from ops import Array, Draw, Sample, checkpoint, composite, require
from ops.library.shape.arguments import require_single
from ops.runtime.budget import claim_unplanned
from opserve.dtypes import FLOATS, INT64, widened


def _number(tensor: Array | None, default: float, at: str) -> float:
    if tensor is None:
        return default
    require_single(tensor, at)
    number: float = tensor.item()
    return number


def _extents(boxes: Array, centred: bool) -> Array:
    """[5, boxes]: the least and the greatest coordinates, and the area."""
    first, second = boxes.T[:2], boxes.T[2:]
    if centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    return np.vstack([low, high, (high - low).prod(0)])


def _survivors(extents: Array, ranked: Array, most: float, threshold: float) -> list[int]:
    kept: list[int] = []
    rest = extents.take(ranked, 1)
    while ranked.size and len(kept) < most:
        checkpoint()
        kept.append(ranked[0])
        best, ranked, rest = rest[:, :1], ranked[1:], rest[:, 1:]
        shared = np.maximum(np.minimum(rest[2:4], best[2:4]) - np.maximum(rest[:2], best[:2]), 0).prod(0)
        if (beaten := shared / (rest[4] + best[4] - shared) > threshold).any():
            ranked, rest = ranked[~beaten], rest.compress(~beaten, 1)
    return kept


@np.errstate(all="ignore")
def _selected(
    boxes: Array,
    scores: Array,
    most: Array | None,
    iou_threshold: Array | None,
    score_threshold: Array | None,
    *,
    center_point_box: bool = False,
) -> Array:
    """The boxes that overlap no better one that is kept, for each image and class, best first.

    boxes: [images, boxes, 4].
    scores: [images, classes, boxes].
    max_output_boxes_per_class: The most to keep for each image and class. It defaults to 0.
    iou_threshold: The most intersection over union that a box may have with a better one: from 0, the default, to 1.
    score_threshold: If given, only boxes with a higher score are kept.
    selected_indices: [kept, 3]: the image, the class and the box.
    center_point_box: Whether a box is its centre and its size, and not two opposite corners.
    """
    fits = boxes.ndim == 3 and boxes.shape[2] == 4
    require(fits, "boxes", f"needs boxes to be [images, boxes, 4], but it has the shape {list(boxes.shape)}.")
    wanted = f"[{boxes.shape[0]}, any, {boxes.shape[1]}]"
    fits = scores.ndim == 3 and scores.shape[::2] == boxes.shape[:2]
    require(fits, "scores", f"needs scores to have the shape {wanted}, but it has {list(scores.shape)}.")
    limit, overlap = _number(most, 0, "max_output_boxes_per_class"), _number(iou_threshold, 0, "iou_threshold")
    require(0 <= overlap <= 1, "iou_threshold", "needs iou_threshold to be from 0 to 1.", "invalid_value")
    floor, dtype = _number(score_threshold, np.nan, "score_threshold"), widened(boxes.dtype)
    most_kept = int(min(max(limit, 0), boxes.shape[1])) * len(boxes) * scores.shape[1]
    claim_unplanned(8 * scores.size + 200 * (boxes.shape[1] + most_kept), 200 * scores.size)
    selected = []
    for image in range(len(boxes) if scores.size and limit > 0 else 0):
        extents = _extents(boxes[image].astype(dtype), center_point_box)
        for kind, row in enumerate(scores[image].astype(dtype)):
            checkpoint()
            ranked = np.arange(len(row)) if score_threshold is None else np.flatnonzero(row > floor)
            ranked = ranked[np.argsort(-row[ranked], kind="stable")]
            selected += [(image, kind, box) for box in _survivors(extents, ranked, limit, overlap)]
    return np.array(selected, INT64).reshape(-1, 3)


def _sample(draw: Draw, images: int, classes: int, count: int) -> Sample:
    corners = draw.integers((images, count, 2), 0, count // 4) * 1.0
    boxes = np.concatenate([corners, corners + draw.integers(corners.shape, 1, 3 + count // 8)], 2)
    scores = draw.integers((images, classes, count), 0, 64) / 64
    return Sample(boxes, scores, draw.integer(1, count), 0.375, draw.choice(None, 0.25), center_point_box=draw.flag())


_INPUTS = ["boxes", "scores", "max_output_boxes_per_class", "iou_threshold", "score_threshold"]
# The number kept is known only once they are chosen, so the planner chooses them, and the result is a constant.
composite(
    "NonMaxSuppression(boxes, scores, max_output_boxes_per_class?: int64, iou_threshold?, score_threshold?)"
    " -> selected_indices: int64",
    types={"T": FLOATS},
    breaks_ties=True,
    onnx=True,
    shape=lambda *inputs, **attrs: _selected(*inputs, **attrs).shape,
    decides_shape=_INPUTS,
    no_gradient=_INPUTS,
    example=Sample([[[0.0, 0.0, 2.0, 2.0], [0.0, 0.0, 2.0, 3.0], [4.0, 4.0, 5.0, 5.0]]], [[[0.5, 0.75, 0.25]]], 3, 0.5),
    samples=lambda draw: _sample(draw, draw.integer(1, 2), draw.integer(1, 2), draw.integer(1, 6)),
    large=lambda draw: _sample(draw, 1, 2, 1000),
)(_selected)
