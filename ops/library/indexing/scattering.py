"""Writing by index."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops import Array, Draw, Sample, Shape, Spec, op, require
from ops.core.batching import Batching, Lane, Site, Stack, along
from ops.core.gradient import GO, Expression, Forward, Gradients, I, Lazy, Node, O, reshaped
from ops.core.spec import require_shape
from ops.library.adjoints import alike, filled
from ops.library.indexing.combining import combine_into, mean_with, overwritten, products_of_others
from ops.library.indexing.gathering import element_samples, index_tuples
from ops.library.indexing.places import (
    Places,
    check_tuples,
    element_places,
    elements_shape,
    scatter_scratch,
    scatter_work,
    tuple_places,
    tuples_shape,
)
from ops.library.zero_wins import chain_product
from opserve.dtypes import ALL, BOOL

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
UpdatesShape = Callable[..., Shape]

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter_into(target: Array, places: Places, updates: Array, reduction: Reduction) -> None:
    if reduction == "mean":
        target[...] = mean_with(target, places, updates)
    elif reduction == "none":
        # With a position for each element, a plain vector takes NumPy's fast path.
        rows = (-1,) if places.grid[2] == 1 else (-1, places.grid[2])
        target.reshape(rows)[places.positions] = updates.reshape(rows)
    else:
        combine_into(target, _COMBINE[reduction], places, updates)


def _updates_gradient(dy: Array, places: Places, data: Array | None, updates: Array | None) -> Array:
    gradient = places.picked(dy)
    if data is None or updates is None:
        gradient[:, overwritten(places)] = 0
        return gradient
    products = products_of_others(places, updates)
    products *= places.picked(data)
    return chain_product(products, gradient)


def _gathered(call: Forward, name: str, x: Expression) -> Node:
    """What the scatter `name` writes over in `x`. `call` is of that op or of its gradient op."""
    data, indices = call.inputs[:2]
    if name == "ScatterElements":
        return alike(call, "GatherElements", x, I(1))
    return Node("GatherND", x, I(1)) if indices.shape[-1] else Node("Expand", x, indices.shape[:-1] + data.shape)


def _gradient(name: str, call: Forward) -> Gradients:
    reduction, gather = call.attrs["reduction"], functools.partial(_gathered, call, name)

    def scatter(data: Expression, values: Expression, reduction: str = reduction) -> Node:
        return alike(call, name, data, I(1), values, reduction=reduction)

    zeros = filled(call.inputs[2], 0)
    if reduction == "add":
        return [GO(0), None, gather(GO(0))]
    if reduction == "none":
        return [scatter(GO(0), zeros), None, Node(f"{name}Gradient", GO(0), I(1))]
    if reduction == "mul":
        return [
            GO(0) * scatter(filled(call.inputs[0], 1), I(2)),
            None,
            Node(f"{name}Gradient", GO(0), I(1), I(0), I(2)),
        ]
    if reduction == "mean":
        share = scatter(GO(0), zeros)
        return [share, None, gather(share)]
    extreme = gather(O(0))
    ties = scatter(Node("ExtremeGradient", O(0), 1, I(0)), Node("ExtremeGradient", extreme, 1, I(2)), "add")
    share = GO(0) / ties
    return [Node("ExtremeGradient", O(0), share, I(0)), None, Node("ExtremeGradient", extreme, gather(share), I(2))]


def _second_gradient(name: str, call: Forward) -> Gradients:
    dy, _, data, updates = call.inputs
    if data is None:
        return alike(call, name, filled(dy, 0), I(1), GO(0))
    others = alike(call, f"{name}Gradient", filled(dy, 1), I(1), filled(dy, 1), I(3))
    total = alike(call, name, filled(dy, 0), I(1), GO(0) * others, reduction="add")
    places = _gathered(call, name, reshaped(Node("Range", np.array(0), dy.size, 1), dy.shape))
    change = _change_of_the_others(I(3), GO(0), places, updates.shape) if updates.size else None
    return [total * I(2), None, total * I(0), change and change * _gathered(call, name, I(0) * I(2))]


def _change_of_the_others(updates: Lazy, direction: Lazy, places: Lazy, shape: Shape) -> Lazy:
    """How the product of the other updates of each one's place changes along a direction. Nothing is divided.

    Sorted by place, that product is the one of the earlier updates of a run times the one of the later updates.
    """
    count = math.prod(shape)
    places = Node("TopK", reshaped(places, (count,)), [count], largest=False, num_outputs=2)
    order = places.output(1)
    updates, direction = (Node("Gather", reshaped(x, (count,)), order) for x in (updates, direction))

    def on_one_side(reverse: bool) -> tuple[Lazy, Lazy]:
        """The product and its change."""
        neighbours = Node("Pad", places, [-1, 1] if reverse else [1, -1], -1)
        inner = Node("Equal", places, neighbours)
        links = Node("Where", inner, updates, 0)

        def carried(terms: Lazy) -> Lazy:
            return Node("DiscountedCumSum", terms, 0, links, reverse=reverse)

        product = Node("Where", inner, carried(Node("Where", inner, 0, updates)), 1)
        return product, Node("Where", inner, carried(direction * product), 0)

    (before, d_before), (after, d_after) = on_one_side(False), on_one_side(True)
    return reshaped(Node("GatherGradient", d_before * after + before * d_after, order, shape=[count], axis=0), shape)


def _scatter_options(name: str, updates_shape: UpdatesShape) -> dict[str, Any]:
    def shape(data: Spec, indices: Spec, updates: Spec, *, reduction: str, **attrs: int) -> Shape:
        require_shape(updates, updates_shape(data.shape, indices, **attrs), "updates")
        require(reduction != "mean" or data.dtype != BOOL, "reduction", "cannot take the mean of booleans.")
        return data.shape

    def scratch(data: Spec, indices: Spec, updates: Spec, *, reduction: str) -> int:
        return scatter_scratch(data.size if reduction == "mean" else min(data.size, 8 * updates.size), indices, updates)

    return {
        "types": {"T": ALL},
        "onnx": True,
        "shape": shape,
        "flops": lambda data, indices, updates, *, reduction: 0 if reduction == "none" else updates.size,
        "work": lambda data, indices, updates: scatter_work(indices, updates) + 256 * data.size,
        "scratch": scratch,
        "gradient": functools.partial(_gradient, name),
    }


def _gradient_options(name: str, updates_shape: UpdatesShape) -> dict[str, Any]:
    def shape(dy: Spec, indices: Spec, data: Spec | None, updates: Spec | None, **attrs: int) -> Shape:
        picked = updates_shape(dy.shape, indices, **attrs)
        together = (data is None) == (updates is None)
        require(together, "updates", "needs both data and updates, or neither.", "missing_input")
        if data and updates:
            require_shape(data, dy.shape, "data")
            require_shape(updates, picked, "updates")
        return picked

    def picked(dy: Spec, indices: Spec, **attrs: int) -> tuple[Spec, Spec]:
        return indices, Spec(dy.dtype, updates_shape(dy.shape, indices, **attrs))

    return {
        "shape": shape,
        "work": lambda dy, indices, *_, **attrs: 2 * scatter_work(*picked(dy, indices, **attrs)),
        "scratch": lambda dy, indices, *_, **attrs: scatter_scratch(dy.size // 4, *picked(dy, indices, **attrs)),
        "gradient": functools.partial(_second_gradient, name),
        "gradient_of": name,
    }


_SCATTER_DOCS = """
data: The tensor to start from.
updates: The values to write.
reduction: How an element and all its updates combine. With none the last update wins. Ties of max and min share the
    gradient, and the mean of integers rounds down.
