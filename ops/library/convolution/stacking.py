"""A stack of convolutions as one, with more images, more channels or more groups."""

import math
from typing import Any, Literal

from ops import Expression, I, Lazy, Node, Shape
from ops.core.batching import Batching, Lane, Stack
from ops.core.gradient import reshaped

Side = Literal["image", "filters", "features"]

# What the first two axes of each side count: n images, g groups, and in each group c channels in and m out.
_AXES = {"image": ("n", "gc"), "filters": ("gm", "c"), "features": ("n", "gm")}


def convolution_batching(first: Side, second: Side, result: Side) -> Batching:
    """For an op that makes one side from the two others."""

    def stack(call: Stack) -> Lazy | None:
        stacked = {side for side, flag in zip((first, second), call.stacked, strict=False) if flag}
        if not stacked:
            return None
        one, group = call.outputs[0], call.attrs["group"]
        shapes = {first: call.inputs[0].shape, second: call.inputs[1].shape, result: one.shape}
        image, filters = shapes["image"], shapes["filters"]
        sizes = {"n": image[0], "g": group, "c": filters[1], "m": filters[0] // group, "s": call.count}
        # The stack joins the count that its sides have, and any other side lacks.
        (joined,) = [
            k for k in "ngcm" if {side for side, axes in _AXES.items() if k in "".join(axes)} == {*stacked, result}
        ]

        def layout(side: Side, spatial: Shape) -> tuple[str, Shape]:
            axes = [axis.replace(joined, f"s{joined}") for axis in _AXES[side]]
            return "".join(axes), (*[math.prod(sizes[k] for k in axis) for axis in axes], *spatial)

        def moved(term: Lazy, old: str, new: str, spatial: Shape) -> Lazy:
            if old == new:
                return term
            order = [*map(old.index, new), *range(len(old), len(old) + len(spatial))]
            return Node("Transpose", reshaped(term, (*[sizes[k] for k in old], *spatial)), perm=order)

        inputs: dict[int, Expression] = {}
        for position, side in enumerate((first, second)):
            if side in stacked:
                order, shape = layout(side, spatial := call.inputs[position].shape[2:])
                inputs[position] = reshaped(moved(I(position), "s" + "".join(_AXES[side]), order, spatial), shape)
        order, shape = layout(result, one.shape[2:])
        attrs: dict[str, Any] = {"group": group * call.count} if joined == "g" else {}
        if "input_shape" in call.attrs:
            attrs["input_shape"] = shape
        bias_apart = any(call.inputs[2:]) and (joined != "n" or call.stacked[2])
        (y,) = call.again(inputs | ({2: None} if bias_apart else {}), **attrs)
        y = moved(y, order, "s" + "".join(_AXES[result]), one.shape[2:])
        if not bias_apart:
            return y
        return reshaped(y, (call.count, *one.shape)) + reshaped(I(2), (-1, 1, one.shape[1], *[1] * (one.ndim - 2)))

    lanes = [] if result == "filters" else [Lane([0], [0])]
    return Batching(stack, lambda call: lanes)
