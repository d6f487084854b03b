"""Ensembles of decision trees. Every row goes down every tree together, a level at a time."""

from typing import Literal

import numpy as np

from ops import STEP, Array, Draw, Sample, Shape, Spec, checkpoint, folding, op, require
from ops.core.spec import require_shape
from opserve.dtypes import FLOATS, INT32, NUMBERS

# How many pairs of a row and a tree, or how many of their votes, are handled at once.
_BLOCK = 1 << 15


def _shape(
    x: Spec, roots: Spec, features: Spec, splits: Spec, children: Spec, targets: Spec, weights: Spec,
    *, n_targets: int, depth: int,
) -> Shape:  # fmt: skip
    require(x.ndim == 2, "X", f"needs X to be a matrix, but it has the shape {list(x.shape)}.")
    require(roots.ndim == 1 and roots.size, "roots", "needs roots to be a vector that is not empty.")
    require_shape(features, (features.size,), "features")
    require_shape(splits, (features.size,), "splits")
    require_shape(children, (features.size, 4), "children")
    require(targets.ndim == 2 and targets.size, "targets", "needs targets to be a matrix that is not empty.")
    require_shape(weights, targets.shape, "weights")
    require(n_targets > 0, "n_targets", "needs n_targets to be 1 or more.")
    require(depth >= 0, "depth", "needs depth to be 0 or more.")
    return (x.shape[0], n_targets)


def _taken(table: Array, positions: Array, at: str, what: str) -> Array:
    try:
        return table.take(positions, 0)
    except IndexError:
        require(False, at, f"needs {what}.", "index_out_of_range")
        raise


def _leaves(x: Array, roots: Array, features: Array, splits: Array, children: Array, depth: int) -> Array:
    """The leaf that each row reaches in each tree, tree by tree, so that one tree's nodes stay in the cache."""
    rows, columns, ways = len(x), x.T.ravel(), children.ravel()
    has_nan = bool((columns != columns).any())
    at = np.repeat(roots.astype(np.intp), rows)
    leaves, slots, row = np.empty_like(at), np.arange(at.size), np.tile(np.arange(rows), len(roots))
    for level in range(depth + 1):
        checkpoint()
        if at.min() < 0:
            leaves[slots] = ~at
            if not (inside := np.flatnonzero(at >= 0)).size:
                return leaves
            at, slots, row = at.take(inside), slots.take(inside), row.take(inside)
        if level < depth:
            feature = _taken(features, at, "children", "each root and child to be a node or a leaf")
            value = _taken(columns, feature.astype(np.intp) * rows + row, "X", "a column of X for each feature")
            split = splits.take(at)
            way = (value >= split).view(np.int8) + (value > split).view(np.int8)
            if has_nan:
                way[value != value] = 3
            at = ways.take(4 * at + way).astype(np.intp)
    require(False, "depth", f"needs every path to reach a leaf within {depth} steps.")
    return leaves


def _tallied(targets: Array, weights: Array, count: int, aggregate: str) -> Array:
    """[rows, count] from the votes [trees, rows, votes]. A column before the first takes those for no target."""
    trees, rows, _ = targets.shape
    fits = targets.min() >= -1 and targets.max() < count
    require(fits, "targets", f"needs targets from -1 to {count - 1}.", "index_out_of_range")
    places, size = (targets + (np.arange(rows) * (count + 1) + 1)[:, None]).ravel(), rows * (count + 1)
    if aggregate in ("SUM", "AVERAGE"):
        tally = np.bincount(places, weights.ravel(), size) / (trees if aggregate == "AVERAGE" else 1)
    else:
        tally = np.zeros(size, weights.dtype)
        tally[places] = weights.ravel()
        (np.minimum if aggregate == "MIN" else np.maximum).at(tally, places, weights.ravel())
    return tally.reshape(rows, -1)[:, 1:]