"""
_GRADIENT_DOC = """The gradient of {0}'s updates: for the reduction mul if data and updates are given, or else for none.

indices: As given to {0}.
data: As given to {0}.
updates: As given to {0}.
dupdates: The gradient with respect to the updates.
"""


_TENSORS = ("data", "updates", "dY")
_ELEMENT_BATCH = along(*_TENSORS, "indices", axes="axis")


def _tuple_stack(call: Stack) -> Lazy | None:
    """The stack goes last, where it is part of every slice that a tuple names."""
    if call.stacked[1]:
        return None
    last = {
        k: Node("Transpose", call.whole(k), perm=[*range(1, call.inputs[k].ndim + 1), 0])
        for k in call.positions(_TENSORS)
    }
    rank = call.outputs[0].ndim
    return Node("Transpose", *call.again(last), perm=[rank, *range(rank)])


def _tuple_lanes(call: Site) -> list[Lane]:
    """The axes within a slice, which all tensors but the indices end with."""
    tensors = call.positions(_TENSORS)
    return [
        Lane(
            [x.ndim - back if k in tensors else None for k, x in enumerate(call.inputs)], [call.outputs[0].ndim - back]
        )
        for back in range(1, call.inputs[0].ndim - call.inputs[1].shape[-1] + 1)
    ]


def _reduction(draw: Draw) -> str:
    return draw.choice("none", "mean", *_COMBINE)


def _element_samples(draw: Draw) -> Sample:
    read = element_samples(draw)
    return Sample(*read.inputs, draw.floats(read.inputs[1].shape), reduction=_reduction(draw), **read.attrs)


def _large_elements(draw: Draw) -> Sample:
    distinct = draw.rng.permuted(np.tile(np.arange(1024), (1024, 1)), axis=1)[:, :512]
    return Sample(draw.floats((1024, 1024)), distinct.copy(), draw.floats((1024, 512)), axis=1)


@op(
    "ScatterElements(data, indices: Tind, updates) -> output",
    doc="""The data with single elements updated: for each index, that in its own place but moved along one axis.

