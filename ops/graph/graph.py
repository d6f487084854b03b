"""The graph form that an op, a graph in a request and an ONNX model all take."""

import heapq
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ops.core.call import MAX_OUTPUTS
from ops.core.errors import NotFoundError, OpError, Place, quoted, suggestion
from ops.core.registry import find
from ops.core.schema import Op, named_ports
from ops.core.spec import Spec, spec_of
from ops.graph.packings import Packings
from opserve.dtypes import Array, DType


class Origin(NamedTuple):
    """How an error names a node."""

    label: str = ""
    loc: Place = ()
    within: str = ""
    """The op whose decomposition the step is part of."""

    def inside(self, op: Op) -> "Origin":
        return self if self.within else self._replace(within=op.name)

    def blame(self, error: Exception) -> Exception:
        if isinstance(error, OpError) and self.within:
            error.detail, error.loc = f"In {self.within}, {error.detail}", ()
        if isinstance(error, OpError) and self.label and not error.detail.startswith(self.label):
            error.detail = f"{self.label}: {error.detail}"
            error.loc = (*self.loc, *error.loc) if self.loc else ()
        return error


class NamedNode(NamedTuple):
    """A node as users write it. An empty name, or None, skips an optional input or output."""

    op: str | Op
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]
    attrs: Mapping[str, Any]
    origin: Origin


class GraphNode(NamedTuple):
    """Values are numbered, and each is written once."""

    op: Op
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attrs: Mapping[str, Any]
    origin: Origin


class Declared(NamedTuple):
    """What a model says of an input or output. A dimension is a size, a name or unknown; so is the whole shape."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None


@dataclass(eq=False)
class Graph:
    inputs: dict[str, int]
    nodes: list[GraphNode]
    """In an order that can run."""
    names: dict[str, int]
    """The value that each name holds at the end, for the names that a caller may ask for."""
    outputs: tuple[str, ...]
    size: int
    """How many values are numbered."""
    weights: dict[int, Array] = field(default_factory=dict)
    """A model's stored values, and those that follow from them alone."""
    widened: dict[int, int] = field(default_factory=dict)
    """For a half-precision weight, the weight that holds it as float32."""
    declared: dict[str, Declared] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    """A classifier's text labels, which it gives as their indices here."""
    inner: dict[str, Declared] = field(default_factory=dict)
    """What is known of the inner values that a model exposes."""
    hides_internals: bool = False
    """Whether `names` leaves out a model's weights and inner values."""
    op: Op | None = None
    """Set if the graph is one call of this op. Its node's outputs are then numbered when the shapes are known."""
    output_count: int | None = None
    identity: Hashable = field(default_factory=object)
    """Stands for the graph in the keys of plans. Graphs built from the same description may share it."""
    written_bytes: int = 0
    """The size of the description, which a cached plan may keep alive."""
    deciding: tuple[str, ...] = field(init=False)
    """The inputs that go straight to a port that decides a shape."""
    without_gradient: frozenset[str] = field(init=False)
    """The inputs that are read only where there is no gradient."""
    weight_specs: dict[int, Spec] = field(init=False)
    is_elementwise: bool = field(init=False)
    """Whether any shape will do, as long as all inputs have it or are scalars."""
    packings: Packings = field(init=False)

    @property
    def subject(self) -> str:
        """What a sentence calls it."""
        return self.op.name if self.op else "The graph"

    def declared_inner(self, name: str) -> Declared | None:
        spec = self.weight_specs.get(self.names[name])
        return self.inner.get(name) if spec is None else Declared(*spec)

    def __post_init__(self) -> None:
        self.packings = Packings(sum(array.nbytes for array in self.weights.values()))
        self.weight_specs = {value: spec_of(array) for value, array in self.weights.items()}
        bound = self.weights or self.declared
        self.is_elementwise = not bound and all(node.op.elementwise and not node.op.validate for node in self.nodes)
        deciding, refusing, passing = (set[int | None]() for _ in range(3))
        for node in self.nodes:
            for (_, port), value in zip(named_ports(node.op.inputs, len(node.inputs)), node.inputs, strict=True):
                if port.decides_shape:
                    deciding.add(value)
                # A formula that has no gradient says why when it is asked for one.
                refuses = not node.op.differentiable(port) if self.op and not node.op.derives else port.no_gradient
                (refusing if refuses else passing).add(value)
        refusing -= passing
        self.deciding = tuple(name for name, value in self.inputs.items() if value in deciding)
        self.without_gradient = frozenset(name for name, value in self.inputs.items() if value in refusing)


