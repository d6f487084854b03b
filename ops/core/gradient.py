"""Expressions over a call's inputs, outputs and output gradients: the language of gradient makers and composites."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ops.core.spec import Shape, Spec
from opserve.dtypes import Array, DType

if TYPE_CHECKING:
    from ops.core.schema import Op


def _operator(op: str, reflected: bool = False) -> Callable[["Lazy", "Expression"], "Node"]:
    return lambda term, other: Node(op, other, term) if reflected else Node(op, term, other)


class Lazy:
    """A tensor that is yet to be computed. Python's operators on it make nodes."""

    __array_ufunc__ = None  # An array on the left then leaves the operation to us.
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __pow__ = _operator("Pow")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> "Node":
        return Node("Neg", self)

    def __invert__(self) -> "Node":
        return Node("Not", self)


@dataclass(frozen=True)
class Wire(Lazy):
    role: Literal["I", "O", "GO", "KEY"]
    index: int

    def __str__(self) -> str:
        return f"{self.role}({self.index})"


@dataclass(frozen=True)
class Symbol(Wire):
    """An input with its dtype and shape, as a composite is given it."""

    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return Spec(self.dtype, self.shape).size


def I(index: int) -> Wire:
    """An input of the forward call. If the call left it out, the node that reads it leaves it out too."""
    return Wire("I", index)


def O(index: int) -> Wire:
    """An output of the forward call."""
    return Wire("O", index)


def GO(index: int) -> Wire:
    """The gradient that arrives at an output: zeros if none does."""
    return Wire("GO", index)


KEY = Wire("KEY", 0)
"""In a composite: what `ops.core.seeds.generator` draws from. Each call in each request has its own."""


class Node(Lazy):
    """A call of an op, given by name or as an object. It stands for its first output, and `node.output(k)` for another.

    An input is a wire, another node, an array, or numbers that take the dtype which the op demands. A gradient op
    inherits the forward call's attributes of the same name. A node that several expressions share runs once.
    """

    def __init__(self, op: "str | Op", /, *inputs: "Expression", num_outputs: int | None = None, **attrs: Any) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.num_outputs = num_outputs

    def output(self, index: int) -> "NodeOutput":
        return NodeOutput(self, index)


@dataclass(frozen=True)
class NodeOutput(Lazy):
    node: Node
    index: int


def reshaped(term: Lazy, shape: Shape) -> Lazy:
    if isinstance(term, Symbol) and term.shape == shape:
        return term
    return Node("Reshape", term, shape, allowzero=True)


Expression: TypeAlias = Lazy | Array | float | Sequence[float] | None


@dataclass(frozen=True)
class Forward:
    """What a gradient maker may know of the forward call. Half precision shows as float32, as the wires carry it."""

    inputs: Sequence[Any]
    """A Spec for each input; the array itself where it decides a shape; None where it is left out."""
    outputs: Sequence[Spec]
    attrs: Mapping[str, Any]
    flowing: Sequence[bool]
    """Whether a gradient arrives at each output."""
    wanted: Collection[int] | None = None
    """The positions of the inputs whose expressions will be used, if not all."""


# One expression for each input, in order; None, or a list that ends early, where nothing flows. The backward pass
# sums an expression over broadcast axes and casts it to the input's dtype.
Gradients: TypeAlias = Lazy | list[Expression]
GradientMaker: TypeAlias = Gradients | Callable[[Forward], Gradients]

STEP: Gradients = []
"""The gradient of a step function: zeros."""
