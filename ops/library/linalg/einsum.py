"""Einsum."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, Tensor, op, require
from ops.core.batching import Batching, Lane, Site, Stack
from ops.core.gradient import GO, Expression, Forward, Gradients, I, Lazy, Node
from ops.core.spec import require_shape
from ops.library.adjoints import alike, filled
from ops.library.linalg.contraction import Contraction, diagonal_view, distinct_labels
from ops.library.linalg.equation import MAX_OPERANDS, Equation, read_equation
from opserve.dtypes import NUMBERS

# The kernel reads its equation and orders its products again whenever they have dropped out of the cache.
_WORK_PER_LABEL = 50_000
_WORK_PER_PAIR_OF_OPERANDS = 100_000

_read = functools.lru_cache(maxsize=16)(read_equation)


@functools.lru_cache(maxsize=256)
def _plan(text: str, shapes: tuple[Shape, ...], operand: int | None) -> tuple[Equation, Contraction]:
    """The contraction that gives the output or, from dY and the other operands, the gradient of `operand`."""
    equation = _read(text, shapes)
    if operand is None:
        return equation, Contraction(equation.terms, shapes, equation.output, equation.sizes)
    require(0 <= operand < len(shapes), "operand", f"needs an operand from 0 to {len(shapes) - 1}.")
    terms, others = list(equation.terms), list(shapes)
    wanted = distinct_labels(terms[operand], shapes[operand])
    terms[operand], others[operand] = equation.output, equation.shape
    return equation, Contraction(terms, others, wanted, equation.sizes)


def _planned(inputs: tuple[Tensor, ...], equation: str, operand: int | None = None) -> tuple[Equation, Contraction]:
    """For a gradient, `inputs` begins with dY."""
    shapes = tuple(x.shape for x in inputs[operand is not None :])
    return _plan(equation, shapes, operand)


def _work(*inputs: Tensor, **attrs: Any) -> int:
    planning = _WORK_PER_LABEL * sum(x.ndim for x in inputs) + _WORK_PER_PAIR_OF_OPERANDS * len(inputs) ** 2
    return planning + _planned(inputs, **attrs)[1].work(inputs[0].dtype)


_PRODUCT: dict[str, Any] = {
    "bilinear": range(MAX_OPERANDS + 1),
    "flops": lambda *inputs, **attrs: _planned(inputs, **attrs)[1].flops,
    "work": _work,
    "scratch": lambda *inputs, **attrs: _planned(inputs, **attrs)[1].scratch(inputs[0].dtype),
}


def _slope(call: Forward, dy: Expression, operands: Sequence[Expression], specs: Sequence[Spec], own: int) -> Node:
    """The operand's own values are no factor of its gradient, so zeros stand in for them."""
    others = [filled(specs[own], 0) if index == own else x for index, x in enumerate(operands)]
    return alike(call, "EinsumGradient", dy, *others, operand=own)


def _gradient(call: Forward) -> Gradients:
    operands = [I(index) for index in range(len(call.inputs))]
    return [_slope(call, GO(0), operands, call.inputs, index) for index in range(len(operands))]


def _stack(call: Stack) -> list[Lazy] | None:
    """The stack's axis is one more letter. A gradient's dY and own operand always have it, as its result does."""
    equation, own = call.attrs["equation"].replace(" ", ""), call.attrs.get("operand")
    letter = next((letter for letter in string.ascii_letters if letter not in equation), None)
    if letter is None:
        return None
    left, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(filter(str.isascii, _planned(tuple(call.inputs), equation, own)[0].output))
    whole = {} if own is None else {k: call.whole(k) for k in (0, 1 + own)}
    terms = [letter * (call.stacked[k] or k in whole) + term for k, term in enumerate(left.split(","), own is not None)]
    return call.again(whole, equation=f"{','.join(terms)}->{letter}{output}")