def graph_of_op(op: Op, present: Sequence[bool], attrs: Mapping[str, Any], output_count: int | None = None) -> Graph:
    """One call of `op`, whose inputs and outputs have the schema's names."""
    op.check_arity(present)
    if output_count is not None and output_count > MAX_OUTPUTS:
        raise OpError("arity", f"An op gives at most {MAX_OUTPUTS} outputs.", ("num_outputs",))
    inputs = {name: index for index, (name, _) in enumerate(named_ports(op.inputs, len(present))) if present[index]}
    values = tuple(index if given else None for index, given in enumerate(present))
    node = GraphNode(op, values, (), op.read_attrs(attrs), Origin())
    return Graph(inputs, [node], {}, (), len(present), op=op, output_count=output_count)


def build_graph(
    inputs: Sequence[str],
    nodes: Sequence[NamedNode],
    outputs: Sequence[str],
    weights: Mapping[str, Array] | None = None,
) -> Graph:
    """Number the values and order the nodes.

    A node reads the latest earlier write of a name, so a name may be written again. If there is none, it reads the
    one later write, so nodes may come in any order.
    """
    weights = weights or {}
    names = {name: value for value, name in enumerate((*inputs, *weights))}
    given, size = dict(names), len(names)
    writes: dict[str, list[int]] = {}
    written: list[tuple[int, ...]] = []
    for node in nodes:
        written.append(tuple(range(size, size + len(node.outputs))))
        size += len(node.outputs)
        for name, value in zip(node.outputs, written[-1], strict=True):
            if name:
                writes.setdefault(name, []).append(value)

    numbered = []
    for node, values in zip(nodes, written, strict=True):
        try:
            numbered.append(_number(node, values, names, writes))
        except OpError as error:
            raise node.origin.blame(error) from None
        names.update((name, value) for name, value in zip(node.outputs, values, strict=True) if name)
    stored = {given[name]: array for name, array in weights.items()}
    return Graph({name: given[name] for name in inputs}, _ordered(numbered), names, tuple(outputs), size, stored)


def _number(
    node: NamedNode, outputs: tuple[int, ...], names: Mapping[str, int], writes: Mapping[str, list[int]]
) -> GraphNode:
    try:
        op = find(node.op) if isinstance(node.op, str) else node.op
    except NotFoundError as error:
        raise OpError(error.code, error.detail, ("op",)) from None
    op.check_arity([bool(name) for name in node.inputs])
    named_outputs = [name for name in node.outputs if name]
    if len(set(named_outputs)) < len(named_outputs):
        raise OpError("duplicate_name", "Two of its outputs have the same name.", ("outputs",))
    inputs: list[int | None] = []
    for index, name in enumerate(node.inputs):
        if not name:
            inputs.append(None)
        elif name in names:
            inputs.append(names[name])
        elif len(writes.get(name, ())) == 1:
            inputs.append(writes[name][0])
        elif name in writes:
            detail = f"It reads {quoted(name)} before any of the several nodes that write it."
            raise OpError("ambiguous_name", detail, ("inputs", index))
        else:
            detail = f"No input or node gives {quoted(name)}.{suggestion(name, {**names, **writes})}"
            raise OpError("unknown_name", detail, ("inputs", index))
    return GraphNode(op, tuple(inputs), outputs, op.read_attrs(node.attrs), node.origin)


def _ordered(nodes: list[GraphNode]) -> list[GraphNode]:
    """The nodes as near to their written order as their dependencies allow."""
    writer = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    waits = [{writer[value] for value in node.inputs if value in writer} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(waits):
        for source in sources:
            readers[source].append(index)
    ready = [index for index, sources in enumerate(waits) if not sources]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waits[reader].discard(index)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        # A stuck node may only hang on a cycle. Following what it waits for leads into the cycle itself.
        index, seen = next(index for index, sources in enumerate(waits) if sources), set()
        while index not in seen:
            seen.add(index)
            index = min(waits[index])
        raise nodes[index].origin.blame(OpError("cycle", "It is part of a cycle: it depends on its own output."))
    return ordered
