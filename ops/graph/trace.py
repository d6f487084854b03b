"""Type and shape inference over a graph, computing just the values that a shape depends on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.blocks import Chain, Link
from ops.budget import Budget, checkpoint
from ops.call import Call
from ops.errors import OpError, quoted
from ops.graph.graph import Graph, Origin
from ops.schema import Op, spread
from ops.spec import Spec, Tensor, Untyped, spec_of
from opserve.dtypes import BOOL, FLOAT64, Array, DType

Given = Array | Spec | Untyped

# Constants are folded up to this size, since the result stays in the cached plan.
FOLDED_ELEMENTS = 4096
FOLDED_WORK = 5_000_000


class Step(NamedTuple):
    call: Call
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    origin: Origin

    def explain(self, error: Exception) -> Exception:
        return self.origin.blame(self.call.op.explain(error))

    def compute(self, arrays: Sequence[Array | None]) -> list[Array]:
        """Run the step on its own."""
        call = self.call
        if call.op.elementwise:
            given = [array for array in arrays if array is not None]
            positions = iter(range(len(given)))
            reads = tuple(-1 if array is None else next(positions) for array in arrays)
            link = Link(call.block_kernel(), reads, len(given), self.explain)
            return Chain(call.outputs[0].shape, [link], [call.outputs[0].dtype], []).run(given)
        try:
            return call.array_kernel()(arrays)
        except OpError as error:
            raise self.origin.blame(error)  # noqa: B904


class Trace:
    """Every value's Spec and the step that makes it. The backward pass is appended to the same trace."""

    def __init__(self, graph: Graph, budget: Budget) -> None:
        self.budget = budget
        self.steps: list[Step] = []
        self.specs: dict[int, Spec] = {value: spec_of(array) for value, array in graph.weights.items()}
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
        return self.constant(np.broadcast_to(np.array(number, spec.dtype), spec.shape))

    def demanded(self, op: Op, inputs: Sequence[int | None], position: int, boolean: bool = False) -> DType:
        """The dtype that untyped numbers take at one input of a call."""
        ports = [port for _, port in spread(op.inputs, len(inputs))]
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
        values = [*inputs, *[None] * (len(op.inputs) - len(inputs))]
        arguments: list[Tensor | None] = []
        demands: dict[str, DType] = {}
        for position, (_, port) in enumerate(spread(op.inputs, len(values))):
            if (value := values[position]) is None:
                arguments.append(None)
                continue
            if value not in self.specs:
                if port.variable not in demands:
                    boolean = getattr(self._fed[value][1], "boolean", False)
                    demands[port.variable] = self.demanded(op, values, position, boolean)
                self.settle(value, demands[port.variable])
            spec = self.specs[value]
            arguments.append(self.value(value) if port.decides_shape and spec.dtype in port.dtypes else spec)
            if port.shape_only:
                values[position] = self.filled(spec, 0)
        try:
            call = Call(op, arguments, attrs, output_count)
        except OpError as error:
            if error.loc == ("num_outputs",) and origin.label:
                error.loc = ("outputs",)
            raise origin.blame(error)  # noqa: B904
        outputs = outputs or tuple(self.fresh() for _ in call.outputs)
        self.specs.update(zip(outputs, call.outputs, strict=True))
        self.maker.update(dict.fromkeys(outputs, len(self.steps)))
        self.steps.append(Step(call, tuple(values), outputs, origin))
        if (
            all(value is None or value in self.foldable for value in values)
            and sum(spec.size for spec in call.outputs) <= FOLDED_ELEMENTS
            and call.work <= FOLDED_WORK
        ):
            self.foldable.update(outputs)
        return outputs

    def steps_behind(self, values: Sequence[int], stop: Mapping[int, object] | set[int]) -> list[Step]:
        """In running order, the steps that `values` need, looking no further back than those in `stop`."""
        needed: set[int] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in stop and (index := self.maker.get(value)) is not None and index not in needed:
                needed.add(index)
                pending += [source for source in self.steps[index].inputs if source is not None]
        return [self.steps[index] for index in sorted(needed)]

    def value(self, wanted: int) -> Array:
        """Compute a value now, one step at a time, each claimed from the budget before it runs."""
        for step in self.steps_behind([wanted], self.known):
            checkpoint()
            arrays = [None if value is None else self._data(value) for value in step.inputs]
            self.memory += sum(spec.nbytes for spec in step.call.outputs)
            self.work += step.call.work
            self.budget.claim(self.memory + (0 if step.call.op.elementwise else step.call.scratch), self.work)
            with np.errstate(all="ignore"):
                self.known.update(zip(step.outputs, step.compute(arrays), strict=True))
        return self._data(wanted)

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
