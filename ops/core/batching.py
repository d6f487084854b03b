"""Batching rules: how an op does a stack of calls at once, and along which axes it keeps samples apart."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ops.core.gradient import Expression, I, Lazy, Node, reshaped
from ops.core.spec import Spec
from opserve.dtypes import Array

if TYPE_CHECKING:
    from ops.core.schema import Op


@dataclasses.dataclass(frozen=True)
class Site:
    """One call, as a batching rule sees it."""

    op: "Op"
    inputs: Sequence[Any]
    """A Spec for each input; the array itself where it decides a shape; None where it is left out."""
    outputs: Sequence[Spec]
    attrs: Mapping[str, Any]
    data: Callable[[int], Array] = dataclasses.field(kw_only=True)
    """Computes an input, for the lanes of an op that takes its axis as a tensor."""

    def positions(self, names: Sequence[str]) -> list[int]:
        """Where the given inputs of these ports are. With no names, those of the first port."""
        ports, names = self.op.inputs, names or [self.op.inputs[0].name]
        return [k for k, x in enumerate(self.inputs) if x is not None and ports[min(k, len(ports) - 1)].name in names]


@dataclasses.dataclass(frozen=True)
class Stack(Site):
    """`count` calls of one shape. Where `stacked[k]`, `I(k)` has an extra first axis; the other inputs are shared."""

    count: int
    stacked: Sequence[bool]

    def only(self, positions: Sequence[int]) -> bool:
        """Whether every other input is shared."""
        return not any(stacked and k not in positions for k, stacked in enumerate(self.stacked))

    def whole(self, position: int) -> Lazy:
        """An input with the extra axis, repeated along it if it is shared."""
        wire = I(position)
        return wire if self.stacked[position] else Node("Expand", wire, (self.count, *self.inputs[position].shape))

    def aligned(self, position: int, rank: int) -> Lazy:
        """An input that broadcasts against stacks of tensors of this rank as it did against one."""
        shape = self.inputs[position].shape
        if not self.stacked[position] or len(shape) == rank:
            return I(position)
        return reshaped(I(position), (self.count, *[1] * (rank - len(shape)), *shape))

    def again(self, inputs: Mapping[int, Expression] | None = None, /, **attrs: Any) -> list[Lazy]:
        """The outputs of the same call with some inputs, by position, and some attributes changed."""
        arguments = [(inputs or {}).get(k, I(k)) for k in range(len(self.inputs))]
        node = Node(self.op, *arguments)
        node.attrs, node.num_outputs = {**self.attrs, **attrs}, len(self.outputs)
        return [node.output(k) for k in range(len(self.outputs))]


class Lane(NamedTuple):
    """An axis of each input and output, such that a slice of the outputs reads only the same slice of the inputs.

    None, or a list that ends early, marks an input that every slice may read and an output that mixes the slices.
    """

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]


class Batching(NamedTuple):
    stack: Callable[[Stack], Lazy | list[Lazy] | None] | None = None
    """Every call's outputs, which are then reshaped to [count, …]. Where it gives None, the calls run one by one."""
    lanes: Callable[[Site], Iterable[Lane]] | None = None
    """The proof that samples are independent rests on these."""
    keeps_order: bool = False
    """In place of `lanes`: the output holds the first input's elements, in their order."""
    inner: Callable[..., Sequence[Any]] | None = None
    """In place of `lanes`, for a step with steps inside. From the attributes, the stride of the samples in some inputs
    and their count, it gives what `independence.carried` finds for each output, or False if they mix."""


RESHAPING = Batching(lambda stack: I(0) if stack.only([0]) else None, keeps_order=True)


def past_the_stack(axes: Iterable[int]) -> list[int]:
    """The same axes of a tensor that has gained a first one."""
    return [int(axis) + int(axis >= 0) for axis in axes]


