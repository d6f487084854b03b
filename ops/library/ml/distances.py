"""Distances and kernels between each row of one matrix and each row of another."""

from typing import Literal

from ops import Draw, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from opserve.dtypes import FLOAT64


def _pairs_shape(a: Spec, b: Spec) -> Shape:
    require(b.ndim == 2, "B", f"needs B to be a matrix, but it has the shape {list(b.shape)}.")
    fits = a.ndim == 2 and a.shape[1] == b.shape[1]
    require(fits, "A", f"needs rows of {b.shape[1]} features, but A has the shape {list(a.shape)}.")
    return (a.shape[0], b.shape[0])


def _matrices(draw: Draw) -> list[object]:
    features = draw.size(1)
    return [draw.floats((draw.size(), features), -1, 1) for _ in "AB"]


def _squared_distances(a: Symbol, b: Symbol) -> Lazy:
    """By a matrix product, whose terms cancel. So it is taken in float64, and from the middle of B."""
    left: Lazy = Node("Cast", a, to=FLOAT64)
    right: Lazy = Node("Cast", b, to=FLOAT64)
    middle = Node("ReduceMean", right, [0])
    left, right = left - middle, right - middle
    lengths = Node("ReduceSumSquare", left, [1]) + Node("ReduceSumSquare", right, [1], keepdims=False)
    return Node("Cast", lengths + Node("Gemm", left, right, transB=True, alpha=-2.0), to=a.dtype)


@composite(
    "CDist(A, B) -> C",
    onnx="com.microsoft.CDist",
    shape=_pairs_shape,
    example=Sample([[0.0, 0.0]], [[3.0, 4.0], [1.0, 0.0]], metric="euclidean"),
    samples=lambda draw: Sample(*_matrices(draw), metric=draw.choice("sqeuclidean", "euclidean")),
    large=lambda draw: Sample(draw.floats((1024, 64)), draw.floats((1024, 64)), metric="euclidean"),
)
def cdist(a: Symbol, b: Symbol, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Lazy:
    """The distance from each row of A to each row of B.

    metric: Whether it is squared.
    """
    squares = Node("Abs", _squared_distances(a, b))
    return Node("Sqrt", squares) if metric == "euclidean" else squares


def _kernel_samples(draw: Draw) -> Sample:
    kernel = draw.choice("LINEAR", "POLY", "RBF", "SIGMOID")
    return Sample(*_matrices(draw), kernel=kernel, gamma=draw.number(0.1, 1), coef0=0.5, degree=draw.integer(1, 3))


@composite(
    "KernelMatrix(A, B) -> C",
    shape=_pairs_shape,
    example=Sample([[0.0, 1.0]], [[1.0, 1.0], [0.0, 3.0]], kernel="RBF", gamma=0.5),
    samples=_kernel_samples,
    large=lambda draw: Sample(draw.floats((1024, 64)), draw.floats((1024, 64)), kernel="RBF", gamma=0.01),
)
def kernel_matrix(
    a: Symbol,
    b: Symbol,
    *,
    kernel: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR",
    gamma: float = 1.0,
    coef0: float = 0.0,
    degree: float = 3.0,
) -> Lazy:
    """A support vector machine's kernel of each row a of A with each row b of B.

    kernel: a·b, (gamma a·b + coef0) to the degree, exp(−gamma ‖a − b‖²), or tanh(gamma a·b + coef0).
    gamma: The factor of the product or of the squared distance.
    coef0: What POLY and SIGMOID add to the product.
    degree: The power that POLY takes.
    """
    if kernel == "RBF":
        return Node("Exp", _squared_distances(a, b) * -gamma)
    products = Node("Gemm", a, b, transB=True)
    if kernel == "LINEAR":
        return products
    inner = products * gamma + coef0
    return Node("Tanh", inner) if kernel == "SIGMOID" else inner**degree
