"""Type and shape inference over a graph, computing just the values that a shape depends on."""

from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.call import Call, input_ports
from ops.core.errors import OpError, quoted
from ops.core.registry import find
from ops.core.schema import Op
from ops.core.seeds import Seed
from ops.core.spec import Shape, Spec, Tensor, Untyped, spec_of
from ops.graph.graph import Graph, Origin
from ops.graph.marks import MARK, STOP
from ops.graph.recipe import Recipe, expansion
from ops.graph.twins import PAIR, add_with_twins
from ops.runtime.budget import Budget, checkpoint
from opserve.dtypes import BOOL, FLOAT64, INT64, MAX_RANK, Array, DType, widened

Given = Array | Spec | Untyped

# Constants are folded up to this size, since the result stays in the cached plan.
FOLDED_ELEMENTS = 4096
FOLDED_WORK = 5_000_000
# What a trace keeps alive, at most: for each step and value, and for each distinct call.
BYTES_PER_STEP = 512
BYTES_PER_CALL = 2048
_STEPS_PER_CLAIM = 4096
# 2⁶⁴ over the golden ratio, whose multiples stay far apart.
_GOLDEN = 0x9E3779B97F4A7C15


def _contents(array: Array) -> Hashable:
    """Equal only for equal arrays of one Spec, as long as both are alive."""
    return array.tobytes() if array.size <= 2 * MAX_RANK else id(array)


class UnsettledError(Exception):
    """A value was needed now that differs from one round of a loop to the next."""


class Step(NamedTuple):
    call: Call
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    origin: Origin

    def compute(self, arrays: Sequence[Array | None]) -> list[Array]:
        """Run the step on its own."""
        try:
            return self.call.array_kernel(arrays)
        except OpError as error:
            raise self.origin.blame(error)  # noqa: B904


