"""Type and shape inference over a graph, computing just the values that a shape depends on."""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.call import Call, input_ports
from ops.core.errors import OpError, quoted
from ops.core.schema import Op
from ops.core.spec import Spec, Tensor, Untyped, spec_of
from ops.graph.graph import Graph, Origin
from ops.runtime.blocks import Chain, Link
from ops.runtime.budget import Budget, checkpoint
from opserve.dtypes import BOOL, FLOAT64, MAX_RANK, Array, DType

Given = Array | Spec | Untyped

# Constants are folded up to this size, since the result stays in the cached plan.
FOLDED_ELEMENTS = 4096
FOLDED_WORK = 5_000_000


def _contents(array: Array) -> Hashable:
    """Equal only for equal arrays of one Spec, as long as both are alive."""
    return array.tobytes() if array.size <= 2 * MAX_RANK else id(array)


class Step(NamedTuple):
    call: Call
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    origin: Origin

    def explain(self, error: BaseException) -> Exception:
        return self.origin.blame(self.call.op.explain(error))

    def compute(self, arrays: Sequence[Array | None]) -> list[Array]:
        """Run the step on its own."""
        call = self.call
        if call.op.elementwise:
            given = [array for array in arrays if array is not None]
            positions = iter(range(len(given)))
            reads = tuple(-1 if array is None else next(positions) for array in arrays)
            link = Link(call.block_kernel, reads, len(given), self.explain)
            return Chain(call.outputs[0].shape, [link], [call.outputs[0].dtype], []).run(given)
        try:
            return call.array_kernel(arrays)
        except OpError as error:
            raise self.origin.blame(error)  # noqa: B904


