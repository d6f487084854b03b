"""Models of ai.onnx.ml, with the attributes that other converters than skl2onnx write, against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from scipy.special import ndtri

from app.describe import model_summary
from ops import OpError
from ops.graph.model import ModelError
from ops.onnx.loading import graph_of_model, read_model
from tests.ops.graph.building import by_onnxruntime, loaded, model, node, normal, save, value

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
X = np.where(normal(60, 3, seed=1) > 1.3, np.nan, np.round(normal(60, 3))).astype(np.float32)
CLASSIFIED = [value("y", np.int64), "z"]


def ml_model(op, outputs=("y",), version=3, others=(), **attrs):
    names = " ".join(getattr(output, "name", output) for output in outputs)
    proto = model([node(op, "x", names, domain="ai.onnx.ml", **attrs), *others], ["x"], outputs)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return proto


def assert_agrees(proto, x=X):
    for ours, theirs in zip(loaded(proto).run([x]).values(), by_onnxruntime(proto, {"x": x}), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)


def trees(rng, voter, targets, low=-1):
    """Three trees of five nodes, with the leaves 1, 3 and 4, and one that is a single leaf."""
    tree_ids, ids = [*np.repeat([0, 1, 2], 5).tolist(), 3], [*range(5)] * 3 + [0]
    is_leaf = [False, True, False, True, True] * 3 + [True]
    votes = [(tree, k, t) for tree, k, leaf in zip(tree_ids, ids, is_leaf, strict=True) if leaf for t in targets]
    return {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": ids,
        "nodes_modes": ["LEAF" if leaf else MODES[rng.integers(6)] for leaf in is_leaf],
        "nodes_featureids": rng.integers(0, 3, 16).tolist(),
        "nodes_values": rng.integers(-1, 2, 16).astype(float).tolist(),
        "nodes_truenodeids": [1, 0, 3, 0, 0] * 3 + [0],
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * 3 + [0],
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 16).tolist(),
        **dict(zip([f"{voter}_treeids", f"{voter}_nodeids", f"{voter}_ids"], zip(*votes, strict=True), strict=True)),
        f"{voter}_weights": (rng.uniform(low, 1, len(votes)) / 4).tolist(),
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
def test_tree_regressor(aggregate, transform):
    attrs = trees(np.random.default_rng(list((aggregate + transform).encode())), "target", [0, 2])
    options = {"aggregate_function": aggregate, "post_transform": transform, "base_values": [0.5, 0.0, -1.0]}
    assert_agrees(ml_model("TreeEnsembleRegressor", n_targets=3, **attrs, **options))


def test_a_leaf_votes_once_for_a_single_target():
    assert_agrees(ml_model("TreeEnsembleRegressor", n_targets=1, **trees(np.random.default_rng(0), "target", [0, 0])))


@pytest.mark.parametrize(
    ("labels", "targets", "low", "attrs"),
    [
        ([4, 2], [0], 0, {}),
        ([4, 2], [0], -1, {}),
        ([4, 2], [0], -1, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
        ([4, 2, 9], [0, 1, 2], -1, {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.0]}),
    ],
)
def test_tree_classifier(labels, targets, low, attrs):
    attrs = attrs | trees(np.random.default_rng(0), "class", targets, low)
    assert_agrees(ml_model("TreeEnsembleClassifier", CLASSIFIED, classlabels_int64s=labels, **attrs))


@pytest.mark.parametrize("change", [{"nodes_truenodeids": [0] * 16}, {"nodes_falsenodeids": [9] * 16}])
def test_trees_with_a_cycle_or_a_missing_node_do_not_load(change):
    with pytest.raises(ModelError, match="not valid"):
        loaded(
            ml_model("TreeEnsembleRegressor", n_targets=1, **trees(np.random.default_rng(0), "target", [0]) | change)
        )


def test_too_few_features_are_refused():
    function = loaded(ml_model("TreeEnsembleRegressor", n_targets=1, **trees(np.random.default_rng(0), "target", [0])))
    with pytest.raises(OpError, match="a column of X for each feature"):
        function.run([X[:, :1]])


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("sizes", [[2, 3], [2, 1, 3, 2]], ids=len)
def test_svm_classifier(sizes, probabilities):
    pairs = len(sizes) * (len(sizes) - 1) // 2
    attrs = {"prob_a": (-1 - abs(normal(pairs))).tolist(), "prob_b": normal(pairs, seed=2).tolist()}
    proto = ml_model(
        "SVMClassifier",
        CLASSIFIED,
        classlabels_ints=range(len(sizes)),
        vectors_per_class=sizes,
        support_vectors=(1000 + normal(sum(sizes) * 3)).tolist(),
        coefficients=normal((len(sizes) - 1) * sum(sizes), seed=3).tolist(),
        rho=(normal(pairs, seed=4) / 4).tolist(),
        kernel_type="RBF",
        kernel_params=[0.3, 0.0, 0.0],
        **attrs if probabilities else {},
    )
    assert_agrees(proto, 1000 + normal(40, 3))


def test_one_class_svm_gives_signs():
    attrs = {"n_supports": 2, "support_vectors": normal(6).tolist(), "coefficients": [1.0, -2.0], "rho": [0.1]}
    assert_agrees(ml_model("SVMRegressor", one_class=1, kernel_params=[0.0] * 3, **attrs), normal(9, 3))


def test_probit_is_the_normal_quantile():
    p = np.float32([[1e-6], [0.3], [0.99]])
    function = loaded(ml_model("LinearRegressor", coefficients=[1.0], post_transform="PROBIT"))
    np.testing.assert_allclose(function.run([p])["y"], ndtri(p.astype(float)), 1e-6)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("Imputer", {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", {"imputed_value_floats": [7.0], "replaced_value_float": -1.0}),
        ("LabelEncoder", {"keys_floats": [1.0, np.nan, -1.0], "values_floats": [5.0, 6.0, 7.0], "default_float": 3.0}),
        ("OneHotEncoder", {"cats_int64s": [1, 0, -2]}),
        ("FeatureVectorizer", {"inputdimensions": [5]}),
        ("FeatureVectorizer", {"inputdimensions": [2]}),
    ],
)
def test_preprocessing_with_missing_values(op, attrs):
    assert_agrees(ml_model(op, version=4, **attrs))


def test_an_unknown_category_is_refused_without_zeros():
    with pytest.raises(OpError, match="one of the categories"):
        loaded(ml_model("OneHotEncoder", cats_int64s=[0, 1], zeros=0)).run([np.float32([0, 2])])


def test_text_labels_become_indices_and_a_zip_map_its_matrix(tmp_path):
    labels = {"classlabels_strings": ["pear", "äpple"]}
    others = [
        node("ZipMap", "z", "map", domain="ai.onnx.ml", **labels),
        node("Cast", "y", "label", to=TensorProto.STRING),
    ]
    attrs = {"coefficients": [1.0, 0.0, 0.0, 1.0], "intercepts": [0.0, 0.0], "post_transform": "SOFTMAX"}
    proto = ml_model("LinearClassifier", ["y", "z"], others=others, **labels, **attrs)
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    )
    del proto.graph.output[:]
    proto.graph.output.extend([value("label", object, ["n"]), helper.make_value_info("map", maps)])
    described = model_summary(read_model("fruit", "1", save(proto, tmp_path / "fruit.onnx"), False))
    assert described["labels"] == ["pear", "äpple"]
    assert [(y["dtype"], y["shape"]) for y in described["outputs"]] == [("int64", ["n"]), ("float32", [None, 2])]
    x = normal(5, 2)
    (indices, matrix), (texts, rows) = loaded(proto).run([x]).values(), by_onnxruntime(proto, {"x": x})
    assert [described["labels"][index] for index in indices] == texts.tolist()
    np.testing.assert_allclose(matrix, [[row["pear"], row["äpple"]] for row in rows], 1e-6)


def test_a_text_input_is_still_refused():
    proto = ml_model("OneHotEncoder", cats_strings=["a", "b"])
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", TensorProto.STRING, None))
    with pytest.raises(ModelError, match="STRING"):
        graph_of_model(proto, Path())
