"""An op's kernel as a formula: what it computes for a call's dtypes, and the ops that give its derivatives."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.batching import Batching, Lane, Site, Stack, broadcast_lanes
from ops.core.errors import FAILURES, OpError
from ops.core.gradient import GO, Expression, Forward, I, Node
from ops.core.schema import Op, Port, Rule
from ops.core.spec import Shape, Spec
from ops.formula import Values, fused
from ops.formula.derivative import NoDerivativeError, gradients
from ops.formula.loop import reduced_axes, row_inputs
from ops.formula.term import (
    ALONG_AXES,
    Term,
    axes_of,
    inputs_of,
    make,
    ordered,
    remade,
    remembered,
    rewritten,
    substituted,
)
from ops.formula.tracing import Formula, Opaque, Tracer, has_array, opaque, term_of
from ops.runtime.cache import BoundedCache
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, Array, DType, widened

_terms: BoundedCache[Term] = BoundedCache(20_000)


def float_holding(dtype: DType) -> DType:
    """The float dtype that values of any dtype become."""
    if dtype in FLOATS:
        return dtype
    return FLOAT32 if dtype.itemsize <= 2 else FLOAT64


@fused
def _as_dtype(x: Values, *, to: DType) -> Values:
    return x.astype(to)


def converted(array: Array, dtype: DType) -> Array:
    """As Cast. NumPy is slow with half precision, and leaves a float past an integer's range to the processor."""
    if array.dtype != dtype and (HALVES & {array.dtype, dtype} or (array.dtype in FLOATS and dtype not in FLOATS)):
        array = _as_dtype(array, to=dtype)
    return array.astype(dtype, copy=False)


def fills_out(kernel: Rule) -> bool:
    """Whether the kernel writes its result into a parameter `out`, and so cannot be traced."""
    return "out" in inspect.signature(kernel).parameters


def term_of_call(op: Op, dtypes: Sequence[DType | None], result: DType, attrs: Mapping[str, Any], rank: int) -> Term:
    """The op's formula over inputs of these dtypes, with half precision widened on the way in and rounded once."""
    key: Hashable = (op, tuple(dtypes), result, repr(attrs), 0 if op.elementwise else rank)
    if (term := _terms.get(key)) is None:
        term = _traced(op, dtypes, result, attrs)
        if not op.elementwise:
            term = _counted_from_the_end(rank, term)
        # The repr of an array leaves elements out.
        if not (has_array(attrs) or term.holds_array):
            _terms.put(key, term, len(ordered([term])))
    return term


def term_of_stand_in(expression: Formula, dtype: DType, rank: int) -> Term:
    """A formula of one input, with half precision widened on the way in and rounded once."""
    wide = Tracer(make("input", dtype, (), 0)).astype(widened(dtype))
    return _counted_from_the_end(rank, term_of(expression(wide), dtype))


def _counted_from_the_end(rank: int, result: Term) -> Term:
    """The term with negative axes, so that it holds for a stack of its inputs too."""

    def counted(pull: Formula) -> Formula:
        return lambda *args, **keywords: Tracer(_counted_from_the_end(rank, term_of(pull(*args, **keywords))))

    def rule(term: Term, args: tuple[Term, ...]) -> Term:
        if term.kind in ALONG_AXES:
            return make(term.kind, term.dtype, args, tuple(sorted(axis % rank - rank for axis in term.data)))
        if not any(axis >= 0 for axes in axes_of(term) for axis in axes):
            return remade(term, args)
        pulls, body = tuple([pull and counted(pull) for pull in term.data.pulls]), term.data.body
        return make("apply", term.dtype, args, term.data._replace(pulls=pulls, body=_counted_from_the_end(rank, body)))

    return rewritten([result], rule)[0]


@np.errstate(all="ignore")
def _traced(op: Op, dtypes: Sequence[DType | None], result: DType, attrs: Mapping[str, Any]) -> Term:
    given = {position: dtype for position, dtype in enumerate(dtypes) if dtype is not None}
    computed = [dtype if op.moves_data else widened(dtype) for dtype in (*given.values(), result)]
    if op.as_float:
        computed = [np.result_type(*map(float_holding, computed))] * len(computed)
    args = [term_of(Tracer(make("input", given[k], (), k)), dtype) for k, dtype in zip(given, computed, strict=False)]

    def kernel(*values: Values, **out: Array) -> Values:
        placed = dict(zip(given, values, strict=True))
        return op.kernel(*map(placed.get, range(len(dtypes))), **attrs, **out)

    if fills_out(op.kernel):
        filling = Opaque(kernel, "it fills `out`", has_array(attrs))
        return term_of(Tracer(make("opaque", computed[-1], tuple(args), filling)), result)
    try:
        term = term_of(kernel(*map(Tracer, args)), computed[-1])
        if op.elementwise and any(map(axes_of, ordered([term]))):
            raise ValueError("an elementwise op cannot sum along an axis")
    except FAILURES as error:
        if not op.elementwise:
            raise
        term = opaque(kernel, args, computed[-1], error, has_array(attrs))
    return term_of(Tracer(term), result)


class _Rows(NamedTuple):
    term: Term
    shape: Shape
    """What the formula runs over."""
    axes: tuple[int, ...]
    """Those of a row, counted from the end."""


def row_axes(term: Term, shape: Shape, result: Shape) -> tuple[int, ...]:
    """The axes that a formula over `shape` sums along, or else those that its result lacks."""
    return reduced_axes([term], len(shape)) or tuple(axis for axis, size in enumerate(result) if size != shape[axis])