class Trace:
    """Every value's Spec and the step that makes it. The backward pass is appended to the same trace."""

    def __init__(self, graph: Graph, budget: Budget) -> None:
        self.budget = budget
        self.steps: list[Step] = []
        self.specs: dict[int, Spec] = dict(graph.weight_specs)
        self.known: dict[int, Array] = dict(graph.weights)
        self.maker: dict[int, int] = {}
        """The index of the step that makes each value."""
        self.foldable: set[int] = set(graph.weights)
        self.read_data = False
        """Whether a shape came from data that the plan's key does not hold, so that the plan serves this call only."""
        self.memory = 0
        self.work = 0
        """Spent on the values computed so far."""
        self.constant_bytes = 0
        self.calls: dict[Hashable, Call] = {}
        self._computed: dict[Hashable, list[Array]] = {}
        self._fills: dict[tuple[Spec, float], int] = {}
        self._fed: dict[int, tuple[str, Given]] = {}
        self._keyed: set[int] = set()
        self._size = graph.size

    def fresh(self) -> int:
        self._size += 1
        return self._size - 1

    def feed(self, value: int, name: str, given: Given, keyed: bool = False) -> None:
        """Supply an input. A `keyed` one is part of the plan's key, so its data may be kept."""
        self._fed[value] = (name, given)
        if keyed:
            self._keyed.add(value)
        if isinstance(given, np.ndarray | Spec):
            self.settle(value, given.dtype)

    def settle(self, value: int, dtype: DType | None = None) -> Spec:
        """The value's Spec. An input that has no dtype yet takes `dtype`, or else its natural one."""
        if value not in self.specs:
            _, given = self._fed[value]
            natural = BOOL if getattr(given, "boolean", False) else FLOAT64
            self.specs[value] = Spec(natural if dtype is None else dtype, given.shape)
        return self.specs[value]

    def constant(self, array: Array) -> int:
        value = self.fresh()
        self.specs[value] = spec_of(array)
        self.known[value] = array
        self.foldable.add(value)
        self.constant_bytes += array.nbytes if any(array.strides) else array.itemsize
        return value

    def filled(self, spec: Spec, number: float) -> int:
        """A constant that takes no memory, whatever its shape."""
        if (spec, number) not in self._fills:
            self._fills[spec, number] = self.constant(np.broadcast_to(np.array(number, spec.dtype), spec.shape))
        return self._fills[spec, number]

    def demanded(self, op: Op, inputs: Sequence[int | None], position: int, boolean: bool = False) -> DType:
        """The dtype that untyped numbers take at one input of a call."""
        ports = input_ports(op, len(inputs))[: len(inputs)]
        for port, value in zip(ports, inputs, strict=True):
            if port.variable == ports[position].variable and value is not None and value in self.specs:
                return self.specs[value].dtype
        return ports[position].default_dtype(boolean)

    def add(
        self,
        op: Op,
        inputs: Sequence[int | None],
        attrs: Mapping[str, Any],
        origin: Origin,
        output_count: int | None = None,
        outputs: tuple[int, ...] = (),
    ) -> tuple[int, ...]:
        """Check one call and append it. Returns its outputs, numbered afresh unless `outputs` numbers them."""
        checkpoint()
        specs, values = self.specs, [*inputs, *[None] * (len(op.inputs) - len(inputs))]
        arguments: list[Tensor | None] = []
        demands: dict[str, DType] = {}
        key: list[Hashable] = [op, output_count, repr(attrs) if attrs else ""]
        foldable = True
        for position, port in enumerate(input_ports(op, len(values))):
            if (value := values[position]) is None:
                arguments.append(None)
                key.append(None)
                continue
            if (spec := specs.get(value)) is None:
                if port.variable not in demands:
                    boolean = getattr(self._fed[value][1], "boolean", False)
                    demands[port.variable] = self.demanded(op, values, position, boolean)
                spec = self.settle(value, demands[port.variable])
            if port.decides_shape and spec.dtype in port.dtypes:
                arguments.append(data := self.value(value))
                key.append((spec, _contents(data)))
            else:
                arguments.append(spec)
                key.append(spec)
            if port.shape_only:
                values[position] = self.filled(spec, 0)
            elif value not in self.foldable:
                foldable = False
        call = self._call(tuple(key), op, arguments, attrs, origin, output_count)
        outputs = outputs or tuple([self.fresh() for _ in call.outputs])
        for output, spec in zip(outputs, call.outputs, strict=True):
            specs[output], self.maker[output] = spec, len(self.steps)
        self.steps.append(Step(call, tuple(values), outputs, origin))
        if foldable and call.written <= FOLDED_ELEMENTS and call.work <= FOLDED_WORK:
            self.foldable.update(outputs)
        return outputs

    def _call(
        self,
        key: Hashable,
        op: Op,
        arguments: Sequence[Tensor | None],
        attrs: Mapping[str, Any],
        origin: Origin,
        output_count: int | None,
    ) -> Call:
        """Layers repeat, so equal calls are checked and costed once."""
        if (call := self.calls.get(key)) is None:
            try:
                call = Call(op, arguments, attrs, output_count)
            except OpError as error:
                if error.loc == ("num_outputs",) and origin.label:
                    error.loc = ("outputs",)
                raise origin.blame(error)  # noqa: B904
            # The repr of an array leaves elements out.
            if not any(isinstance(attribute, np.ndarray) for attribute in attrs.values()):
                self.calls[key] = call
        return call

    def steps_behind(self, values: Iterable[int], stop: Container[int]) -> list[Step]:
        """In running order, the steps that `values` need, looking no further back than those in `stop`."""
        needed: set[int] = set()
        steps, pending = self.steps, list[Any](values)
        while pending:
            value = pending.pop()
            if value not in stop and (index := self.maker.get(value)) is not None and index not in needed:
                needed.add(index)
                pending += steps[index].inputs
        return [steps[index] for index in sorted(needed)]

    def value(self, wanted: int) -> Array:
        """Compute a value now, one step at a time, each claimed from the budget before it runs."""
        for step in self.steps_behind([wanted], self.known) if wanted not in self.known else ():
            arrays = [None if value is None else self._data(value) for value in step.inputs]
            key = (step.call, *[None if array is None else _contents(array) for array in arrays])
            if key not in self._computed:
                self._computed[key] = self._compute(step, arrays)
            self.known.update(zip(step.outputs, self._computed[key], strict=True))
        return self._data(wanted)

    @np.errstate(all="ignore")
    def _compute(self, step: Step, arrays: Sequence[Array | None]) -> list[Array]:
        checkpoint()
        self.memory += sum(spec.nbytes for spec in step.call.outputs)
        self.work += step.call.work
        self.budget.claim(self.memory + (0 if step.call.op.elementwise else step.call.scratch), self.work)
        return step.compute(arrays)

    def _data(self, value: int) -> Array:
        if value not in self.known:
            name, given = self._fed[value]
            if isinstance(given, Spec):
                detail = f"The input {quoted(name)} decides a shape, so the plan needs its data."
                raise OpError("data_needed", detail, ("inputs", name))
            array = given if isinstance(given, np.ndarray) else given.typed(self.specs[value].dtype)
            if value in self._keyed:
                array = array.copy()  # A view would keep the whole request alive.
                self.foldable.add(value)
            else:
                self.read_data = True
            self.known[value] = array
        return self.known[value]
