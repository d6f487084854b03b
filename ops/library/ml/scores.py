"""From a model's raw scores to probabilities."""

import math
from typing import Literal

import numpy as np

from ops import GO, Array, Draw, Lazy, Node, O, Sample, Shape, Spec, Symbol, checkpoint, composite, folding, require
from ops.core.declare import unlisted, unlisted_pointwise
from ops.core.gradient import reshaped
from ops.library.ml.features import LARGE_TABLE
from opserve.dtypes import FLOAT64

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def _probit(p: Array, *, out: Array) -> None:
    from scipy.special import ndtri  # Here, since SciPy is slow to load.

    out[...] = ndtri(p)


_PROBIT = unlisted_pointwise(
    "Probit(X) -> Y", _probit, gradient=GO(0) * (math.sqrt(2 * math.pi) * Node("Exp", O(0) * O(0) / 2.0))
)


def _score_shape(x: Spec) -> Shape:
    require(x.ndim > 0, "X", "needs X to have at least one axis.")
    return x.shape


def _score_samples(draw: Draw) -> Sample:
    mode = draw.choice("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
    return Sample(draw.floats(draw.shape(1, 2), 0.1, 0.9), mode=mode)


@composite(
    "ScoreTransform(X) -> Y",
    shape=_score_shape,
    example=Sample([[1.0, 0.0, 2.0]], mode="SOFTMAX_ZERO"),
    samples=_score_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TABLE), mode="SOFTMAX"),
)
def score_transform(x: Symbol, *, mode: Transform) -> Lazy:
    """The `post_transform` of ONNX's classifiers and regressors, along the last axis.

    mode: SOFTMAX_ZERO is a softmax in which scores within 1e-7 of 0 take no part and give 0. PROBIT is the quantile
        of the standard normal distribution.
    """
    if mode == "SOFTMAX_ZERO":
        absent = Node("Abs", x) <= 1e-7
        return Node("Where", absent, 0.0, Node("Softmax", Node("Where", absent, -math.inf, x)))
    return {"NONE": x, "SOFTMAX": Node("Softmax", x), "LOGISTIC": Node("Sigmoid", x), "PROBIT": Node(_PROBIT, x)}[mode]


# The minimum of pᵀQp over distributions p is sought a class at a time, and only as closely as libsvm seeks it: the
# exact one would differ from scikit-learn's probabilities in the third digit.
_TOLERANCE = 0.005


def _rounds(count: int) -> int:
    """More than libsvm takes on random probabilities, even extreme ones: 2 for two classes, and at most 6."""
    return min(2 * count - 1, 8)


def _settled(q: Array) -> Array:
    count = q.shape[1]
    p = np.full(q.shape[:2], 1 / count)
    for _ in range(_rounds(count)):
        slopes = np.matvec(q, p)
        is_open = np.abs(slopes - np.vecdot(slopes, p)[:, None]).max(1) >= _TOLERANCE / count
        if not is_open.any():
            break
        for k in range(count):
            checkpoint()
            step = np.where(is_open, (np.vecdot(slopes, p) - slopes[:, k]) / q[:, k, k], 0)[:, None]
            p[:, k : k + 1] += step
            p, slopes = p / (1 + step), (slopes + step * q[:, k]) / (1 + step)
    return np.where(np.isnan(q.sum((1, 2)))[:, None], np.nan, p)


def _settled_in_ops(q: Symbol) -> Lazy:
    rows, count, _ = q.shape
    p: Lazy = Node("Expand", np.array(1 / count), (rows, count))
    slopes: Lazy = Node("ReduceMean", q, [2], keepdims=False)
    classes = Node("Range", 0.0, float(count), 1.0)
    for _ in range(_rounds(count)):
        spread = Node("Abs", slopes - Node("ReduceSum", slopes * p, [1]))
        is_open = Node("ReduceMax", spread, [1]) >= _TOLERANCE / count
        for k in range(count):
            row = Node("Gather", q, k, axis=1)
            gap = Node("ReduceSum", slopes * p, [1]) - Node("Gather", slopes, [k], axis=1)
            step = Node("Where", is_open, gap / Node("Gather", row, [k], axis=1), 0.0)
            p = Node("Where", Node("Equal", classes, float(k)), p + step, p) / (1.0 + step)
            slopes = (slopes + step * row) / (1.0 + step)
    return p


_SETTLED = unlisted(
    "Coupling(Q: float64) -> P: float64",
    _settled,
    shape=lambda q: q.shape[:2],
    decomposition=_settled_in_ops,
    batch=folding("Q"),
    work=lambda q: _rounds(q.shape[1]) * (500 * q.size + 500_000 * q.shape[1]),
    scratch=lambda q: q.size + 8 * q.nbytes // q.shape[1],
)


def _coupled_shape(wins: Spec) -> Shape:
    fits = wins.ndim == 3 and wins.shape[1] == wins.shape[2] > 1
    require(fits, "X", f"needs X to be [N, K, K] with two classes or more, but it has the shape {list(wins.shape)}.")
    return wins.shape[:2]


def _coupling_samples(draw: Draw) -> Sample:
    count = draw.choice(2, 2, 2, 3)
    return Sample(draw.floats((2, count, count), 0.1, 0.9))


@composite(
    "PairwiseCoupling(X) -> Y",
    shape=_coupled_shape,
    example=[[[0.0, 0.75], [0.25, 0.0]]],
    samples=_coupling_samples,
    large=lambda draw: Sample(draw.floats((4096, 4, 4), 0.1, 0.9)),
)
def pairwise_coupling(wins: Symbol) -> Lazy:
    """The probabilities of classes from those within each pair of them, as a support vector classifier finds them.

    X: [N, K, K]. Above the diagonal, X[n, i, j] is the probability of class i if it is i or j. The rest is not read.
    Y: [N, K].
    """
    rows, count, _ = wins.shape
    clipped = Node("Clip", Node("Cast", wins, to=FLOAT64), 1e-7, 1 - 1e-7)
    r = Node("Trilu", clipped, 1) + Node("Transpose", Node("Trilu", 1.0 - clipped, 1), perm=[0, 2, 1])
    diagonal = reshaped(Node("ReduceSumSquare", r, [1]), (rows, count, 1))
    identity = Node("EyeLike", Node("Expand", np.array(0.0), (count, count)))
    return Node(_SETTLED, diagonal * identity - r * Node("Transpose", r, perm=[0, 2, 1]))
