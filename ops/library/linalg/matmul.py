"""MatMul, with a gradient op for each operand."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ops import Array, Draw, DType, Ints, Sample, Shape, Spec, op, require
from ops.core.batching import Batching, Lane, Site, Stack
from ops.core.gradient import GO, Expression, Forward, Gradients, I, Lazy, Node
from ops.core.methods import Method, Setting
from ops.core.spec import broadcast_shape, require_shape
from ops.library.linalg.multiplying import multiply, multiply_into_shape, product_scratch, product_work
from ops.library.linalg.panels import by_panels
from ops.library.linalg.stacking import Matrices, product_lanes, stacked_product
from ops.runtime.acts import made
from opserve.dtypes import FLOATS, WIDE_INTEGERS

_TINY = 1 << 15


class Product(NamedTuple):
    """The shapes of a product with any vector made a matrix, and the shape that the caller sees."""

    a: Shape
    b: Shape
    y: Shape
    result: Shape

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y) * self.a[-1]

    def work(self, dtype: DType) -> int:
        if math.prod(self.b[:-2]) == 1:
            return product_work(dtype, 1, math.prod(self.a[:-1]), *self.b[-2:])
        return product_work(dtype, math.prod(self.y[:-2]), self.a[-2], *self.b[-2:])


@functools.lru_cache(maxsize=256)
def product_of(a: Shape, b: Shape) -> Product:
    require(a, "A", "needs A to have at least one axis.")
    require(b, "B", "needs B to have at least one axis.")
    left, right = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
    if left[-1] != right[-2]:
        require(False, "B", f"cannot multiply the shapes {list(a)} and {list(b)}: {left[-1]} is not {right[-2]}.")
    batch = broadcast_shape(left[:-2], right[:-2], "B")
    return Product(left, right, (*batch, left[-2], right[-1]), batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ()))


def _samples(draw: Draw) -> Sample:
    batch, depth = draw.shape(0, 2), draw.size()
    a, b = (*draw.broadcastable(batch), draw.size(), depth), (*draw.broadcastable(batch), depth, draw.size())
    return Sample(draw.floats(draw.choice(a, a, a, (depth,))), draw.floats(draw.choice(b, b, b[-2:], (depth,))))


def _slopes(shapes: tuple[Shape, Shape], a: Expression, b: Expression, dy: Expression) -> list[Expression]:
    """The gradients of Σ dY · (A B) in A, B and dY. Each op here computes one, and its gradients are the other two."""
    return [
        Node("MatMulGradientA", dy, b, shape=shapes[0]),
        Node("MatMulGradientB", a, dy, shape=shapes[1]),
        Node("MatMul", a, b),
    ]


def _gradient(call: Forward) -> Gradients:
    return _slopes((call.inputs[0].shape, call.inputs[1].shape), I(0), I(1), GO(0))[:2]


def _gradient_of_da(call: Forward) -> Gradients:
    _, db, d_dy = _slopes((call.attrs["shape"], call.inputs[1].shape), GO(0), I(1), I(0))
    return [d_dy, db]


def _gradient_of_db(call: Forward) -> Gradients:
    da, _, d_dy = _slopes((call.inputs[0].shape, call.attrs["shape"]), I(0), GO(0), I(1))
    return [da, d_dy]


def _stack(call: Stack) -> Lazy:
    product = product_of(call.inputs[0].shape, call.inputs[1].shape)
    return stacked_product(Matrices.of(call, 0, product.a), Matrices.of(call, 1, product.b))


def _stack_of_da(call: Stack) -> Lazy:
    product = product_of(call.attrs["shape"], call.inputs[1].shape)
    dy, b = Matrices.of(call, 0, product.y), Matrices.of(call, 1, product.b)
    if math.prod(product.a[:-2]) == math.prod(product.y[:-2]):
        return stacked_product(dy, b.transposed())
    rank = len(product.y)
    return Node(call.op, dy.whole(call.count), b.padded(rank), shape=_padded(call.count, product.a, rank))


def _stack_of_db(call: Stack) -> Lazy:
    product = product_of(call.inputs[0].shape, call.attrs["shape"])
    a, dy = Matrices.of(call, 0, product.a), Matrices.of(call, 1, product.y)
    if math.prod(product.b[:-2]) == math.prod(product.y[:-2]):
        return stacked_product(a.transposed(), dy)
    rank = len(product.y)
    return Node(call.op, a.padded(rank), dy.whole(call.count), shape=_padded(call.count, product.b, rank))


def _padded(count: int, shape: Shape, rank: int) -> Shape:
    return (count, *[1] * (rank - len(shape)), *shape)


def _lanes_of_gradient(call: Site, operand: int) -> list[Lane]:
    """Those of the product, in which dY stands where the operand did, and the operand is the result."""
    shapes = [call.inputs[0].shape, call.inputs[1].shape]
    dy, shapes[operand] = shapes[operand], call.attrs["shape"]
    return [
        Lane([outputs[0] if k == operand else inputs[k] for k in (0, 1)], [inputs[operand]])
        for inputs, outputs in product_lanes(shapes[0], shapes[1], dy)
    ]


def _method(setting: Setting, a: Spec, b: Spec, *, transposed: bool = False) -> Method | None:
    if product := by_panels(a, b, setting.stored.get(1), transposed):
        return Method("panels", product, 4 * a.size // a.shape[-1] * max(b.shape), replays=True)
    # For small matrices, the checks that choose a way take longer than the product.
    if (
        a.ndim > 1
        and a.shape[:-2] == b.shape[:-2]
        and a.dtype in FLOATS
        and a.shape[-2] * math.prod(b.shape[-2:]) <= _TINY
    ):
        kernel = (lambda a, b: made(np.matmul, a, b.mT)) if transposed else functools.partial(made, np.matmul)
        return Method("one call", kernel, replays=True) if b.ndim > 1 else None
    return None


@op(
    "MatMul(A, B) -> Y",
    types={"T": FLOATS | WIDE_INTEGERS},
    onnx=True,
    shape=lambda a, b: product_of(a.shape, b.shape).result,
    flops=lambda a, b: product_of(a.shape, b.shape).flops,
    work=lambda a, b: product_of(a.shape, b.shape).work(a.dtype),
    scratch=product_scratch,
    bilinear=(0, 1),
    replays=True,
    method=lambda setting, a, b: _method(setting, a, b),
    gradient=_gradient,
    batch=Batching(
        _stack, lambda call: product_lanes(call.inputs[0].shape, call.inputs[1].shape, call.outputs[0].shape)
    ),
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [[1.0], [10.0]]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((2, 256, 384)), draw.floats((384, 1536))),
)
def matmul(a: Array, b: Array) -> Array:
    """The matrix product over the last two axes. The axes before them broadcast.

    A: Matrices of shape [..., M, K], or a vector of length K.
    B: Matrices of shape [..., K, N], or a vector of length K.
    Y: The products, of shape [..., M, N], without the M or N that a vector lacks.
    """
    product = product_of(a.shape, b.shape)
    return multiply(a.reshape(product.a), b.reshape(product.b)).reshape(product.result)


def _checked(a: Shape, b: Shape, dy: Spec) -> Product:
    require(min((*a, *b), default=0) >= 0, "shape", "needs a shape without negative sizes.")
    product = product_of(a, b)
    require_shape(dy, product.result, "dY")
    return product


@op(
    "MatMulGradientA(dY, B) -> dA",
    shape=lambda dy, b, *, shape: _checked(shape, b.shape, dy) and shape,
    flops=lambda dy, b, *, shape: product_of(shape, b.shape).flops,
    work=lambda dy, b, *, shape: product_of(shape, b.shape).work(b.dtype),
    scratch=product_scratch,
    bilinear=(0, 1),
    replays=True,
    method=lambda setting, dy, b, *, shape: (
        _method(setting, dy, b, transposed=True) if dy.shape[:-1] == shape[:-1] and b.ndim > 1 else None
    ),
    gradient=_gradient_of_da,
    batch=Batching(_stack_of_da, lambda call: _lanes_of_gradient(call, 0)),
    gradient_of="MatMul",
)
def matmul_gradient_a(dy: Array, b: Array, *, shape: Ints) -> Array:
    """dY · Bᵀ, summed over the axes along which A was broadcast.

    shape: The shape of A.
    """
    product = product_of(shape, b.shape)
    return multiply_into_shape(dy.reshape(product.y), b.reshape(product.b).mT, product.a).reshape(shape)


@op(
    "MatMulGradientB(A, dY) -> dB",
    shape=lambda a, dy, *, shape: _checked(a.shape, shape, dy) and shape,
    flops=lambda a, dy, *, shape: product_of(a.shape, shape).flops,
    work=lambda a, dy, *, shape: product_of(a.shape, shape).work(a.dtype),
    scratch=product_scratch,
    bilinear=(0, 1),
    replays=True,
    gradient=_gradient_of_db,
    batch=Batching(_stack_of_db, lambda call: _lanes_of_gradient(call, 1)),
    gradient_of="MatMul",
)
def matmul_gradient_b(a: Array, dy: Array, *, shape: Ints) -> Array:
    """Aᵀ · dY, summed over the axes along which B was broadcast.

    shape: The shape of B.
    """
    product = product_of(a.shape, shape)
    return multiply_into_shape(a.reshape(product.a).mT, dy.reshape(product.y), product.b).reshape(shape)