class Trace:
    """Every value's Spec and the step that makes it. The backward pass is appended to the same trace."""

    def __init__(self, graph: Graph, budget: Budget, seed: Seed | None = None) -> None:
        self.graph = graph
        self.budget = budget
        self.steps: list[Step] = []
        self.specs: dict[int, Spec] = dict(graph.weight_specs)
        self.known: dict[int, Array] = dict(graph.weights)
        self.maker: dict[int, int] = {}
        """The index of the step that makes each value."""
        self.foldable: set[int] = set(graph.weights)
        self.chained: set[int] = set()
        """The values that carry a derivative: seeds, tangents, and whatever is computed from them."""
        self.twins: dict[int, int] = {}
        """For each quantized value, the same numbers as floats."""
        self.composites: list[Step] = []
        """The calls whose expansions stand in `steps`."""
        self.containers: dict[int, Any] = {}
        """The sequences and the empty optional values, which have no Spec. They exist only while planning."""
        self.read_data = False
        """Whether a shape came from data that the plan's key does not hold, so that the plan serves this call only."""
        self.memory = 0
        self.work = 0
        """Spent on the values computed so far."""
        self.constant_bytes = 0
        self.calls: dict[Hashable, Call] = {}
        self._computed: dict[Hashable, list[Array]] = {}
        self._fills: dict[tuple[Spec, float, bool], int] = {}
        self._constants: dict[Hashable, int] = {}
        self._made: dict[Hashable, tuple[int, ...]] = {}
        self._recipes: dict[Call, Recipe] = {}
        self._fed: dict[int, tuple[str, Given]] = {}
        self._born: dict[int, int] = {}
        self._keyed: set[int] = set()
        self._size = graph.size
        self.key: int | None = None
        """The input that random ops draw from, once one does."""
        self._seed = seed or Seed()
        self._draws = 0
        self.rounds: list[tuple[int, range]] = []
        """For each loop whose body is being traced, the value that is its round number, and what that may be."""

    @property
    def own_bytes(self) -> int:
        return (len(self.steps) + len(self.specs)) * BYTES_PER_STEP + (len(self.calls) + 2) * BYTES_PER_CALL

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

    def next_key(self) -> int:
        """Each call that draws has a key of its own, so no two are merged."""
        if self.key is None:
            self.key = self.fresh()
            self.feed(self.key, "seed", self._seed.key())
        self._draws += 1
        key = self.apply("Add", self.key, self.constant(np.array([0, 0, self._draws - 1], np.uint64)))
        for depth, (number, _) in enumerate(self.rounds, 1):
            stride = self.constant(np.array([0, pow(_GOLDEN, depth, 2**64), 0], np.uint64))
            key = self.apply("Add", key, self.apply("Mul", self.cast(number, np.dtype(np.uint64)), stride))
        return key

    def placeholder(self, spec: Spec, chained: bool) -> int:
        """A value that no step makes. It stands for one of a stack, or for a value in any round of a loop."""
        value = self.fresh()
        self.specs[value], self._born[value] = spec, len(self.steps)
        if chained:
            self.chained.add(value)
        return value

    def settle(self, value: int, dtype: DType | None = None) -> Spec:
        """The value's Spec. An input that has no dtype yet takes `dtype`, or else its natural one."""
        if value not in self.specs:
            _, given = self._fed[value]
            natural = BOOL if getattr(given, "boolean", False) else FLOAT64
            self.specs[value] = Spec(natural if dtype is None else dtype, given.shape)
        return self.specs[value]

    def constant(self, array: Array) -> int:
        key = (spec_of(array), _contents(array))
        if key not in self._constants:
            self._constants[key] = self._new_constant(array)
        return self._constants[key]

    def _new_constant(self, array: Array) -> int:
        value = self.fresh()
        self.specs[value] = spec_of(array)
        self.known[value] = array
        self.foldable.add(value)
        self.constant_bytes += array.nbytes if any(array.strides) else array.itemsize
        return value

    def filled(self, spec: Spec, number: float, chained: bool = False) -> int:
        """A constant that takes no memory, whatever its shape."""
        if (key := (spec, number, chained)) not in self._fills:
            self._fills[key] = self._new_constant(np.broadcast_to(np.array(number, spec.dtype), spec.shape))
            if chained:
                self.chained.add(self._fills[key])
        return self._fills[key]

    def cast(self, value: int, dtype: DType) -> int:
        return value if self.specs[value].dtype == dtype else self.apply("Cast", value, to=dtype)

    def widened(self, value: int) -> int:
        return self.cast(value, widened(self.specs[value].dtype))

    def reshaped(self, value: int, shape: Shape) -> int:
        same = self.specs[value].shape == shape
        return value if same else self.apply("Reshape", value, self.constant(np.array(shape, INT64)), allowzero=True)

    def expanded(self, value: int, shape: Shape) -> int:
        same = self.specs[value].shape == shape
        return value if same else self.apply("Expand", value, self.constant(np.array(shape, INT64)))

    def apply(self, name: str, /, *inputs: int, **attrs: Any) -> int:
        """The result of a call that cannot fail."""
        op = find(name)
        return self.add(op, inputs, op.read_attrs(attrs), Origin())[0]

    def marked(self, value: int, output: int | None = None) -> int:
        """The value under a new number, which a derivative can be taken by."""
        output = self.fresh() if output is None else output
        if value in self.containers:
            self.containers[output] = self.containers[value]
            return output
        return self.add(MARK, [value], {}, Origin(), 1, (output,))[0]

    def stopped(self, value: int) -> int:
        """The value under a number through which no derivative passes."""
        if value in self.containers:  # Whoever named it is refused later.
            return value
        return self.add(STOP, [value], {}, Origin())[0]

    def settle_inputs(self, op: Op, inputs: Sequence[int | None]) -> None:
        """Give the inputs of a call that have no dtype yet the one that it demands."""
        demands: dict[str, DType] = {}
        for position, (port, value) in enumerate(zip(input_ports(op, len(inputs)), inputs, strict=False)):
            if value is not None and value not in self.specs and value not in self.containers:
                if port.variable not in demands:
                    boolean = getattr(self._fed[value][1], "boolean", False)
                    demands[port.variable] = self.demanded(op, inputs, position, boolean)
                self.settle(value, demands[port.variable])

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
        """Check one call and append it, or the steps of its expansion if the op is a composite.

        Returns its outputs. Unless `outputs` numbers them, they are those of an equal earlier step, or else new.
        """
        if op is PAIR or (self.twins and not (op.composite or op.unfold) and not self.twins.keys().isdisjoint(inputs)):
            return add_with_twins(self, op, inputs, attrs, origin, output_count, outputs)
        return self.append(op, inputs, attrs, origin, output_count, outputs)

    def append(
        self,
        op: Op,
        inputs: Sequence[int | None],
        attrs: Mapping[str, Any],
        origin: Origin,
        output_count: int | None = None,
        outputs: tuple[int, ...] = (),
    ) -> tuple[int, ...]:
        """As `add`, with no regard to twins."""
        checkpoint()
        if op.unfold:
            return self._renumbered(op.unfold(self, inputs, attrs, origin, output_count), outputs)
        if self.containers and not self.containers.keys().isdisjoint(inputs):
            if op is find("Identity"):
                return self._renumbered([x for x in inputs if x is not None], outputs)
            detail = f"{op.name} takes tensors, but it is given a sequence or an empty optional value."
            raise origin.blame(OpError("unsupported_dtype", detail))
        if output_count is None and not op.outputs[-1].variadic:
            output_count = op.fewest_outputs
        specs, values = self.specs, [*inputs, *[None] * (len(op.inputs) - len(inputs))]
        arguments: list[Tensor | None] = []
        key: list[Hashable] = [op, output_count, repr(attrs) if attrs else ""]
        foldable = True
        for position, port in enumerate(input_ports(op, len(values))):
            if (value := values[position]) is None:
                arguments.append(None)
                key.append(None)
                continue
            if value not in specs:
                self.settle_inputs(op, values)
            spec = specs[value]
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
        derivatives = tuple([k for k, x in enumerate(values) if x in self.chained]) if self.chained else ()
        call = self._call((*key, derivatives), op, arguments, attrs, origin, output_count, derivatives)
        if op.composite:
            results = self.expand(call, values, origin)
            self.composites.append(Step(call, tuple(values), results, origin))
            return self._renumbered(results, outputs)
        step_key = (call, *values)
        if not outputs and step_key in self._made:
            return self._made[step_key]
        outputs = outputs or tuple([self.fresh() for _ in call.outputs])
        self._made.setdefault(step_key, outputs)
        if derivatives:
            self.chained.update(outputs)
        for output, spec in zip(outputs, call.outputs, strict=True):
            specs[output], self.maker[output] = spec, len(self.steps)
        self.steps.append(Step(call, tuple(values), outputs, origin))
        if not len(self.steps) % _STEPS_PER_CLAIM:  # A few nodes may expand, or be differentiated, into any number.
            self.budget.claim(self.memory + self.own_bytes + self.constant_bytes, self.work)
        if foldable and call.written <= FOLDED_ELEMENTS and call.work <= FOLDED_WORK:
            self.foldable.update(outputs)
        return outputs

    def _renumbered(self, results: Sequence[int], outputs: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.marked(x, output=own) for x, own in zip(results, outputs, strict=False)) or tuple(results)

    def expand(self, call: Call, inputs: Sequence[int | None], origin: Origin) -> tuple[int, ...]:
        """Append the steps of the call's decomposition. Half precision is widened for them, and rounded once."""
        if not call.written:
            return tuple(self.filled(spec, 0) for spec in call.outputs)
        if call not in self._recipes:
            try:
                self._recipes[call] = Recipe(call.decomposed(), f"the decomposition of {call.op.name}")
            except OpError as error:
                raise origin.blame(error)  # noqa: B904
        return expansion(self, self._recipes[call], call, inputs, origin)

    def _call(
        self,
        key: Hashable,
        op: Op,
        arguments: Sequence[Tensor | None],
        attrs: Mapping[str, Any],
        origin: Origin,
        output_count: int | None,
        derivatives: tuple[int, ...],
    ) -> Call:
        """Layers repeat, so equal calls are checked and costed once."""
        if (call := self.calls.get(key)) is None:
            try:
                call = Call(op, arguments, attrs, output_count, derivatives)
            except OpError as error:
                if error.loc == ("num_outputs",) and origin.label:
                    error.loc = ("outputs",)
                raise origin.blame(error)  # noqa: B904
            # The repr of an array leaves elements out.
            if not any(isinstance(attribute, np.ndarray) for attribute in attrs.values()):
                self.calls[key] = call
        return call

    def steps_behind(self, values: Iterable[int], stop: Container[int], since: int = 0) -> list[Step]:
        """In running order, the steps from index `since` on that `values` need, looking behind none in `stop`."""
        needed: set[int] = set()
        steps, pending = self.steps, list[Any](values)
        while pending:
            value = pending.pop()
            if value not in stop and (index := self.maker.get(value, -1)) >= since and index not in needed:
                needed.add(index)
                pending += steps[index].inputs
        return [steps[index] for index in sorted(needed)]

    def steps_between(self, sources: Collection[int], results: Iterable[int]) -> list[Step]:
        """In running order, the steps that `results` need and that depend on any of `sources`."""
        since = min((self.maker.get(value, self._born.get(value, 0)) for value in sources), default=len(self.steps))
        reached, between = set(sources), []
        for step in self.steps_behind(results, (), since):
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
                between.append(step)
        return between

    def input_of(self, step: Step, position: int) -> Array:
        value = step.inputs[position]
        assert value is not None
        return self.value(value)

    def is_settled(self, value: int) -> bool:
        """Whether it depends on no placeholder, so that it can be computed now."""
        if not self._born or value in self.known:
            return True
        read = [x for step in self.steps_behind([value], self.known) for x in step.inputs]
        return self._born.keys().isdisjoint([value, *read])

    def value(self, wanted: int) -> Array:
        """Compute a value now, one step at a time, each claimed from the budget before it runs."""
        if not self.is_settled(wanted):
            raise UnsettledError
        for step in self.steps_behind([wanted], self.known) if wanted not in self.known else ():
            arrays = [None if value is None else self._data(value) for value in step.inputs]
            key = (step.call, *[None if array is None else _contents(array) for array in arrays])
            if key not in self._computed:
                self._computed[key] = self._compute(step, arrays)
            self.known.update(zip(step.outputs, self._computed[key], strict=True))
        return self._data(wanted)

    @np.errstate(all="ignore")
    def _compute(self, step: Step, arrays: Sequence[Array | None]) -> list[Array]:
        self.memory += sum(spec.nbytes for spec in step.call.outputs)
        self.spend(step.call.work, step.call.scratch)
        return step.compute(arrays)

    def spend(self, work: int, scratch: int = 0) -> None:
        """Charge for work that is about to be done while planning."""
        checkpoint()
        self.work += work
        self.budget.claim(self.memory + scratch, self.work)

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
