"""One checked call of an op: its output types, its cost, and the function that computes it."""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ops.core.errors import FAILURES, KernelError, LimitError, OpError, require
from ops.core.formulas import converted, float_holding, row_axes, term_of_call, term_of_stand_in
from ops.core.gradient import Expression, Symbol
from ops.core.methods import Method, Setting
from ops.core.products import with_zero_winning
from ops.core.schema import Op, Port, Rule, named_ports
from ops.core.spec import Shape, Spec, Tensor, broadcast_shape
from ops.formula.chain import Link, kernel_of
from ops.formula.loop import Loop
from ops.formula.lowering import chained
from ops.formula.term import Term
from ops.runtime.cache import cached
from opserve.dtypes import FLOATS, HALVES, MAX_RANK, NAMES, Array, DType, widened

# Work is counted in flops of a matrix product, the fastest thing a kernel does. These are the prices of the rest.
WORK_PER_ELEMENT = 64
WORK_PER_CALL = 250_000

MAX_OUTPUTS = 10_000

Operand = TypeVar("Operand")


def input_ports(op: Op, count: int) -> tuple[Port, ...]:
    """The ports, with a variadic one repeated to take `count` arguments."""
    ports = op.inputs
    return ports if count == len(ports) else ports + ports[-1:] * (count - len(ports))


@functools.cache
def _keywords(rule: Rule) -> frozenset[str] | None:
    parameters = inspect.signature(rule).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return frozenset(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)


