"""A matrix product plus a bias: ONNX's Gemm and Caffe2's FC."""

import math

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, Tensor, composite, op, require
from ops.core.batching import Batching, Lane, Site, Stack, broadcast_lane
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node, Symbol, reshaped
from ops.core.methods import Method, Setting
from ops.core.spec import checked_axis, require_broadcasts_to, require_shape
from ops.formula import fused
from ops.library.adjoints import alike
from ops.library.linalg.matmul import Product, product_of
from ops.library.linalg.multiplying import multiply, product_scratch, product_work
from ops.library.linalg.panels import by_panels
from ops.library.linalg.stacking import Matrices, stacked_product
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, WIDE_INTEGERS

_add = fused(np.add)


def _swapped(shape: Shape, swap: bool) -> Shape:
    return shape[:-2] + shape[-2:][::-1] if swap else shape


def _gemm_product(a: Spec, b: Spec, c: Spec | None, *, transA: bool, transB: bool, **_: float) -> Product:
    require(b.ndim == 2, "B", f"needs B to be a matrix, but it has rank {b.ndim}.")
    product = product_of(_swapped(a.shape, transA), _swapped(b.shape, transB))
    if c is not None:
        require_broadcasts_to(c.shape, product.result, "C")
    return product


def _gemm_scratch(a: Spec, b: Spec, c: Spec | None, **attrs: bool) -> int:
    itemsize = a.dtype.itemsize if a.dtype in FLOATS else 32
    return product_scratch(a, b) + math.prod(_gemm_product(a, b, c, **attrs).y) * itemsize


def _finite_for_integers(a: Spec, *_: Spec | None, alpha: float, beta: float) -> None:
    for name, factor in (("alpha", alpha), ("beta", beta)):
        require(a.dtype in FLOATS or math.isfinite(factor), name, f"needs a finite {name} for integers.")


def _gemm_gradient(forward: Forward) -> Gradients:
    a = forward.inputs[0]
    alpha, beta, swap_a, swap_b = (forward.attrs[name] for name in ("alpha", "beta", "transA", "transB"))
    if swap_a and a.ndim > 1:
        swap = [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]
        da = Node("Transpose", Node("Gemm", GO(0), I(1), alpha=alpha, transB=not swap_b), perm=swap)
        rows: Node | None = Node("Transpose", I(0), perm=swap)
    else:
        da, rows = Node("Gemm", GO(0), I(1), alpha=alpha, transB=not swap_b), None
    db = Node("GemmGradientB", rows or I(0), GO(0))
    return [da, db, GO(0) if beta == 1 else Node("Mul", GO(0), beta) if beta else None]


def _gemm_stack(call: Stack) -> Lazy | list[Lazy] | None:
    (a, b, c), attrs = call.inputs, call.attrs
    if call.only([0]):
        return call.again(transA=attrs["transA"] and a.ndim > 1)
    if a.dtype not in (FLOAT32, FLOAT64):
        return None  # Separate steps would each round.
    left = (
        Matrices.of(call, 0, a.shape).transposed(attrs["transA"]) if a.ndim > 1 else Matrices.of(call, 0, (1, a.size))
    )
    right, result = Matrices.of(call, 1, b.shape).transposed(attrs["transB"]), call.outputs[0]
    y: Lazy
    if left.stack or right.stack:
        y = reshaped(stacked_product(left, right), (call.count, *result.shape))
    else:
        y = Node("Gemm", I(0), I(1), transA=attrs["transA"], transB=attrs["transB"])
    y = _scaled(y, attrs["alpha"])
    if c is not None and attrs["beta"]:
        y = y + _scaled(call.aligned(2, result.ndim), attrs["beta"])
    return Node("Expand", y, (call.count, *result.shape))


def _scaled(x: Lazy, factor: float) -> Lazy:
    return x if factor == 1 else x * factor


def _gemm_lanes(call: Site) -> list[Lane]:
    (a, b, c), result = call.inputs, call.outputs[0].shape
    rows = _swapped(tuple(range(a.ndim)), call.attrs["transA"])[:-1]
    operands = [*[(axis, None) for axis in rows], (None, _swapped(tuple(range(b.ndim)), call.attrs["transB"])[1])]
    bias = [None if c is None else c.shape]
    return [Lane([*pair, *broadcast_lane(axis, bias, result)], [axis]) for axis, pair in enumerate(operands)]


def _gemm_samples(draw: Draw) -> Sample:
    rows, depth, columns, swap_a, swap_b = draw.shape(0, 3), draw.size(), draw.size(), draw.flag(), draw.flag()
    return Sample(
        draw.floats(_swapped((*rows, depth), swap_a)),
        draw.floats(_swapped((depth, columns), swap_b)),
        draw.choice(None, *[draw.floats(draw.broadcastable((*rows, columns)))] * 3),
        alpha=draw.choice(1.0, 2.0, draw.number()),
        beta=draw.choice(1.0, 0.0, draw.number()),
        transA=swap_a,
        transB=swap_b,
    )


