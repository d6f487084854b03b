"""scikit-learn's estimators, as skl2onnx writes them by default, against onnxruntime and central differences."""

import importlib

import numpy as np
import pytest

from tests.ops.graph.building import by_onnxruntime, loaded

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]

RNG = np.random.default_rng(0)
X = (RNG.standard_normal((120, 4)) * [1, 2, 0.5, 1] + [0, 1, 0, -1]).astype(np.float32)
SCORE = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.2 * RNG.standard_normal(120)
CLASSES = np.digitize(SCORE, np.quantile(SCORE, [0.3, 0.7]))
TARGETS = {
    "two numbers": np.array([3, 7])[(SCORE > 0).astype(int)],
    "two words": np.array(["no", "yes"])[(SCORE > 0).astype(int)],
    "three words": np.array(["low", "middle", "high"])[CLASSES],
}
QUERIES = (X[:20] + 0.1 * RNG.standard_normal((20, 4))).astype(np.float32)


def case(path, **options):
    return pytest.param((path, options), id="-".join([path.rpartition(".")[2], *map(str, options.values())]))


def made(path, **options):
    module, _, name = path.rpartition(".")
    estimator = getattr(importlib.import_module(f"sklearn.{module}"), name)(**options)
    return estimator.set_params(random_state=0) if "random_state" in estimator.get_params() else estimator


def exported(*steps, y=None, x=X, **options):
    from skl2onnx import to_onnx
    from sklearn.pipeline import make_pipeline

    return to_onnx(make_pipeline(*steps).fit(x, y), x[:1], **options)


def expected(proto, x, labels):
    """onnxruntime's outputs, with maps as matrices and labels as their indices."""
    for output in by_onnxruntime(proto, {"X": x}):
        if isinstance(output, list):
            yield np.array([[row[key] for key in labels or row] for row in output], np.float32)
        else:
            yield np.vectorize(labels.index)(output) if output.dtype == object else output