class Call:
    """`inputs` holds a Spec for each argument, the array where it decides a shape, and None where it is skipped.

    `derivatives` are the positions of the inputs that carry one. Zero wins in the products that hold them.
    """

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Tensor | None],
        attrs: Mapping[str, Any],
        output_count: int | None = None,
        derivatives: tuple[int, ...] = (),
    ) -> None:
        self.op = op
        self.derivatives = derivatives
        self.method: Method | None = None
        self.inputs = (*inputs, *[None] * (len(op.inputs) - len(inputs)))
        self.attrs = attrs
        self.output_count = output_count
        try:
            bound = self._bind_types()
            shapes = self._shapes()
            if op.validate:
                self._apply(op.validate)
            self.output_count = len(shapes)
            self.outputs = tuple(
                Spec(bound.get(port.variable) or self._free_dtype(port.dtypes), shape)
                for (_, port), shape in zip(named_ports(op.outputs, len(shapes)), shapes, strict=True)
            )
        except FAILURES as error:
            raise op.explain(error)  # noqa: B904

    def _named(self, rule: Rule) -> dict[str, Any]:
        available = {**self.attrs, "output_count": self.output_count}
        wanted = _keywords(rule)
        return dict(self.attrs) if wanted is None else {name: available[name] for name in wanted}

    def _apply(self, rule: Rule) -> Any:
        return rule(*self.inputs, **self._named(rule))

    def planned(self, setting: Setting) -> "Call":
        """The same call, by the method that suits its place in a plan."""
        assert self.op.method
        if (method := self.op.method(setting, *self.inputs, **self._named(self.op.method))) is None:
            return self
        call = copy.copy(self)
        call.method = method
        for name in ("scratch", "array_kernel"):
            vars(call).pop(name, None)
        return call

    def symbols(self) -> list[Any]:
        """The inputs as a decomposition takes them. Half precision shows as float32, unless the op only moves data."""
        return [
            Symbol("I", index, x.dtype if self.op.moves_data else widened(x.dtype), x.shape)
            if x is not None and not port.decides_shape
            else x
            for index, (port, x) in enumerate(zip(input_ports(self.op, len(self.inputs)), self.inputs, strict=True))
        ]

    def decomposed(self) -> list[Expression]:
        """An expression for each output."""
        assert self.op.decomposition
        try:
            made = self.op.decomposition(*self.symbols(), **self._named(self.op.decomposition))
        except FAILURES as error:
            raise self.op.explain(error)  # noqa: B904
        expressions = list(made) if isinstance(made, list | tuple) else [made]
        if len(expressions) < len(self.outputs):
            detail = f"{self.op.name} gave {len(expressions)} outputs in place of {len(self.outputs)}."
            raise KernelError("op_failed", detail)
        return expressions[: len(self.outputs)]

    def _bind_types(self) -> dict[str, DType]:
        bound: dict[str, DType] = {}
        binder: dict[str, str] = {}
        for index, (name, port) in enumerate(named_ports(self.op.inputs, len(self.inputs))):
            if (tensor := self.inputs[index]) is None:
                continue
            if tensor.dtype not in port.dtypes:
                accepted = ", ".join(port.dtype_names)
                detail = f"{self.op.name} takes {name} as {accepted}, but it is {tensor.dtype.name}."
                raise OpError("unsupported_dtype", detail, ("inputs", index))
            first = binder.setdefault(port.variable, name)
            if bound.setdefault(port.variable, tensor.dtype) != tensor.dtype:
                detail = (
                    f"{self.op.name} needs {name} to have the dtype of {first}, {NAMES[bound[port.variable]]}, "
                    f"but it has {NAMES[tensor.dtype]}."
                )
                raise OpError("dtype_mismatch", detail, ("inputs", index))
        return bound

    def _free_dtype(self, allowed: frozenset[DType]) -> DType:
        dtype: DType
        if len(allowed) == 1:
            (dtype,) = allowed
        elif self.op.dtype:
            dtype = self._apply(self.op.dtype)
        else:
            dtype = float_holding(self._given()[0].dtype)
        return dtype

    def _given(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def _shapes(self) -> list[Shape]:
        op, count = self.op, self.output_count
        variadic = op.outputs[-1].variadic
        fewest = op.fewest_outputs
        most = MAX_OUTPUTS if variadic else len(op.outputs)
        if count is not None and not fewest <= count <= most:
            accepted = f"{fewest} to {most} outputs" if fewest < most else f"{most} output{'s' * (most > 1)}"
            require(False, "num_outputs", f"gives {accepted}, but {count} are asked for.")
        if count is None and not variadic:
            count = self.output_count = fewest
        if op.elementwise:
            shapes = [self._common_shape()]
        elif op.shape:
            inferred = self._apply(op.shape)
            shapes = inferred if isinstance(inferred, list) else [inferred]
        else:
            shapes = [self._given()[0].shape] * (count or 1)
        if variadic:
            fits = len(shapes) <= most and count in (None, len(shapes))
            require(fits, "num_outputs", f"would give {len(shapes)} outputs here, not {count or f'at most {most}'}.")
        return [self._representable(tuple(map(int, shape))) for shape in shapes[:count]]

    def _common_shape(self) -> Shape:
        named = zip(named_ports(self.op.inputs, len(self.inputs)), self.inputs, strict=True)
        (first, shape), *others = [(name, tensor.shape) for (name, _), tensor in named if tensor is not None]
        for name, other in others:
            if self.op.broadcast:
                shape = broadcast_shape(shape, other, name)
            elif other != shape:
                require(
                    False, name, f"needs {name} to have the shape of {first}, {list(shape)}, but it has {list(other)}."
                )
        return shape

    def _representable(self, shape: Shape) -> Shape:
        if len(shape) > MAX_RANK:
            detail = f"{self.op.name} would give a tensor of rank {len(shape)}, past the fixed limit of {MAX_RANK}."
            raise LimitError("rank_limit", detail)
        if math.prod(size or 1 for size in shape) >= 2**56:
            detail = f"{self.op.name} would give the shape {list(shape)}, past any memory limit (OPSERVE_MAX_MEMORY)."
            raise LimitError("memory_limit", detail)
        return shape

    def _measure(self, rule: Rule) -> int:
        try:
            return int(self._apply(rule))
        except FAILURES as error:
            raise self.op.explain(error)  # noqa: B904

    @cached
    def read(self) -> list[Tensor]:
        """The inputs whose data the kernel reads."""
        ports = input_ports(self.op, len(self.inputs))
        return [x for port, x in zip(ports, self.inputs, strict=True) if x is not None and not port.shape_only]

    @cached
    def written(self) -> int:
        """The number of elements in the outputs."""
        return sum(spec.size for spec in self.outputs)

    @cached
    def elements(self) -> int:
        """The number read and written."""
        return self.written + sum(tensor.size for tensor in self.read)

    @cached
    def flops(self) -> int:
        flops = self.op.flops
        if callable(flops):
            return self._measure(flops)
        if flops is None:
            flops = 0 if self.op.moves_data else 1
        return flops * max(tensor.size for tensor in (*self.read, *self.outputs))

    @cached
    def work(self) -> int:
        beyond = self._measure(self.op.work) if self.op.work else self.flops
        beyond += self.method.work if self.method else 0
        return beyond + WORK_PER_ELEMENT * self.elements + WORK_PER_CALL * len(self.outputs)

    @cached
    def scratch(self) -> int:
        """Bytes that the kernel holds at its peak, beyond its inputs and outputs."""
        if self.formula:
            return self._loop.scratch_bytes()
        tensors = (*self.read, *self.outputs)
        widening = 0 if self.op.moves_data else sum(4 * x.size for x in tensors if widened(x.dtype) != x.dtype)
        if self.op.bilinear and self.derivatives:
            widening += sum(
                (3 if k < len(self.read) else 6) * x.size * widened(x.dtype).itemsize for k, x in enumerate(tensors)
            )
        if self.op.scratch:
            own = self.method.scratch if self.method else 0
            return widening + self._measure(self.op.scratch) * (2 if widening else 1) + own
        return 0 if self.op.view else widening + 2 * sum(x.size * widened(x.dtype).itemsize for x in tensors)

    @property
    def replays(self) -> bool:
        """With nothing to write the kernel is not called, and `when_empty` may read the data in its place."""
        return bool(self.written) and (self.method.replays if self.method else self.op.replays)

    def _bound_kernel(self) -> Rule:
        named = self._named(self.op.kernel)
        kernel = functools.partial(self.op.kernel, **named) if named else self.op.kernel
        planned = self.method.kernel if self.method else kernel
        if not (self.op.bilinear and self.derivatives):
            return planned
        ports = enumerate(input_ports(self.op, len(self.inputs)))
        addends = [k for k, port in ports if port.dtypes & FLOATS and not port.shape_only and k not in self.op.bilinear]
        return with_zero_winning(planned, kernel, self.op.bilinear, addends, in_place=self.replays)

    @cached
    def shape(self) -> Shape:
        """The shape that a formula runs over."""
        if self.op.elementwise or self.op.view:
            return self.outputs[0].shape
        return np.broadcast_shapes(*[x.shape for x in self.operands(self.inputs) if x is not None])

    def operands(self, inputs: Sequence[Operand]) -> Sequence[Operand]:
        """Of something for each input, those that the formula takes."""
        return inputs if self.op.is_formula else inputs[:1]

    @cached
    def stand_in(self) -> Term | None:
        """The formula that does the work of a kernel in this call, if there is one."""
        if self.op.as_formula is None or (expression := self._apply(self.op.as_formula)) is None:
            return None
        return chained(term_of_stand_in(expression, self._given()[0].dtype, len(self.shape)), self.derivatives)

    @cached
    def formula(self) -> Term | None:
        """The op's steps, over inputs numbered by their positions. None if the op is not a formula."""
        if not self.op.is_formula:
            return None if self.op.view else self.stand_in
        dtypes = [None if x is None else x.dtype for x in self.inputs]
        try:
            return chained(
                term_of_call(self.op, dtypes, self.outputs[0].dtype, self.attrs, len(self.shape)), self.derivatives
            )
        except FAILURES as error:
            raise self.op.explain(error)  # noqa: B904

    @cached
    def axes(self) -> tuple[int, ...]:
        """The axes of a formula's rows."""
        if self.op.elementwise or self.formula is None:
            return ()
        return row_axes(self.formula, self.shape, self.outputs[0].shape)

    @cached
    def _loop(self) -> Loop:
        assert self.formula
        operands, registers = self.operands(self.inputs), itertools.count()
        dtypes = tuple([x.dtype for x in operands if x is not None])
        link = Link(self.formula, tuple([None if x is None else next(registers) for x in operands]))
        return Loop(kernel_of(dtypes, (link,), (len(dtypes),)), self.shape, self.outputs, self.axes)

    def _run_formula(self, arrays: Sequence[Array | None]) -> list[Array]:
        try:
            return self._loop.run([x for x in self.operands(arrays) if x is not None])
        except FAILURES as error:
            raise self.op.explain(error)  # noqa: B904

    def _empty_results(self, arrays: Sequence[Array | None]) -> list[Array]:
        if check := self.op.when_empty:
            try:
                check(*arrays, **self._named(check))
            except FAILURES as error:
                raise self.op.explain(error)  # noqa: B904
        return [np.empty(spec.shape, spec.dtype) for spec in self.outputs]

    @cached
    def array_kernel(self) -> Callable[[Sequence[Array | None]], list[Array]]:
        """A whole-array kernel with its attributes bound, whose results are just what `outputs` promises."""
        if self.formula:
            return self._run_formula
        op, outputs, kernel = self.op, self.outputs, self._bound_kernel()
        if not self.written:
            return self._empty_results
        widens = not op.moves_data and any(x.dtype in HALVES for x in self._given())
        shares, count, first = op.view, len(outputs), outputs[0]

        def run(arrays: Sequence[Array | None]) -> list[Array]:
            if widens:
                arrays = [None if x is None else converted(x, widened(x.dtype)) for x in arrays]
            try:
                returned = kernel(*arrays)
            except FAILURES as error:
                raise op.explain(error)  # noqa: B904
            if count == 1 and type(returned) is np.ndarray and (returned.dtype, returned.shape) == first:
                return [returned if shares else _apart(returned, arrays)]
            returned = returned[:count] if isinstance(returned, list | tuple) else [returned]
            if len(returned) < count:
                raise KernelError("op_failed", f"{op.name} gave {len(returned)} outputs in place of {count}.")
            results: list[Array] = []
            for value, spec in zip(returned, outputs, strict=True):
                if value is None:
                    raise KernelError("op_failed", f"{op.name} returned None in place of an array.")
                result = converted(np.asarray(value), spec.dtype)
                if result.shape != spec.shape:
                    detail = f"{op.name} gave the shape {list(result.shape)}, but its rule says {list(spec.shape)}."
                    raise KernelError("op_failed", detail)
                results.append(result if shares else _apart(result, (*arrays, *results[-8:])))
            return results

        return run


def _apart(result: Array, others: Sequence[Array | None]) -> Array:
    """The planner lets later nodes overwrite a result, so only a declared view may share memory."""
    for other in others:
        if other is not None and np.may_share_memory(result, other):
            return result.copy(order="K")
    return result
