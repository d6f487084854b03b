"""The step that every recurrent layer becomes: in each round one matrix product, and one fused loop for the gates.

It takes the matrix, the first states, and what the rounds are given, which has them along axis 0 or broadcasts to that.
It gives each state's history, which starts with the first. Its gradient is a recurrence too, so it serves every order.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops import GO, Array, Batching, Expression, Forward, I, Lane, Lazy, Node, O, Shape, Spec, Tensor
from ops.core.attributes import Unchecked
from ops.core.batching import Site, Stack
from ops.core.call import WORK_PER_CALL, WORK_PER_ELEMENT
from ops.core.gradient import reshaped
from ops.core.methods import Method, Setting
from ops.core.products import with_zero_winning
from ops.core.schema import Op, Port
from ops.formula.loop import Kernel
from ops.formula.stepping import in_rounds
from ops.library.adjoints import filled
from ops.library.linalg.multiplying import multiply_into, product_work
from ops.library.recurrent.cell import Cell, adjoint_of
from ops.runtime import blas
from ops.runtime.acts import assign, do, fresh
from ops.runtime.layout import aligned, empty, on_a_line
from ops.runtime.parallel import threads_for
from opserve.dtypes import NAMES

_WORK_BETWEEN_CHECKPOINTS = 200_000_000
# BLAS reads a panel of columns in place, and fastest while it stays in the first-level cache.
_PANEL_BYTES, _PANEL_ELEMENTS = 256, 16_384

Multiply = Callable[[Array, Array, Array], object]


def recurrence(cell: Cell, inputs: Sequence[Expression], rounds: int, backwards: bool) -> list[Lazy]:
    """The histories. `backwards`, the rounds run from the last, and a history ends with the first state."""
    node = Node(_op_for(cell), *inputs, cell=cell, rounds=rounds, backwards=backwards)
    return [node.output(k) for k in range(len(cell.results))]


def between(history: Expression, start: int, stop: int, step: int = 1) -> Lazy:
    return Node("Slice", history, [start], [stop], [0], [step])


def _blocks(x: Array, count: int) -> list[Array]:
    width = x.shape[-1] // count
    return [x[..., k * width : (k + 1) * width] for k in range(count)]


def _round_work(matrix: Tensor, first: Tensor, *_: Tensor, cell: Cell) -> int:
    product = product_work(matrix.dtype, 1, math.prod(first.shape[:-1]), *matrix.shape)
    gates = first.size // cell.operands[1].blocks * cell.kernel.steps * WORK_PER_ELEMENT // 8
    return product + gates + WORK_PER_CALL


def _run(is_kept: bool, matrix: Array, *arrays: Array, cell: Cell, rounds: int, backwards: bool) -> list[Array]:
    firsts = arrays[: len(cell.results)]
    histories = [_history(x, rounds, is_kept or k != cell.kept) for k, x in enumerate(firsts)]
    for history, first in zip(histories, firsts, strict=True):
        assign(history[-backwards], first)
    if not rounds:
        return histories
    earlier, later = (slice(1, None), slice(-1)) if backwards else (slice(-1), slice(1, None))
    before, after = [x[earlier] for x in histories], [x[later] for x in histories]
    fed = before[0].reshape(rounds, -1, len(matrix))
    product = fresh(on_a_line((fed.shape[1], matrix.shape[1]), matrix.dtype))
    operands = [product.reshape(1, *arrays[0].shape[:-1], -1), *before, *arrays[len(firsts) :]]
    blocks = [block for x, operand in zip(operands, cell.operands, strict=True) for block in _blocks(x, operand.blocks)]
    outputs = [block for x, results in zip(after, cell.results, strict=True) for block in _blocks(x, len(results))]
    order = range(rounds)[:: -1 if backwards else 1]
    count = 1 + _WORK_BETWEEN_CHECKPOINTS // _round_work(matrix, *arrays, cell=cell)
    common = (cell.kernel, tuple([blocks[k] for k in cell.read]), tuple(outputs), fed, order, count)
    do(_in_rounds, *_arranged(matrix, product), *common)
    if cell.operands[0].is_derivative:
        do(_again_if_zeros_lost, histories[0], matrix, product, *common)
    return histories


def _history(first: Array, rounds: int, is_read: bool) -> Array:
    """One that nothing reads has a single row, which each round overwrites."""
    if is_read:
        return empty((rounds + 1, *first.shape), first.dtype)
    row = empty(first.shape, first.dtype)
    return as_strided(row, (rounds + 1, *row.shape), (0, *row.strides))


def _in_rounds(
    multiply: Multiply,
    right: Array,
    out: Array,
    kernel: Kernel,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    fed: Array,
    order: range,
    between_checkpoints: int,
) -> None:
    def products(some: range) -> Iterable[object]:
        rows = fed[some.start :: some.step][: len(some)]
        return map(multiply, rows, itertools.repeat(right), itertools.repeat(out))

    in_rounds(kernel, outputs[0].shape, inputs, outputs, order, products, between_checkpoints)


def _again_if_zeros_lost(history: Array, matrix: Array, product: Array, *common: Any) -> None:
    """A zero loses in a product only to a factor that is not finite, and the NaN then shows in the history."""
    if not (matrix.all() and np.isfinite(matrix).all()) and np.isnan(history).any():
        careful = with_zero_winning(np.dot, np.dot, (0, 1), ())
        _in_rounds(lambda a, b, out: np.copyto(out, careful(a, b)), matrix, product, *common)


def _method(setting: Setting, *_: Spec, **attrs: Any) -> Method:
    is_kept = attrs["cell"].kept not in setting.unread
    kernel: Any = functools.partial(_run, is_kept, **attrs)
    return Method("rounds", kernel, replays=True)


def _arranged(matrix: Array, product: Array) -> tuple[Multiply, Array, Array]:
    """A function of some rows and the other two results, which fills `product`. The matrix is packed only once."""
    rows, (depth, columns) = len(product), matrix.shape
    width = _PANEL_BYTES // matrix.itemsize
    while width > 8 and (rows * depth * width > blas.UNPACKED or depth * width > _PANEL_ELEMENTS):
        width //= 2
    if rows == 1:  # Either order is as fast, and transposing is not.
        turned = matrix.strides[0] < matrix.strides[1]
        return np.ndarray.dot, aligned(matrix.T).T if turned else aligned(matrix), product
    multiply: Multiply = _in_any_shape
    threads = threads_for(product_work(matrix.dtype, 1, rows, depth, columns))
    if rows * matrix.size <= blas.UNPACKED:
        multiply = np.ndarray.dot
    elif width > 8 and not columns % width and blas.skips_packing() and threads == 1:
        multiply = np.matmul
        matrix, product = (x.reshape(len(x), -1, width).swapaxes(0, 1) for x in (matrix, product))
    return multiply, aligned(matrix), product


def _in_any_shape(rows: Array, matrix: Array, product: Array) -> None:
    multiply_into(product, rows, matrix)


def _gradient(call: Forward) -> list[Expression]:
    cell, rounds, backwards = (call.attrs[name] for name in ("cell", "rounds", "backwards"))
    count, (depth, width), batch = len(cell.results), call.inputs[0].shape, call.inputs[1].shape[:-1]
    wanted = tuple(k for k in call.wanted or () if k > count)
    adjoint = adjoint_of(cell, tuple(call.flowing), wanted)

    def before(history: Lazy) -> Lazy:
        return between(history, backwards + 0, backwards + rounds)

    def after(history: Lazy) -> Lazy:
        return between(history, 1 - backwards, 1 - backwards + rounds)

    def first(history: Lazy) -> Lazy:
        return Node("Gather", history, rounds * backwards)

    fed = before(O(0))
    product = fed @ I(0) if cell.kept is None else after(O(cell.kept))
    operands = [product, fed, *(before(O(k)) for k in range(1, count)), *map(I, range(count + 1, len(call.inputs)))]
    given = [operands[k] if role == "operand" else after(GO(k)) for role, k in adjoint.given]
    size, transposed = depth // cell.operands[1].blocks, Node("Transpose", I(0))
    zeros = [filled(Spec(call.inputs[0].dtype, (*batch, size * len(x))), 0) for x in adjoint.cell.results]
    histories = recurrence(adjoint.cell, [transposed, *zeros, *given], rounds, not backwards)
    found = {k: histories[state] for k, state in adjoint.states.items()}

    rows = rounds * math.prod(batch)
    gradients: list[Expression] = [None] * len(call.inputs)
    gradients[0] = Node("Gemm", reshaped(fed, (rows, depth)), reshaped(before(found[0]), (rows, width)), transA=True)
    for k in range(count):
        parts: list[Lazy] = [first(found[0]) @ transposed] if k == 0 else []
        parts += [first(x) for x in (found.get(k + 1), GO(k) if call.flowing[k] else None) if x is not None]
        gradients[k + 1] = sum(parts[1:], parts[0]) if parts else None
    for k in found.keys() & wanted:
        gradients[k] = before(found[k])
    return gradients


def _stack(call: Stack) -> list[Lazy] | None:
    """The stack becomes one more axis of samples."""
    if call.stacked[0]:
        return None
    count, rank = len(call.outputs), call.outputs[0].ndim
    swap = [1, 0, *range(2, rank + 1)]
    inputs: dict[int, Expression] = {k: call.whole(k) for k in range(1, count + 1)}
    for k, x in enumerate(call.inputs[count + 1 :], count + 1):
        shared = reshaped(I(k), (x.shape[0], 1, *x.shape[1:]))
        inputs[k] = Node("Transpose", I(k), perm=swap) if call.stacked[k] else shared
    return [Node("Transpose", history, perm=swap) for history in call.again(inputs)]


def _lanes(call: Site) -> list[Lane]:
    count, batch = len(call.outputs), call.inputs[1].shape[:-1]
    given = call.inputs[count + 1 :]
    return [
        Lane([None, *[k] * count, *(k + 1 if x.shape[k + 1] == size else None for x in given)], [k + 1] * count)
        for k, size in enumerate(batch)
    ]


def _shapes(_: Spec, *given: Spec, cell: Cell, rounds: int) -> list[Shape]:
    return [(rounds + 1, *x.shape) for x in given[: len(cell.results)]]


def _flops(matrix: Spec, first: Spec, *_: Spec, cell: Cell, rounds: int) -> int:
    return rounds * first.size * (2 * matrix.shape[1] + 6 * cell.operands[0].blocks // cell.operands[1].blocks)


def _scratch(matrix: Spec, first: Spec, *_: Spec, cell: Cell) -> int:
    return 3 * matrix.nbytes + 2 * first.nbytes * (cell.kernel.evaluator.most_alive + 8 * cell.operands[0].blocks)


_RULES: dict[str, Any] = {
    "attrs": {name: Unchecked(name) for name in ("cell", "rounds", "backwards")},
    "shape": _shapes,
    "flops": _flops,
    "work": lambda *inputs, cell, rounds: rounds * _round_work(*inputs, cell=cell),
    "scratch": _scratch,
    "method": _method,
    "gradient": _gradient,
    "batch": Batching(_stack, _lanes),
}
_RECURRENCE = Op(
    name="Recurrence",
    family="",
    doc="",
    inputs=(),
    outputs=(),
    kernel=functools.partial(_run, True),
    elementwise=False,
    **_RULES,
)


@functools.lru_cache(maxsize=256)
def _op_for(cell: Cell) -> Op:
    ports = tuple(Port(str(k), "", NAMES[x.dtype], frozenset({x.dtype})) for k, x in enumerate(cell.operands))
    return dataclasses.replace(_RECURRENCE, inputs=ports, outputs=ports[1 : len(cell.results) + 1])