def assert_agrees(proto, x=QUERIES, smooth=True):
    function = loaded(proto)
    labels, results = function.graph.labels, function.run([x])
    for ours, theirs in zip(results.values(), expected(proto, x, labels), strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-4, 2e-5, strict=True)
    name, last = [*results.items()][-1]
    direction, weights = (np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype) for y in (x, last))
    result = function.gradient([x], {name: weights}, tangents={"X": direction})
    if smooth is None:
        return
    if not smooth:
        assert not result.gradients["X"].any()
        return
    step = 2e-3
    after, before = ([*expected(proto, x + side * step * direction, labels)][-1] for side in (1, -1))
    slopes = (after - before) / (2 * step)
    # A step now and then crosses a kink, or changes a neighbour.
    assert np.isclose(result.tangents[name], slopes, 2e-2, 5e-3).mean() > 0.85
    np.testing.assert_allclose(
        (result.gradients["X"] * direction).sum(), (result.tangents[name] * weights).sum(), 1e-3, 1e-4
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "estimator",
    [
        case("linear_model.LogisticRegression"),
        case("linear_model.RidgeClassifier"),
        case("linear_model.SGDClassifier", loss="log_loss"),
        case("discriminant_analysis.LinearDiscriminantAnalysis"),
        case("naive_bayes.GaussianNB"),
        case("neural_network.MLPClassifier", activation="tanh", max_iter=30),
        case("svm.NuSVC"),
        *[case("svm.SVC", kernel=kernel) for kernel in ("linear", "poly", "rbf", "sigmoid")],
        case("svm.SVC", probability=True),
        case("calibration.CalibratedClassifierCV"),
    ],
)
def test_smooth_classifier(estimator, target):
    path, options = estimator
    assert_agrees(exported(made("preprocessing.StandardScaler"), made(path, **options), y=TARGETS[target]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "estimator",
    [
        case("tree.DecisionTreeClassifier"),
        case("ensemble.RandomForestClassifier", n_estimators=11),
        case("ensemble.ExtraTreesClassifier", n_estimators=11),
        case("ensemble.GradientBoostingClassifier", n_estimators=10),
        case("ensemble.AdaBoostClassifier", n_estimators=5),
        case("ensemble.BaggingClassifier", n_estimators=5),
        case("neighbors.KNeighborsClassifier"),
    ],
)
def test_stepped_classifier(estimator, target):
    path, options = estimator
    assert_agrees(exported(made(path, **options), y=TARGETS[target]), smooth=False)


@pytest.mark.parametrize(
    ("estimator", "smooth"),
    [
        *[
            pytest.param(*each.values, smooth, id=each.id)
            for smooth, cases in {
                True: [
                    case("linear_model.LinearRegression"),
                    case("linear_model.BayesianRidge"),
                    case("neural_network.MLPRegressor", activation="tanh", max_iter=30),
                    case("svm.SVR"),
                    case("svm.LinearSVR"),
                    case("svm.OneClassSVM"),
                    case("cluster.KMeans", n_clusters=3),
                    case("mixture.GaussianMixture", n_components=2),
                    case("decomposition.PCA", n_components=2),
                    case("preprocessing.MinMaxScaler"),
                    case("preprocessing.RobustScaler"),
                    case("preprocessing.PolynomialFeatures"),
                    case("preprocessing.PowerTransformer"),
                    *[case("preprocessing.Normalizer", norm=norm) for norm in ("l1", "l2", "max")],
                    case("feature_selection.VarianceThreshold", threshold=0.5),
                    case("neighbors.KNeighborsRegressor", weights="distance"),
                ],
                False: [
                    case("tree.DecisionTreeRegressor"),
                    case("ensemble.RandomForestRegressor", n_estimators=10),
                    case("ensemble.GradientBoostingRegressor", n_estimators=10),
                    case("ensemble.AdaBoostRegressor", n_estimators=5),
                    case("preprocessing.Binarizer"),
                    case("preprocessing.KBinsDiscretizer", encode="onehot-dense"),
                ],
            }.items()
            for each in cases
        ]
    ],
)
def test_regressor_or_transformer(estimator, smooth):
    path, options = estimator
    assert_agrees(exported(made(path, **options), y=SCORE), smooth=smooth)


@pytest.mark.parametrize("target", TARGETS)
def test_linear_svc(target):
    from skl2onnx import to_onnx

    assert_agrees(to_onnx(made("svm.LinearSVC").fit(X, TARGETS[target]), X[:1]))


def test_isolation_forest():
    forest = made("ensemble.IsolationForest", n_estimators=5)
    assert_agrees(exported(forest, target_opset={"": 17, "ai.onnx.ml": 3}), smooth=False)


@pytest.mark.parametrize("options", [None, {"optim": "cdist"}], ids=["scan", "cdist"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gaussian_process(dtype, options):
    process = made("gaussian_process.GaussianProcessRegressor", alpha=1.0)
    proto = exported(process, x=X.astype(dtype), y=SCORE, options=options and {id(process): options})
    assert_agrees(proto, QUERIES.astype(dtype))


def test_table_with_categories_and_missing_values():
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    table = np.column_stack([np.where(X[:, :2] > 1.5, np.nan, X[:, :2]), CLASSES, CLASSES % 2 * 5]).astype(np.float32)
    columns = make_column_transformer(
        (make_pipeline(made("impute.SimpleImputer"), made("preprocessing.StandardScaler")), [0, 1]),
        (made("preprocessing.OneHotEncoder", handle_unknown="ignore"), [2]),
        (made("preprocessing.OrdinalEncoder"), [3]),
    )
    proto = exported(columns, made("linear_model.LogisticRegression"), x=table, y=TARGETS["two words"])
    assert_agrees(proto, table, smooth=None)
    function = loaded(proto)
    gradient = function.gradient([table], {"output_probability": np.float32([[0, 1]] * 120)}).gradients["X"]
    np.testing.assert_array_equal(gradient != 0, ~np.isnan(table) & [True, True, False, False])
