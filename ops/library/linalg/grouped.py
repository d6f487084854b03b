"""Rows multiplied by the matrices that they choose, as in a mixture of experts. No matrix is ever repeated."""

from collections.abc import Iterator

import numpy as np

from ops import (
    GO,
    Array,
    Batching,
    Draw,
    Expression,
    Forward,
    Gradients,
    I,
    Lane,
    Lazy,
    Node,
    Sample,
    Shape,
    Spec,
    Symbol,
    checkpoint,
    composite,
    require,
)
from ops.core.batching import Stack
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.linalg.multiplying import multiply, product_work


def _members(groups: Array, count: int) -> Iterator[tuple[int, Array]]:
    """Each group that is chosen, with the rows that choose it."""
    in_range = not groups.size or (groups.min() >= 0 and groups.max() < count)
    require(in_range, "group_indices", f"needs group_indices from 0 to {count - 1}.", "index_out_of_range")
    order = np.argsort(groups, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if groups.size else ():
        checkpoint()
        yield int(groups[rows[0]]), rows


def _products(x: Array, w: Array, groups: Array) -> Array:
    y = np.empty((len(x), w.shape[2]), x.dtype)
    for group, rows in _members(groups, len(w)):
        y[rows] = multiply(x[rows], w[group])
    return y


def _outer_products(x: Array, y: Array, groups: Array, *, count: int) -> Array:
    w = np.zeros((count, x.shape[1], y.shape[1]), x.dtype)
    for group, rows in _members(groups, count):
        w[group] = multiply(x[rows].T, y[rows])
    return w


def _slopes(x: Expression, w: Expression, y: Expression, count: int) -> list[Expression]:
    """The gradients of Σ y · products(x, w) in x, w and y."""
    transposed = Node("Transpose", w, perm=[0, 2, 1])
    return [Node(_PRODUCTS, y, transposed, I(2)), Node(_OUTER, x, y, I(2), count=count), Node(_PRODUCTS, x, w, I(2))]


def _outer_gradient(call: Forward) -> Gradients:
    return _slopes(I(0), GO(0), I(1), call.attrs["count"])[::2]


def _side_by_side(call: Stack, position: int) -> Expression:
    """A stacked input, with the stack folded into its last axis."""
    *leading, last = call.inputs[position].shape
    moved = Node("Transpose", I(position), perm=[*range(1, len(leading) + 1), 0, len(leading) + 1])
    return reshaped(moved, (*leading, call.count * last))


def _products_stack(call: Stack) -> Lazy | None:
    (rows, depth), columns = call.inputs[0].shape, call.outputs[0].shape[1]
    if call.only([1]):
        (y,) = call.again({1: _side_by_side(call, 1)})
        return Node("Transpose", reshaped(y, (rows, call.count, columns)), perm=[1, 0, 2])
    if call.stacked[1]:
        return None
    total = call.count * rows
    return call.again({0: reshaped(call.whole(0), (total, depth)), 2: reshaped(call.whole(2), (total,))})[0]


def _outer_stack(call: Stack) -> Lazy | None:
    for position in (0, 1):
        if call.only([position]):
            (w,), shape = call.again({position: _side_by_side(call, position)}), list(call.outputs[0].shape)
            shape.insert(axis := position + 1, call.count)
            return Node("Transpose", reshaped(w, tuple(shape)), perm=[axis, *(k for k in range(4) if k != axis)])
    return None


def _work(x: Spec, count: int, columns: int) -> int:
    used = max(min(x.shape[0], count), 1)
    return product_work(x.dtype, used, -(-x.shape[0] // used), x.shape[1], columns) + 500_000 * used


_PRODUCTS = unlisted(
    "GroupedMatMul(X, W, group_indices: Tind) -> Y",
    _products,
    shape=lambda x, w, groups: (x.shape[0], w.shape[2]),
    flops=lambda x, w, groups: 2 * x.size * w.shape[2],
    work=lambda x, w, groups: _work(x, w.shape[0], w.shape[2]),
    bilinear=(0, 1),
    gradient=lambda call: _slopes(I(0), I(1), GO(0), call.inputs[1].shape[0])[:2],
    batch=Batching(_products_stack, lambda site: [Lane([0, None, 0], [0])]),
)
_OUTER = unlisted(
    "GroupedOuterProduct(X, Y, group_indices: Tind) -> W",
    _outer_products,
    shape=lambda x, y, groups, *, count: (count, x.shape[1], y.shape[1]),
    flops=lambda x, y, groups: 2 * x.size * y.shape[1],
    work=lambda x, y, groups, *, count: _work(x, count, y.shape[1]),
    bilinear=(0, 1),
    gradient=_outer_gradient,
    batch=Batching(_outer_stack),
)


def _shape(x: Spec, w: Spec, groups: Spec, bias: Spec | None, *, transB: int) -> Shape:
    for name, given, rank in (("input", x, 2), ("weights", w, 3), ("group_indices", groups, 2)):
        require(
            given.ndim == rank, name, f"needs {name} to have {rank} axes, but it has the shape {list(given.shape)}."
        )
    depth, columns = w.shape[:0:-1] if transB else w.shape[1:]
    require(depth == x.shape[1], "weights", f"cannot multiply rows of {x.shape[1]} by matrices that take {depth}.")
    require_shape(groups, (x.shape[0], groups.shape[1]), "group_indices")
    if bias is not None:
        require_shape(bias, (w.shape[0], columns), "bias")
    return (*groups.shape, columns)


def _samples(draw: Draw) -> Sample:
    (rows, depth, columns, choices), count, flipped = draw.shape(4, 4), draw.integer(1, 3), draw.flag()
    w, groups = draw.floats((count, depth, columns)), draw.integers((rows, choices), 0, count - 1)
    bias = draw.choice(None, draw.floats((count, columns)))
    return Sample(draw.floats((rows, depth)), w.mT if flipped else w, groups, bias, transB=int(flipped))


@composite(
    "GroupedMatMul(input, weights, group_indices: Tind, bias?) -> output",
    onnx=True,
    shape=_shape,
    params=["weights", "bias"],
    example=Sample([[1.0, 2.0]], [[[1.0], [1.0]], [[10.0], [0.0]]], [[1, 0]]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((512, 512)), draw.floats((8, 512, 512)), draw.integers((512, 2), 0, 7)),
)
def grouped_matmul(x: Symbol, w: Symbol, groups: Symbol, bias: Symbol | None, *, transB: int = 0) -> Expression:
    """output[m, i] = input[m] · weights[group_indices[m, i]].

    input: The rows, as (M, K).
    weights: One matrix for each group, as (G, K, N).
    group_indices: The groups that each row chooses, as (M, S).
    bias: A row to add for each group, as (G, N).
    output: The products, as (M, S, N).
    transB: If not 0, weights is (G, N, K).
    """
    (rows, choices), depth = groups.shape, x.shape[1]
    repeated = reshaped(Node("Expand", reshaped(x, (rows, 1, depth)), (rows, choices, depth)), (groups.size, depth))
    matrices = Node("Transpose", w, perm=[0, 2, 1]) if transB else w
    products = Node(_PRODUCTS, repeated, matrices, reshaped(groups, (groups.size,)))
    y = reshaped(products, (rows, choices, w.shape[1 if transB else 2]))
    return y if bias is None else y + Node("Gather", bias, groups)
