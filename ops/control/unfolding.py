"""What the ops of control flow share. They have no kernel: while a plan is made, each appends other steps."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ops.control.windows import moving_slice
from ops.core.declare import unlisted
from ops.core.errors import ArgumentError, OpError, require
from ops.core.registry import find
from ops.core.schema import Op, Port
from ops.graph.graph import Graph, Origin
from ops.graph.trace import Trace, UnsettledError
from opserve.dtypes import ALL, DType

Unfold = Callable[..., int | Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Place:
    """The node that is being unfolded."""

    trace: Trace
    origin: Origin

    def apply(self, op: Op, inputs: Sequence[int], **attrs: Any) -> tuple[int, ...]:
        return self.trace.add(op, inputs, op.read_attrs(attrs), self.origin)

    def tensor(self, value: int, name: str) -> int:
        is_tensor = value not in self.trace.containers
        require(is_tensor, name, f"needs {name} to be a tensor.", "unsupported_dtype")
        return value

    def scalar(self, value: int, name: str, kinds: str) -> int:
        """A tensor of one element, as a scalar. `kinds` are NumPy's letters for its dtypes."""
        spec = self.trace.specs[self.tensor(value, name)]
        what = "one bool" if kinds == "b" else "one integer"
        fits = spec.size == 1 and spec.dtype.kind in kinds
        require(fits, name, f"needs {name} to be {what}, but it is {spec.dtype.name} of shape {list(spec.shape)}.")
        return self.trace.reshaped(value, ())


def unfolding(signature: str, function: Unfold, decides_shape: Sequence[str] = ()) -> Op:
    """An op of models alone. The function takes a `Place`, the inputs' values and the attributes."""

    def unfold(
        trace: Trace, inputs: Sequence[int | None], attrs: Mapping[str, Any], origin: Origin, count: int | None
    ) -> Sequence[int]:
        try:
            made = function(Place(trace, origin), *inputs, *[None] * (len(op.inputs) - len(inputs)), **attrs)
            results = [made] if isinstance(made, int) else made
            fits = count is None or count <= len(results)
            require(fits, "num_outputs", f"gives {len(results)} outputs, but the node has {count}.")
        except ArgumentError as error:
            raise origin.blame(op.explain(error)) from None
        except OpError as error:
            raise error if error.code == "data_needed" else origin.blame(error)  # noqa: B904
        return results[:count]

    op = unlisted(signature, function, types={"T": ALL}, moves_data=True, decides_shape=decides_shape)
    return dataclasses.replace(op, unfold=unfold)


def with_inputs(op: Op, deciding: Sequence[bool]) -> Op:
    """The op for one node, with a port for each input, so that a plan's key can hold those that decide something."""
    dtypes = frozenset[DType](ALL)
    ports = [Port(f"input {k}", "", "T", dtypes, True, decides_shape=decides) for k, decides in enumerate(deciding)]
    return dataclasses.replace(op, inputs=tuple(ports))


def inlined(trace: Trace, graph: Graph, arguments: Sequence[int]) -> list[int]:
    """Append the nodes of an inner graph, and give its outputs."""
    own = dict(zip(graph.inputs.values(), arguments, strict=True))
    for op, inputs, outputs, attrs, origin in graph.nodes:
        sources = [None if x is None else own[x] for x in inputs]
        try:
            made = trace.add(op, sources, attrs, origin, len(outputs))
        except UnsettledError:
            if op is not find("Slice"):
                raise
            made = moving_slice(trace, sources, origin)
        own.update(zip(outputs, made, strict=True))
    return [own[graph.names[name]] for name in graph.outputs]


def is_callers_fault(error: OpError) -> bool:
    """Whether the steps do not fit their inputs, which is no fault if they never run."""
    return type(error) is OpError and error.code != "data_needed"