def _rows_of(op: Op, call: Forward | Site) -> _Rows:
    (output,) = call.outputs
    shape = output.shape if op.elementwise else np.broadcast_shapes(*[x.shape for x in call.inputs if x is not None])
    dtypes = [x and widened(x.dtype) for x in call.inputs]
    term = term_of_call(op, dtypes, widened(output.dtype), call.attrs, len(shape))
    return _Rows(term, shape, tuple(axis - len(shape) for axis in row_axes(term, shape, output.shape)))


def _gradient_terms(op: Op, call: Forward) -> tuple[dict[int, Term], tuple[int, ...], list[int]]:
    """By position, the gradients that are not 0; the axes of a row; and the inputs with one value for each row."""
    (output,) = call.outputs
    term, shape, axes = _rows_of(op, call)
    shapes = [() if x is None else x.shape for x in (*call.inputs, output)]
    per_row = row_inputs(shapes, shape, [axis + len(shape) for axis in axes]) if axes else []
    return gradients(term, make("input", output.dtype, (), len(call.inputs)), axes, per_row), axes, per_row


def _node(name: str, op: Op, term: Term, inputs: Mapping[int, tuple[DType, Expression]], lacks: Shape) -> Node:
    """A call of an unlisted op that computes the term, given the dtype and the source of each input by position."""
    read = {x.data for x in ordered([term]) if x.kind == "input"}
    # A row's length shows only in the inputs, so there all are passed.
    passed = sorted(read if op.elementwise else inputs)
    renumbered = dict(zip(passed, inputs_of(inputs[k][0] for k in passed), strict=True))
    ports = tuple((inputs[k][0], k in read) for k in passed)
    derived = formula_op(name, op.family, substituted(term, renumbered), ports, None if op.elementwise else lacks)
    return Node(derived, *[inputs[k][1] for k in passed])


def _row_stack(call: Stack) -> Node:
    term, shape, axes = _rows_of(call.op, call)
    inputs: dict[int, tuple[DType, Expression]] = {}
    for k, x in enumerate(call.inputs):
        if x is not None:
            aligned, dtype = call.aligned(k, len(shape)), widened(x.dtype)
            inputs[k] = dtype, aligned if dtype == x.dtype else Node("Cast", aligned, to=dtype)
    return _node(call.op.name, call.op, term, inputs, () if call.outputs[0].shape == shape else axes)


def _row_lanes(call: Site) -> list[Lane]:
    _, shape, axes = _rows_of(call.op, call)
    lanes = broadcast_lanes([None if x is None else x.shape for x in call.inputs], shape)
    return [lane for axis, lane in enumerate(lanes, -len(shape)) if axis not in axes]


ROWWISE = Batching(_row_stack, _row_lanes)


def formula_gradient(op: Op, call: Forward) -> list[Expression]:
    """The gradient maker of an op that declares none. Its nodes are formulas again, so it serves every order."""
    try:
        found, axes, per_row = _gradient_terms(op, call)
    except NoDerivativeError as reason:
        raise OpError("no_gradient", f"{op.name} has no gradient: {reason}, and it declares no slope.") from None
    wires = [*map(I, range(len(call.inputs))), GO(0)]
    inputs = {k: (x.dtype, wires[k]) for k, x in enumerate([*call.inputs, *call.outputs]) if x is not None}
    arriving = make("input", call.outputs[0].dtype, (), len(call.inputs))
    passes_on = not op.elementwise and len(call.inputs) not in per_row

    def expression(position: int, term: Term) -> Expression:
        if passes_on and term is arriving:
            return GO(0)
        return _node(f"∂{op.name}", op, term, inputs, axes if position in per_row else ())

    return [expression(k, found[k]) if k in found else None for k in range(len(call.inputs))]


def has_formula_gradient(op: Op) -> bool:
    """Whether the formula can be differentiated, as tried with the example's attributes."""
    try:
        attrs = op.read_attrs(getattr(op.example, "attrs", {}))
        inputs = [Spec(port.default_dtype(False), ()) for port in op.inputs]
        if op.elementwise:
            _gradient_terms(op, Forward(inputs, [Spec(FLOAT64, ())], attrs, [True]))
    except NoDerivativeError:
        return False
    except OpError:
        pass
    return True


@remembered
def formula_op(name: str, family: str, term: Term, ports: tuple[tuple[DType, bool], ...], lacks: Shape | None) -> Op:
    """An op that no request can name, which computes the term. Each port is a dtype, and whether the term reads it.

    `lacks` is None for an elementwise op, and else the axes, counted from the end, on which the result is 1 long.
    """

    def kernel(*inputs: Tracer) -> Tracer:
        return Tracer(substituted(term, dict(enumerate(x.term for x in inputs))))

    def shape(*inputs: Spec) -> Shape:
        full = np.broadcast_shapes(*[x.shape for x in inputs])
        return tuple(1 if axis in (lacks or ()) else size for axis, size in enumerate(full, -len(full)))

    inputs = [
        Port(f"X{k}", "", f"T{k}", frozenset({dtype}), shape_only=not is_read)
        for k, (dtype, is_read) in enumerate(ports)
    ]
    return with_formula_gradient(
        name=name,
        family=family,
        doc=name,
        inputs=tuple(inputs),
        outputs=(Port("Y", "", "T", frozenset({term.dtype})),),
        attrs={},
        kernel=kernel,
        is_formula=True,
        elementwise=lacks is None,
        batch=None if lacks is None else ROWWISE,
        broadcast=True,
        shape=shape,
        flops=len(ordered([term])),
    )


def with_formula_gradient(**fields: Any) -> Op:
    works: Callable[[], bool] = functools.cache(lambda: has_formula_gradient(op))
    op: Op = Op(**fields, gradient=lambda call: formula_gradient(op, call), derives=works)
    return op