def _times(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    if x.dtype.kind != "f" and factor.is_integer():
        return np.asarray(x * np.array(int(factor) % 2**64, np.uint64).astype(x.dtype))
    return np.asarray(x * factor)


def _gemm_method(
    setting: Setting, a: Spec, b: Spec, c: Spec | None, *, alpha: float, beta: float, transA: bool, transB: bool
) -> Method | None:
    """A layer of a network: the plain product, and a bias that the next loop adds."""
    is_layer = c is None or (beta == 1 and c.shape == (b.shape[not transB],))
    if not is_layer or alpha != 1 or transA or a.ndim != 2 or a.dtype not in (FLOAT32, FLOAT64):
        return None
    if product := by_panels(a, b, setting.stored.get(1), transB):
        return Method("panels", lambda a, b, _: product(a, b), 4 * a.shape[0] * max(b.shape), bias=2, replays=True)
    return Method("whole", lambda a, b, _: multiply(a, b.T if transB else b), bias=2, replays=True)


@op(
    "Gemm(A, B, C?) -> Y",
    types={"T": FLOATS | WIDE_INTEGERS},
    onnx=True,
    shape=lambda *inputs, **attrs: _gemm_product(*inputs, **attrs).result,
    validate=_finite_for_integers,
    flops=lambda a, b, c, **attrs: (p := _gemm_product(a, b, c, **attrs)).flops + (c is not None) * math.prod(p.y),
    work=lambda a, b, c, **attrs: _gemm_product(a, b, c, **attrs).work(a.dtype),
    scratch=_gemm_scratch,
    bilinear=(0, 1),
    replays=True,
    method=_gemm_method,
    gradient=_gemm_gradient,
    batch=Batching(_gemm_stack, _gemm_lanes),
    example=Sample([[1.0, 2.0]], [[1.0, 0.0], [3.0, 4.0]], [10.0, 20.0], transB=True),
    samples=_gemm_samples,
    large=lambda draw: Sample(draw.floats((512, 384)), draw.floats((1536, 384)), draw.floats((1536,)), transB=True),
)
def gemm(
    a: Array,
    b: Array,
    c: Array | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Array:
    """alpha · A · B + beta · C, where A and B may be transposed first.

    Integers are exact, and wrap, if alpha and beta are whole. Otherwise the result is rounded towards 0.

    A: Rows of length K, in a tensor of shape [..., K] once transposed.
    B: A matrix of shape [K, N] once transposed.
    C: A term that broadcasts to the result.
    Y: The result, of shape [..., N].
    alpha: The factor of the product.
    beta: The factor of C. At 0, C is not read, so a NaN in it does no harm.
    transA: Whether to swap the last two axes of A, if it has two.
    transB: Whether to transpose B.
    """
    b = b.T if transB else b
    y = _times(multiply(a.mT if transA else a, b) if a.ndim > 1 else multiply(a[None], b)[0], alpha)
    if c is None or beta == 0:
        return y
    term = _times(c, beta)
    return _add(y, term, out=y) if y.dtype == term.dtype else np.asarray(y + term)


def _weights_shape(a: Spec, dy: Spec, *, transB: bool) -> Shape:
    require(a.ndim, "A", "needs A to have at least one axis.")
    require_shape(dy, a.shape[:-1] + (dy.shape[-1:] or (1,)), "dY")
    return _swapped((a.shape[-1], dy.shape[-1]), transB)


def _split(tensor: Tensor | Symbol, axis: int) -> tuple[int, int]:
    """The shape of the matrix whose columns begin at `axis`."""
    return math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis:])


def _weights_stack(call: Stack) -> Lazy:
    a, dy = (Matrices.of(call, k, _split(call.inputs[k], -1)) for k in (0, 1))
    left, right = (dy, a) if call.attrs["transB"] else (a, dy)
    return _scaled(stacked_product(left.transposed(), right), call.attrs["alpha"])


@op(
    "GemmGradientB(A, dY) -> dB",
    shape=_weights_shape,
    flops=lambda a, dy: 2 * a.size * dy.shape[-1],
    work=lambda a, dy: product_work(a.dtype, 1, a.shape[-1], *_split(dy, -1)),
    gradient=lambda call: [
        alike(call, "Gemm", I(1), GO(0), transB=not call.attrs["transB"]),
        alike(call, "Gemm", I(0), GO(0)),
    ],
    bilinear=(0, 1),
    replays=True,
    batch=Batching(_weights_stack),
    gradient_of="Gemm",
)
def gemm_gradient_b(a: Array, dy: Array, *, alpha: float = 1.0, transB: bool = False) -> Array:
    """alpha · Aᵀ · dY, summed over all the rows of A.

    A: The first operand, after any transposition.
    alpha: The factor of the product.
    transB: Whether B was transposed, so that its gradient is too.
    """
    a, dy = a.reshape(_split(a, -1)), dy.reshape(_split(dy, -1))
    return _times(multiply(dy.T, a) if transB else multiply(a.T, dy), alpha)


