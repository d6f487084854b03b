"""The models of ai.onnx.ml as other ops. Their long attributes become weights, which all plans and workers share."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from ops.library.ml.scores import Transform
from ops.onnx.trees import Forest, forest_by_ids, forest_by_position, numbers
from opserve.dtypes import FLOAT32, Array

if TYPE_CHECKING:
    from ops.onnx.opsets import Rewrite


def _floats(node: "Rewrite", values: Any) -> str:
    return node.constant(values, FLOAT32)


def _rows(node: "Rewrite") -> str:
    """The input as a matrix. A vector is one row."""
    return node.before("Flatten", node.inputs[0], axis=-1)


def _float_rows(node: "Rewrite") -> str:
    return node.before("Cast", _rows(node), to=FLOAT32)


def _transformed(node: "Rewrite", scores: str) -> str:
    return node.before("ScoreTransform", scores, mode=node.attrs.get("post_transform", "NONE"))


def _classes(node: "Rewrite") -> list[int]:
    return list(node.attrs.get("classlabels_ints") or node.attrs["classlabels_int64s"])


def _best(node: "Rewrite", scores: str) -> str:
    return node.before("Gather", node.constant(_classes(node)), node.before("ArgMax", scores, axis=1, keepdims=False))


def _linear(node: "Rewrite", rows: str, coefficients: Array, intercepts: Any) -> str:
    return node.before("Gemm", rows, _floats(node, coefficients.T), _floats(node, intercepts))


def _linear_regressor(node: "Rewrite") -> None:
    coefficients = numbers(node.attrs, "coefficients").reshape(node.attrs.get("targets", 1), -1)
    node.become(_transformed(node, _linear(node, _float_rows(node), coefficients, node.attrs.get("intercepts") or 0)))


def _linear_classifier(node: "Rewrite") -> None:
    count = len(_classes(node))
    intercepts = np.array(node.attrs.get("intercepts") or [0] * count)
    coefficients = numbers(node.attrs, "coefficients").reshape(len(intercepts), -1)
    if (len(intercepts), count) == (1, 2):
        coefficients, intercepts = np.vstack([-coefficients, coefficients]), np.hstack([-intercepts, intercepts])
    scores = _linear(node, _float_rows(node), coefficients, intercepts.reshape(count))
    node.become(_best(node, scores), _transformed(node, scores))


def _kernels(node: "Rewrite", count: int) -> str:
    """Of each row with each of `count` support vectors. With none, the model is linear in the rows themselves."""
    if not count:
        return _float_rows(node)
    vectors = _floats(node, numbers(node.attrs, "support_vectors").reshape(count, -1))
    gamma, coef0, degree = node.attrs.get("kernel_params") or (0, 0, 0)
    kernel = node.attrs.get("kernel_type", "LINEAR")
    return node.before(
        "KernelMatrix", _float_rows(node), vectors, kernel=kernel, gamma=gamma, coef0=coef0, degree=degree
    )


def _svm_regressor(node: "Rewrite") -> None:
    kernels = _kernels(node, node.attrs.get("n_supports", 0))
    scores = _linear(node, kernels, numbers(node.attrs, "coefficients")[None], node.attrs["rho"][0])
    if node.attrs.get("one_class"):
        inside = node.before("Greater", scores, _floats(node, 0))
        scores = node.before("Where", inside, _floats(node, 1), _floats(node, -1))
    node.become(_transformed(node, scores))


def _svm_classifier(node: "Rewrite") -> None:
    count, sizes = len(_classes(node)), node.attrs.get("vectors_per_class", [])
    kernels, coefficients = _kernels(node, sum(sizes)), numbers(node.attrs, "coefficients")
    if not sum(sizes):
        scores = _linear(node, kernels, coefficients.reshape(count, -1), node.attrs["rho"][0])
        node.become(_best(node, scores), _transformed(node, scores))
        return
    # Each pair of classes has a machine on the vectors of both, and gives its vote to the first if that is positive.
    first, second = np.triu_indices(count, 1)
    spans = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *sizes]))]
    coefficients, machines = coefficients.reshape(count - 1, -1), np.zeros((len(first), sum(sizes)), FLOAT32)
    for machine, i, j in zip(machines, first, second, strict=True):
        machine[spans[i]], machine[spans[j]] = coefficients[j - 1, spans[i]], coefficients[i, spans[j]]
    scores = _linear(node, kernels, machines, node.attrs["rho"])
    wins = node.before("Cast", node.before("Greater", scores, _floats(node, 0)), to=FLOAT32)
    votes = _linear(node, wins, (np.eye(count)[first] - np.eye(count)[second]).T, np.arange(count))
    if node.attrs.get("prob_a"):
        slopes, offsets = (_floats(node, -numbers(node.attrs, name)) for name in ("prob_a", "prob_b"))
        odds = node.before("Sigmoid", node.before("Add", node.before("Mul", scores, slopes), offsets))
        pairs = np.zeros((count, count), int)
        pairs[first, second] = np.arange(len(first))
        scores = node.before("PairwiseCoupling", node.before("Gather", odds, node.constant(pairs), axis=1))
    elif count == 2:
        scores = node.before("Mul", scores, _floats(node, [-1, 1]))
    node.become(_best(node, votes), _transformed(node, scores))


def _votes(node: "Rewrite", forest: Forest, count: int, aggregate: str) -> str:
    tables = [node.constant(table, table.dtype) for table in forest]
    return node.before(
        "DecisionForest", _rows(node), *tables, depth=forest.depth(), n_targets=count, aggregate=aggregate
    )


def _based(node: "Rewrite", votes: str, base: Array, forest: Forest) -> str:
    scores = node.before("Add", votes, node.constant(base, forest.weights.dtype)) if base.size else votes
    return node.before("Cast", scores, to=FLOAT32)


def _tree_ensemble(node: "Rewrite") -> None:
    aggregate = ("AVERAGE", "SUM", "MIN", "MAX")[node.attrs.get("aggregate_function", 1)]
    votes = _votes(node, forest_by_position(node.attrs), node.attrs["n_targets"], aggregate)
    node.attrs["post_transform"] = get_args(Transform)[node.attrs.get("post_transform", 0)]
    node.become(_transformed(node, node.before("CastLike", votes, node.inputs[0])))


def _tree_regressor(node: "Rewrite") -> None:
    forest = forest_by_ids(node.attrs, "target")
    if node.attrs["n_targets"] == 1:  # skl2onnx repeats a leaf's vote here, and onnxruntime counts only the first.
        forest = forest._replace(targets=forest.targets[:, :1], weights=forest.weights[:, :1])
    votes = _votes(node, forest, node.attrs["n_targets"], node.attrs.get("aggregate_function", "SUM"))
    node.become(_transformed(node, _based(node, votes, numbers(node.attrs, "base_values"), forest)))


def _tree_classifier(node: "Rewrite") -> None:
    forest, count, base = forest_by_ids(node.attrs, "class"), len(_classes(node)), numbers(node.attrs, "base_values")
    if count == 2 and len({*node.attrs["class_ids"]}) == 1 and len(base) < 2:
        # The votes are all for the second class, whichever they name. They are a probability or else a margin.
        votes = _votes(node, forest._replace(targets=np.minimum(forest.targets, 0)), 1, "SUM")
        is_probability = forest.weights.min() >= 0 and node.attrs.get("post_transform", "NONE") in ("NONE", "PROBIT")
        scores = _linear(node, _based(node, votes, base, forest), np.array([[-1], [1]]), [is_probability, 0])
    else:
        scores = _based(node, _votes(node, forest, count, "SUM"), base, forest)
    node.become(_best(node, scores), _transformed(node, scores))


def _gives_float32(node: "Rewrite") -> None:
    node.after(0, "Cast", to=FLOAT32)


def _zip_map(node: "Rewrite") -> None:
    node.become(_rows(node))


ESTIMATORS: dict[str, Callable[["Rewrite"], None]] = {
    "FeatureVectorizer": _gives_float32,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _gives_float32,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
    "Scaler": _gives_float32,
    "TreeEnsemble": _tree_ensemble,
    "TreeEnsembleClassifier": _tree_classifier,
    "TreeEnsembleRegressor": _tree_regressor,
    "ZipMap": _zip_map,
}