def _lanes(call: Site) -> list[Lane]:
    own = call.attrs.get("operand")
    read = _planned(tuple(call.inputs), call.attrs["equation"], own)[0]
    terms, result = (read.terms, read.output) if own is None else ((read.output, *read.terms), read.terms[own])

    def axis_of(label: str, term: str, x: Spec) -> int | None:
        return term.index(label) if label in term and x.shape[term.index(label)] == read.sizes[label] else None

    return [
        Lane(
            [axis_of(label, *given) for given in zip(terms, call.inputs, strict=True)],
            [axis_of(label, result, call.outputs[0])],
        )
        for label in result
    ]


def _samples(draw: Draw) -> Sample:
    sizes = {label: draw.size() for label in "ijkB"}
    batch = draw.choice((), draw.shape(1, 2))
    terms, operands = [], []
    for _ in range(draw.integer(1, 3)):
        letters = [draw.choice(*sizes) for _ in range(draw.integer(0, 3))]
        own = {label: draw.choice(size, size, size, 1) for label, size in sizes.items()}
        shape = [own[label] for label in letters]
        if batch:
            place = draw.integer(0, len(letters))
            letters[place:place], shape[place:place] = ["..."], draw.broadcastable(batch)
        terms.append("".join(letters))
        operands.append(draw.floats(tuple(shape)))
    output = "".join(label for label in "kBij" if label in "".join(terms) and draw.flag())
    ending = draw.choice("", f" -> ...{output}", f"->{output}...")
    return Sample(*operands, equation=",".join(terms) + ending)


@op(
    "Einsum(Inputs...) -> Output",
    types={"T": NUMBERS},
    onnx=True,
    shape=lambda *inputs, equation: _planned(inputs, equation)[0].shape,
    gradient=_gradient,
    batch=Batching(_stack, _lanes),
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [1.0, 10.0], equation="ij,j->i"),
    samples=_samples,
    large=lambda draw: Sample(*draw.floats((2, 2, 256, 12, 64)), equation="bqhd,bkhd->bhqk"),
    **_PRODUCT,
)
def einsum(*inputs: Array, equation: str) -> Array:
    """A sum of products in Einstein's notation, such as 'ij,jk->ik' for a matrix product.

    Operands are contracted two at a time through BLAS, in an order that keeps the intermediate tensors small.

    Inputs: Up to 64 operands.
    Output: The sum over every label that the output lacks.
    equation: A letter for each axis of each operand, then '->' and the output's. '...' stands for axes that
        broadcast. Without '->', the output has '...' and then the letters that occur once, in ASCII order.
    """
    read, contraction = _planned(inputs, equation)
    result = contraction.run(inputs)
    return result if result.shape == read.shape else np.broadcast_to(result, read.shape)


def _gradient_shape(*inputs: Spec, equation: str, operand: int) -> Shape:
    require_shape(inputs[0], _planned(inputs, equation, operand)[0].shape, "dY")
    return inputs[1 + operand].shape


def _second_gradient(call: Forward) -> Gradients:
    """The arriving gradient takes the place of the operand, whose own values were not read."""
    own = call.attrs["operand"]
    operands = [GO(0) if index == own else I(1 + index) for index in range(len(call.inputs) - 1)]
    others = [
        None if index == own else _slope(call, I(0), operands, call.inputs[1:], index) for index in range(len(operands))
    ]
    return [alike(call, "Einsum", *operands), *others]


@op(
    "EinsumGradient(dY, Inputs...) -> dX",
    shape=_gradient_shape,
    gradient=_second_gradient,
    batch=Batching(_stack, _lanes),
    gradient_of="Einsum",
    **_PRODUCT,
)
def einsum_gradient(dy: Array, *inputs: Array, equation: str, operand: int) -> Array:
    """The gradient of Einsum with respect to one operand.

    Inputs: All the operands.
    equation: The equation of the Einsum.
    operand: The position of the operand among Inputs.
    """
    read, contraction = _planned((dy, *inputs), equation, operand)
    x, term = inputs[operand], read.terms[operand]
    gradient = contraction.run([*inputs[:operand], dy, *inputs[operand + 1 :]])
    if gradient.size == x.size:
        return gradient.reshape(x.shape)
    # It lies on a diagonal, or is the same all along an axis that only this operand has.
    dx = np.zeros(x.shape, x.dtype)
    diagonal_view(dx, term)[...] = gradient
    return dx
