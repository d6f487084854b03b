"""The attributes of ONNX's tree ensembles, as the tables that DecisionForest reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opserve.dtypes import FLOAT32, INT32, INT64, Array

_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")]
_MEMBER = 6
# For each mode, whether its test holds for a feature that is below the split, equal to it, above it, or NaN.
_HOLDS = np.array(
    [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0]], bool
)


class Forest(NamedTuple):
    """The inputs of DecisionForest after X."""

    roots: Array
    features: Array
    splits: Array
    children: Array
    targets: Array
    weights: Array

    def depth(self) -> int:
        level, depth = self.roots, 0
        while (level := np.unique(level[level >= 0])).size:
            level, depth = self.children[level], depth + 1
            if depth > len(self.children):
                raise ValueError("The nodes form a cycle.")
        return depth


def numbers(attrs: Mapping[str, Any], name: str) -> Array:
    """An attribute that is a list of float32 or, under a longer name, a tensor."""
    tensor = attrs.get(f"{name}_as_tensor")
    return np.array(attrs.get(name, ()), FLOAT32) if tensor is None else np.ravel(tensor)


def _children(attrs: Mapping[str, Any], modes: Array, splits: Array, true: Array, false: Array) -> Array:
    holds = _HOLDS[modes]
    holds[np.isnan(splits), :3] = holds[np.isnan(splits), 3:]
    holds[:, 3] |= np.array(attrs.get("nodes_missing_value_tracks_true") or 0, bool)
    return np.where(holds, true[:, None], false[:, None]).astype(INT32)


def _with_sets(forest: Forest, nodes: Array, members: Array) -> Forest:
    """Each test for membership becomes a binary search, in nodes that are added at the end."""
    features, splits, children = forest.features.tolist(), forest.splits.tolist(), forest.children.tolist()

    def search(feature: int, ordered: Array, found: int, absent: int) -> int:
        if not ordered.size:
            return absent
        middle = len(ordered) // 2
        below, above = (search(feature, part, found, absent) for part in (ordered[:middle], ordered[middle + 1 :]))
        features.append(feature)
        splits.append(ordered[middle])
        children.append([below, found, above, absent])
        return len(children) - 1

    sets = np.split(members, np.flatnonzero(np.isnan(members)))
    for node, values in zip(nodes, sets[: len(nodes)], strict=True):
        absent, found = children[node][:2]
        children[node][:3] = [search(features[node], np.unique(values[~np.isnan(values)]), found, absent)] * 3
    return forest._replace(
        features=np.array(features, INT32),
        splits=np.array(splits, forest.splits.dtype),
        children=np.array(children, INT32),
    )


def forest_by_position(attrs: Mapping[str, Any]) -> Forest:
    """From TreeEnsemble, which lists its nodes and its leaves apart."""
    true, false = (
        np.where(attrs[f"nodes_{way}leafs"], ~(ids := np.array(attrs[f"nodes_{way}nodeids"], INT64)), ids)
        for way in ("true", "false")
    )
    modes = attrs["nodes_modes"]
    splits = np.where(modes == _MEMBER, 0, attrs["nodes_splits"])
    forest = Forest(
        np.array(attrs["tree_roots"], INT32),
        np.array(attrs["nodes_featureids"], INT32),
        splits,
        _children(attrs, modes, splits, true, false),
        np.array(attrs["leaf_targetids"], INT32)[:, None],
        attrs["leaf_weights"][:, None],
    )
    nodes = np.flatnonzero(modes == _MEMBER)
    return _with_sets(forest, nodes, attrs["membership_values"]) if nodes.size else forest


def forest_by_ids(attrs: Mapping[str, Any], voter: str) -> Forest:
    """From the older ensembles, where a tree's id and a node's name a node. `voter` is "class" or "target"."""
    trees, ids = np.array(attrs["nodes_treeids"], INT64), np.array(attrs["nodes_nodeids"], INT64)
    order = np.argsort(keys := (trees << 32) + ids)

    def positions(tree_ids: Any, node_ids: Any, among: Any = ...) -> Array:
        wanted = ((np.array(tree_ids, INT64) << 32) + np.array(node_ids, INT64))[among]
        found: Array = order[np.searchsorted(keys, wanted, sorter=order)]
        if (keys[found] != wanted).any():
            raise LookupError("No node has that id.")
        return found

    numbered = {name: mode for mode, name in enumerate(_MODES[:_MEMBER])} | {"LEAF": -1}
    modes = np.array([numbered[name] for name in attrs["nodes_modes"]])
    inner: Array = modes >= 0
    number = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner, dtype=INT64))
    true, false = (number[positions(trees, attrs[f"nodes_{way}nodeids"], inner)] for way in ("true", "false"))
    splits = numbers(attrs, "nodes_values")[inner]
    missing = np.array(attrs.get("nodes_missing_value_tracks_true") or np.zeros_like(modes))[inner].tolist()

    leaves = ~number[positions(attrs[f"{voter}_treeids"], attrs[f"{voter}_nodeids"])]
    votes = np.flatnonzero(leaves >= 0)
    votes = votes[np.argsort(leaves[votes], kind="stable")]
    leaves = leaves[votes]
    places = (leaves, np.arange(len(leaves)) - np.searchsorted(leaves, leaves))
    given = numbers(attrs, f"{voter}_weights")
    targets = np.full((np.count_nonzero(~inner), places[1].max(initial=0) + 1), -1, INT32)
    weights = np.zeros(targets.shape, given.dtype)
    targets[places], weights[places] = np.array(attrs[f"{voter}_ids"])[votes], given[votes]
    return Forest(
        number[np.unique(trees, return_index=True)[1]].astype(INT32),
        np.array(attrs["nodes_featureids"], INT32)[inner],
        splits,
        _children({"nodes_missing_value_tracks_true": missing}, modes[inner], splits, true, false),
        targets,
        weights,
    )