def _fc_sizes(x: Tensor, w: Tensor, axis: int, axis_w: int) -> tuple[int, int, int]:
    """The numbers of rows, of features in and of features out."""
    rows, depth = _split(x, checked_axis(axis, x.ndim))
    columns, expected = _split(w, checked_axis(axis_w, w.ndim, "axis_w"))
    require(depth == expected, "W", f"needs W to have rows of {depth} elements, as X has, but they have {expected}.")
    return rows, depth, columns


def _fc_shape(x: Spec, w: Spec, b: Spec, *, axis: int, axis_w: int) -> Shape:
    _, _, columns = _fc_sizes(x, w, axis, axis_w)
    require_shape(b, (columns,), "b")
    return (*x.shape[:axis], columns)


def _fc_flops(x: Spec, w: Spec, _: Spec, *, axis: int, axis_w: int) -> int:
    rows, depth, columns = _fc_sizes(x, w, axis, axis_w)
    return rows * columns * (2 * depth + 1)


def _fc_samples(draw: Draw) -> Sample:
    rows, features, columns = draw.shape(0, 2), draw.shape(1, 2), draw.shape(1, 2)
    x, w, b = draw.floats(rows + features), draw.floats(columns + features), draw.floats((math.prod(columns),))
    return Sample(x, w, b, axis=draw.choice(len(rows), -len(features)), axis_w=len(columns))


_FC_DOCS = """
    X: The input, read as a matrix of shape [M, K].
    W: The weights, read as a matrix of shape [N, K].
    axis: The first axis of X that belongs to K.
    axis_w: The first axis of W that belongs to K.
    float16_compute: Has no effect: half precision is always computed in float32.
"""
_FC_GRADIENT = Node("FCGradient", I(0), I(1), GO(0), num_outputs=3)


def _as_gemm(x: Symbol, w: Symbol, b: Symbol, *, axis: int, axis_w: int) -> Lazy:
    y = Node("Gemm", reshaped(x, _split(x, axis)), reshaped(w, _split(w, axis_w)), b, transB=True)
    return reshaped(y, (*x.shape[:axis], b.size))


@op(
    "FC(X, W, b) -> Y",
    doc=f"""A fully connected layer: X · Wᵀ + b.

    b: The bias, of length N.
    Y: The result, with the axes of X before `axis` followed by N.{_FC_DOCS}""",
    params=["W", "b"],
    shape=_fc_shape,
    flops=_fc_flops,
    work=lambda x, w, b, *, axis, axis_w: product_work(x.dtype, 1, *_fc_sizes(x, w, axis, axis_w)),
    gradient=[_FC_GRADIENT.output(2), _FC_GRADIENT.output(0), _FC_GRADIENT.output(1)],
    decomposition=_as_gemm,
    example=Sample([[1.0, 2.0]], [[1.0, 0.0], [3.0, 4.0]], [10.0, 20.0]),
    samples=_fc_samples,
    large=lambda draw: Sample(draw.floats((512, 384)), draw.floats((1536, 384)), draw.floats((1536,))),
)
def fc(x: Array, w: Array, b: Array, *, axis: int = 1, axis_w: int = 1, float16_compute: bool = False) -> Array:
    y = gemm(x.reshape(_split(x, axis)), w.reshape(_split(w, axis_w)), b, transB=True)
    return y.reshape(*x.shape[:axis], len(b))


def _fc_gradient_shapes(x: Spec, w: Spec, dy: Spec, *, axis: int, axis_w: int) -> list[Shape]:
    _, _, columns = _fc_sizes(x, w, axis, axis_w)
    require_shape(dy, (*x.shape[:axis], columns), "dY")
    return [w.shape, (columns,), x.shape]


@composite(
    "FCGradient(X, W, dY) -> dW, db, dX?",
    doc=f"""The gradients of FC's weights, bias and, if asked for, input.

    dW: The gradient with respect to W.
    db: The gradient with respect to b.{_FC_DOCS}""",
    params=["W"],
    shape=_fc_gradient_shapes,
    gradient_of="FC",
)
def fc_gradient(
    x: Symbol, w: Symbol, dy: Symbol, *, axis: int = 1, axis_w: int = 1, float16_compute: bool = False
) -> list[Lazy]:
    rows = reshaped(dy, _split(dy, -1))
    dw = Node("Gemm", rows, reshaped(x, _split(x, axis)), transA=True)
    dx = Node("Gemm", rows, reshaped(w, _split(w, axis_w)))
    return [reshaped(dw, w.shape), Node("ReduceSum", rows, [0], keepdims=False), reshaped(dx, x.shape)]
