"""The language of gradient makers: expressions over a call's inputs, outputs and output gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ops.core.spec import Spec
from opserve.dtypes import Array


@dataclass(frozen=True)
class Wire:
    role: Literal["I", "O", "GO"]
    index: int

    def __str__(self) -> str:
        return f"{self.role}({self.index})"


def I(index: int) -> Wire:
    """An input of the forward call. If the call left it out, the node that reads it leaves it out too."""
    return Wire("I", index)


def O(index: int) -> Wire:
    """An output of the forward call."""
    return Wire("O", index)


def GO(index: int) -> Wire:
    """The gradient that arrives at an output: zeros if none does."""
    return Wire("GO", index)


class Node:
    """A call of a registered op. It stands for its first output, and `node.output(k)` for another.

    An input is a wire, another node, an array, or numbers that take the dtype which the op demands. A gradient op
    inherits the forward call's attributes of the same name. A node that several expressions share runs once.
    """

    def __init__(self, op: str, /, *inputs: "Expression", num_outputs: int | None = None, **attrs: Any) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.num_outputs = num_outputs

    def output(self, index: int) -> "NodeOutput":
        return NodeOutput(self, index)


@dataclass(frozen=True)
class NodeOutput:
    node: Node
    index: int


Expression: TypeAlias = Wire | Node | NodeOutput | Array | float | Sequence[float] | None


@dataclass(frozen=True)
class Forward:
    """What a gradient maker may know of the forward call. Half precision shows as float32, as the wires carry it."""

    inputs: Sequence[Any]
    """A Spec for each input; the array itself where it decides a shape; None where it is left out."""
    outputs: Sequence[Spec]
    attrs: Mapping[str, Any]
    flowing: Sequence[bool]
    """Whether a gradient arrives at each output."""


# One expression for each input, in order; None, or a list that ends early, where nothing flows. The backward pass
# sums an expression over broadcast axes and casts it to the input's dtype.
Gradients: TypeAlias = Wire | Node | list[Expression]
GradientMaker: TypeAlias = Gradients | Callable[[Forward], Gradients]

STEP: Gradients = []
"""The gradient of a step function: zeros."""