def along(
    *ports: str,
    axes: str | None = None,
    shape: str | None = None,
    acts_on: Callable[[Site], Iterable[int]] | None = None,
) -> Batching:
    """For an op that works along some axes and treats the others alike, as a softmax, a reduction or a concatenation.

    ports: The inputs that have those other axes, by default the first. Each, and each output, has either all axes
        or all but those that the op works along.
    axes: The attribute, or the input that decides a shape, which names the axes.
    shape: An attribute that holds the shape of such a tensor.
    acts_on: Gives the axes where `axes` may be left out, or does not say it all.
    """

    def named(site: Site) -> Any:
        assert axes
        return site.attrs[axes] if axes in site.attrs else site.inputs[site.op.input_position(axes) or 0]

    def acted(site: Site) -> list[int]:
        return [int(axis) for axis in (acts_on(site) if acts_on else np.ravel(named(site)) if axes else ())]

    def stack(stack: Stack) -> list[Lazy] | None:
        if not stack.only(positions := stack.positions(ports)):
            return None
        inputs: dict[int, Expression] = {k: stack.whole(k) for k in positions}
        attrs: dict[str, Any] = {shape: (stack.count, *stack.attrs[shape])} if shape else {}
        if axes is not None:
            if isinstance(given := named(stack), int):
                attrs[axes] = given + (given >= 0)
            elif axes in stack.attrs:
                attrs[axes] = past_the_stack(acted(stack))
            else:
                inputs[stack.op.input_position(axes) or 0] = past_the_stack(acted(stack))
        return stack.again(inputs, **attrs)

    def lanes(site: Site) -> Iterable[Lane]:
        positions = site.positions(ports)
        rank = max(x.ndim for x in (*[site.inputs[k] for k in positions], *site.outputs))
        others = sorted(set(range(rank)) - {axis % rank for axis in acted(site) if rank})
        for index, axis in enumerate(others):
            yield Lane(
                [(axis if x.ndim == rank else index) if k in positions else None for k, x in enumerate(site.inputs)],
                [axis if y.ndim == rank else index for y in site.outputs],
            )

    return Batching(stack, lanes)


def folding(*ports: str, shape: str | None = None) -> Batching:
    """For an op whose outputs and these inputs hold independent samples along axis 0, which the stack joins.

    shape: An attribute that holds the shape of such a tensor.
    """

    def joined(count: int, sizes: Sequence[int]) -> tuple[int, ...]:
        return (count * sizes[0], *sizes[1:])

    def stack(stack: Stack) -> list[Lazy] | None:
        if not stack.only(positions := stack.positions(ports)):
            return None
        inputs = {k: reshaped(stack.whole(k), joined(stack.count, stack.inputs[k].shape)) for k in positions}
        return stack.again(inputs, **({shape: joined(stack.count, stack.attrs[shape])} if shape else {}))

    def lanes(site: Site) -> list[Lane]:
        positions = site.positions(ports)
        return [Lane([0 if k in positions else None for k in range(len(site.inputs))], [0] * len(site.outputs))]

    return Batching(stack, lanes)


def _elementwise_stack(stack: Stack) -> list[Lazy]:
    rank, given = stack.outputs[0].ndim, [k for k, x in enumerate(stack.inputs) if x is not None]
    return stack.again({k: stack.aligned(k, rank) if stack.op.broadcast else stack.whole(k) for k in given})


def broadcast_lane(axis: int, shapes: Sequence[Sequence[int] | None], result: Sequence[int]) -> list[int | None]:
    """The axis of each shape that broadcasts to `axis` of `result`, or None where it is stretched."""
    back = axis - len(result)
    return [len(x) + back if x is not None and len(x) >= -back and x[back] == result[back] else None for x in shapes]


def broadcast_lanes(shapes: Sequence[Sequence[int] | None], result: Sequence[int]) -> list[Lane]:
    return [Lane(broadcast_lane(axis, shapes, result), [axis]) for axis in range(len(result))]


ELEMENTWISE = Batching(
    _elementwise_stack,
    lambda site: broadcast_lanes([None if x is None else x.shape for x in site.inputs], site.outputs[0].shape),
)
