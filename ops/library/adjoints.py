"""What the gradient makers and batching rules of several families share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops import GO, Array, Expression, Forward, I, Lazy, Node, Shape, Spec
from ops.core.batching import Batching, Site, Stack
from ops.core.gradient import reshaped
from ops.core.registry import find


def alike(call: Forward | Site, name: str, /, *inputs: Expression, **attrs: Any) -> Node:
    """A call of the op `name`, with those attributes of `call` that it has too, unless `attrs` gives them."""
    shared = {key: value for key, value in call.attrs.items() if key in find(name).attrs}
    return Node(name, *inputs, **shared | attrs)


def adjoint(name: str, /, *others: Expression, **attrs: Any) -> Callable[[Forward], Node]:
    """The gradient maker of an op that is linear in its first input, and whose adjoint is the op `name`."""
    return lambda call: alike(call, name, GO(0), *others, **attrs)


def filled(spec: Spec, number: float) -> Array:
    """A constant that takes no memory, whatever its shape."""
    return np.broadcast_to(np.array(number, spec.dtype), spec.shape)


def times_slopes(kept: Callable[[Site], Shape], otherwise: Batching) -> Batching:
    """For a gradient op whose result is dY, in the shape `kept`, times slopes that a stack of dY can share."""

    def stack(call: Stack) -> Lazy | list[Lazy] | None:
        if not call.only(positions := call.positions(["dY"])):
            return otherwise.stack(call) if otherwise.stack else None
        (position,) = positions
        (slopes,) = call.again({position: filled(call.inputs[position], 1)})
        return slopes * reshaped(I(position), (call.count, *kept(call)))

    return otherwise._replace(stack=stack)