indices: Positions along the axis, negative from its end, in a tensor of the data's rank and the updates' shape.
axis: The axis to index."""
    + _SCATTER_DOCS,
    batch=_ELEMENT_BATCH,
    example=Sample([1.0, 2.0, 3.0, 4.0], [3, 0], [40.0, 10.0]),
    samples=_element_samples,
    large=_large_elements,
    **_scatter_options("ScatterElements", elements_shape),
)
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    result = data.copy()
    for rows, places in element_places(data.shape, indices, axis):
        _scatter_into(result[rows], places, updates[rows], reduction)
    return result


@op(
    "ScatterElementsGradient(dY, indices: Tind, data?, updates?) -> dupdates",
    doc=_GRADIENT_DOC.format("ScatterElements") + "axis: As given to ScatterElements.",
    batch=_ELEMENT_BATCH,
    **_gradient_options("ScatterElements", elements_shape),
)
def scatter_elements_gradient(
    dy: Array, indices: Array, data: Array | None, updates: Array | None, *, axis: int = 0
) -> Array:
    result = np.empty(indices.shape, dy.dtype)
    for rows, places in element_places(dy.shape, indices, axis):
        factors = [None if x is None else x[rows] for x in (data, updates)]
        places.aligned(result[rows])[...] = _updates_gradient(dy[rows], places, *factors)
    return result


def _tuple_updates_shape(shape: Shape, indices: Spec) -> Shape:
    return tuples_shape(shape, indices, shortest=0)


def _check_tuples(data: Array, indices: Array, *_: Array | None) -> None:
    check_tuples(data.shape, indices)


def _tuple_samples(draw: Draw) -> Sample:
    shape, leading = draw.shape(1, 3, smallest=1), draw.shape(0, 2)
    length = draw.choice(draw.integer(0, len(shape)), draw.integer(1, len(shape)))
    indices, updates = index_tuples(draw, leading, shape[:length]), draw.floats(leading + shape[length:])
    return Sample(draw.floats(shape), indices, updates, reduction=_reduction(draw))


def _large_tuples(draw: Draw) -> Sample:
    distinct = np.stack(np.divmod(draw.rng.permutation(16384)[:8192], 128), axis=-1)
    return Sample(draw.floats((128, 128, 64)), distinct, draw.floats((8192, 64)))


@op(
    "ScatterND(data, indices: Tind, updates) -> output",
    doc="""The data with the elements or slices updated that tuples of indices name.

indices: Tuples along the last axis, which index the data's leading axes."""
    + _SCATTER_DOCS,
    batch=Batching(_tuple_stack, _tuple_lanes),
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [[1]], [[30.0, 40.0]]),
    samples=_tuple_samples,
    when_empty=_check_tuples,
    large=_large_tuples,
    **_scatter_options("ScatterND", _tuple_updates_shape),
)
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    result = data.copy()
    _scatter_into(result, tuple_places(data.shape, indices), updates, reduction)
    return result


@op(
    "ScatterNDGradient(dY, indices: Tind, data?, updates?) -> dupdates",
    doc=_GRADIENT_DOC.format("ScatterND"),
    when_empty=_check_tuples,
    batch=Batching(_tuple_stack, _tuple_lanes),
    **_gradient_options("ScatterND", _tuple_updates_shape),
)
def scatter_nd_gradient(dy: Array, indices: Array, data: Array | None, updates: Array | None) -> Array:
    shape = indices.shape[:-1] + dy.shape[indices.shape[-1] :]
    return _updates_gradient(dy, tuple_places(dy.shape, indices), data, updates).reshape(shape)
