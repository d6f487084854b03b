"""An op's kernel as a formula: what it computes for a call's dtypes, and the ops that give its derivatives."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ops.core.batching import ROWS
from ops.core.errors import FAILURES, OpError
from ops.core.gradient import GO, Expression, Forward, I, Node
from ops.core.schema import Op, Port, Rule
from ops.core.spec import Shape, Spec
from ops.formula import Values, fused
from ops.formula.derivative import NoDerivativeError, gradients
from ops.formula.loop import reduced_axes, row_inputs
from ops.formula.term import ALONG_AXES, Term, inputs_of, make, ordered, remade, rewritten, substituted
from ops.formula.tracing import Opaque, Tracer, opaque, term_of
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
            (term,) = rewritten([term], functools.partial(_counting_from_the_end, rank))
        # The repr of an array leaves elements out.
        if not any(isinstance(value, np.ndarray) for value in attrs.values()):
            _terms.put(key, term, len(ordered([term])))
    return term


def _counting_from_the_end(rank: int, term: Term, args: tuple[Term, ...]) -> Term:
    if term.kind not in ALONG_AXES:
        return remade(term, args)
    return make(term.kind, term.dtype, args, tuple(sorted(axis % rank - rank for axis in term.data)))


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
        return term_of(Tracer(make("opaque", computed[-1], tuple(args), Opaque(kernel, "it fills `out`"))), result)
    try:
        term = term_of(kernel(*map(Tracer, args)), computed[-1])
        if op.elementwise and any(x.kind in ALONG_AXES for x in ordered([term])):
            raise ValueError("an elementwise op cannot sum along an axis")
    except FAILURES as error:
        if not op.elementwise:
            raise
        term = opaque(kernel, args, computed[-1], error)
    return term_of(Tracer(term), result)


def _gradient_terms(op: Op, call: Forward) -> tuple[dict[int, Term], Shape, list[int]]:
    """By position, the gradients that are not 0; the shape that the formula runs over; and the inputs of a row."""
    (output,) = call.outputs
    shapes = [() if x is None else x.shape for x in (*call.inputs, output)]
    shape = output.shape if op.elementwise else np.broadcast_shapes(*shapes)
    term = term_of_call(op, [x and x.dtype for x in call.inputs], output.dtype, call.attrs, len(shape))
    axes = tuple(axis - len(shape) for axis in reduced_axes([term], len(shape)))
    per_row = row_inputs(shapes, shape, [axis + len(shape) for axis in axes]) if axes else []
    return gradients(term, make("input", output.dtype, (), len(call.inputs)), axes, per_row), shape, per_row


def formula_gradient(op: Op, call: Forward) -> list[Expression]:
    """The gradient maker of an op that declares none. Its nodes are formulas again, so it serves every order."""
    try:
        found, _, per_row = _gradient_terms(op, call)
    except NoDerivativeError as reason:
        raise OpError("no_gradient", f"{op.name} has no gradient: {reason}, and it declares no slope.") from None
    wires = [*map(I, range(len(call.inputs))), GO(0)]
    tensors = dict(enumerate([*call.inputs, *call.outputs]))
    expressions: list[Expression] = [None] * len(call.inputs)
    for position, term in found.items():
        read = {x.data for x in ordered([term]) if x.kind == "input"}
        # A row's length shows only in the inputs, so there all are passed.
        passed = sorted(read if op.elementwise else [k for k, x in tensors.items() if x is not None])
        renumbered = dict(zip(passed, inputs_of(tensors[k].dtype for k in passed), strict=True))
        ports = tuple((tensors[k].dtype, k in read) for k in passed)
        rows = None if op.elementwise else tuple(k in per_row for k in passed) if position in per_row else ()
        derived = formula_op(f"∂{op.name}", op.family, substituted(term, renumbered), ports, rows)
        expressions[position] = Node(derived, *[wires[k] for k in passed])
    return expressions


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


@functools.lru_cache(maxsize=1024)
def formula_op(
    name: str, family: str, term: Term, ports: tuple[tuple[DType, bool], ...], rows: tuple[bool, ...] | None
) -> Op:
    """An op that no request can name, which computes the term. Each port is a dtype, and whether the term reads it.

    `rows` is None for an elementwise op. If it marks some inputs, the result has their shape, one value for each row.
    """

    def kernel(*inputs: Tracer) -> Tracer:
        return Tracer(substituted(term, dict(enumerate(x.term for x in inputs))))

    def shape(*inputs: Spec) -> Shape:
        full = np.broadcast_shapes(*[x.shape for x in inputs])
        axes = reduced_axes([term], len(full)) if rows else ()
        if rows and not axes:
            return np.broadcast_shapes(*[x.shape for x, is_row in zip(inputs, rows, strict=True) if is_row])
        return tuple(1 if axis in axes else size for axis, size in enumerate(full))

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
        elementwise=rows is None,
        broadcast=True,
        batch=None if rows is None else ROWS,
        shape=shape,
        flops=len(ordered([term])),
    )


def with_formula_gradient(**fields: Any) -> Op:
    works: Callable[[], bool] = functools.cache(lambda: has_formula_gradient(op))
    op: Op = Op(**fields, gradient=lambda call: formula_gradient(op, call), derives=works)
    return op