def _complete_trees(draw: Draw, rows: int, trees: int, depth: int) -> Sample:
    inner, columns, count = 2**depth - 1, 2 * depth, 3
    child = 2 * np.arange(inner)[:, None] + np.array([1, 1, 2, 2])
    tree = np.arange(trees)[:, None, None]
    children = np.where(child < inner, child + tree * inner, ~(child - inner + tree * (inner + 1)))
    votes = (trees * (inner + 1), draw.integer(1, 2))
    return Sample(
        draw.floats((rows, columns)),
        (np.arange(trees) * inner).astype(INT32),
        draw.integers((trees * inner,), 0, columns - 1).astype(INT32),
        draw.floats((trees * inner,)),
        children.reshape(-1, 4).astype(INT32),
        draw.integers(votes, -1, count - 1).astype(INT32),
        draw.floats(votes),
        n_targets=count,
        depth=depth,
        aggregate=draw.choice("SUM", "AVERAGE", "MIN", "MAX"),
    )


def _work(x: Spec, roots: Spec, *tables: Spec, depth: int) -> int:
    return x.shape[0] * roots.size * 1000 * (depth + tables[-1].shape[1]) + 1_000_000 * depth


def _scratch(x: Spec, roots: Spec, features: Spec, splits: Spec, children: Spec, targets: Spec, weights: Spec,
             *, n_targets: int) -> int:  # fmt: skip
    return 128 * max(_BLOCK, roots.size * targets.shape[1], n_targets, x.shape[1]) + children.nbytes


@op(
    "DecisionForest(X, roots: int32, features: int32, splits: T2, children: int32, targets: int32, weights: T3)"
    " -> Y: T3",
    types={"T": NUMBERS, "T2": FLOATS, "T3": FLOATS},
    shape=_shape,
    gradient=STEP,
    no_gradient=["splits", "weights"],
    params=["roots", "features", "splits", "children", "targets", "weights"],
    batch=folding("X"),
    flops=lambda x, roots, *tables, depth: x.shape[0] * roots.size * depth,
    work=_work,
    scratch=_scratch,
    example=Sample([[0.0], [2.0]], [0], [0], [1.0], [[-1, -1, -2, -2]], [[0], [0]], [[5.0], [7.0]], depth=1),
    samples=lambda draw: _complete_trees(draw, draw.size(), draw.integer(1, 3), draw.integer(1, 2)),
    large=lambda draw: _complete_trees(draw, 1024, 100, 8),
)
def decision_forest(
    x: Array,
    roots: Array,
    features: Array,
    splits: Array,
    children: Array,
    targets: Array,
    weights: Array,
    *,
    depth: int,
    n_targets: int = 1,
    aggregate: Literal["SUM", "AVERAGE", "MIN", "MAX"] = "SUM",
) -> Array:
    """The votes of the leaves that each row reaches in some decision trees. Its gradient is 0.

    ONNX's tree ensembles load as this op. In `roots` and `children`, n ≥ 0 stands for node n, and −1 − n for leaf n.

    X: [rows, features].
    roots: Where each tree starts.
    features: For each node, the column of X that it tests.
    splits: For each node, the number that it compares with.
    children: [nodes, 4]: where to go if the feature is below the split, equal to it, above it, or NaN.
    targets: [leaves, votes]: the column of Y that each vote is for, or −1 for none.
    weights: [leaves, votes]: the value of each vote.
    Y: [rows, n_targets]. A target without a vote gets 0.
    depth: The most nodes on any path, by which the call is priced.
    n_targets: The number of columns of Y.
    aggregate: How the votes for one target are combined. AVERAGE divides their sum by the number of trees.
    """
    result = np.empty((len(x), n_targets), weights.dtype)
    step = max(_BLOCK // max(len(roots) * targets.shape[1], n_targets, x.shape[1]), 1)
    for start in range(0, len(x), step):
        leaves = _leaves(x[start : start + step], roots, features, splits, children, depth).reshape(len(roots), -1)
        voted = _taken(targets, leaves, "targets", "a row of targets for each leaf")
        result[start : start + step] = _tallied(voted, weights.take(leaves, 0), n_targets, aggregate)
    return result
