"""Reading by index. The gradients add up whatever was read from one place."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops import GO, Array, Draw, Forward, Gradients, I, Ints, Lazy, Node, Sample, Shape, Spec, op
from ops.core.batching import Batching, Lane, Site, Stack, along
from ops.core.spec import require_shape
from ops.library.adjoints import adjoint
from ops.library.indexing.combining import LANES, combine_into
from ops.library.indexing.places import (
    Places,
    check_tuples,
    checked_indices,
    element_places,
    elements_shape,
    scatter_scratch,
    scatter_work,
    slice_places,
    slices_shape,
    tuple_places,
    tuples_shape,
)
from ops.library.shape.arguments import checked_sizes
from ops.runtime.acts import do
from ops.runtime.layout import empty
from opserve.dtypes import ALL

PickedShape = Callable[..., Shape]

# The cost of reading one element from a place that is not in the cache.
_WORK_PER_READ = 1000


def _gather_options(name: str, picked_shape: PickedShape) -> dict[str, Any]:
    def shape(data: Spec, indices: Spec, **attrs: int) -> Shape:
        return picked_shape(data.shape, indices, **attrs)

    def gradient(call: Forward) -> Gradients:
        return Node(f"{name}Gradient", GO(0), I(1), shape=call.inputs[0].shape)

    return {
        "types": {"T": ALL},
        "onnx": True,
        "moves_data": True,
        "shape": shape,
        "work": lambda data, indices: _WORK_PER_READ * indices.size,
        "gradient": gradient,
        "replays": True,
    }


def _gradient_options(name: str, picked_shape: PickedShape) -> dict[str, Any]:
    def gradient_shape(dy: Spec, indices: Spec, *, shape: Ints, **attrs: int) -> Shape:
        require_shape(dy, picked_shape(checked_sizes(shape, "shape"), indices, **attrs), "dY")
        return shape

    return {
        "shape": gradient_shape,
        "flops": lambda dy, indices: dy.size,
        "work": lambda dy, indices: scatter_work(indices, dy),
        "scratch": lambda dy, indices, *, shape: scatter_scratch(min(math.prod(shape), 8 * dy.size), indices, dy),
        "gradient": adjoint(name, I(1)),
        "gradient_of": name,
    }


def _flattening_scratch(data: Spec, indices: Spec) -> int:
    return data.nbytes + 40 * indices.size


def _added_up(dy: Array, shape: Shape, places: Places) -> Array:
    return combine_into(np.zeros(shape, dy.dtype), np.add, places, dy, blank=True)


def indices_along(draw: Draw, shape: Shape, size: int) -> Array:
    return draw.integers(shape, -size, size - 1).astype(draw.choice(np.int32, np.int64))


def _slice_lanes(shape: Shape, indices: Spec, axis: int) -> list[Lane]:
    axis %= len(shape)
    others = [Lane([k], [k if k < axis else k + indices.ndim - 1]) for k in range(len(shape)) if k != axis]
    return others + [Lane([None, k], [axis + k]) for k in range(indices.ndim)]


def _tuple_lanes(shape: Shape, indices: Spec, batch_dims: int) -> list[Lane]:
    leading = [Lane([k if k < batch_dims else None, k], [k]) for k in range(indices.ndim - 1)]
    return leading + [
        Lane([k], [place]) for place, k in enumerate(range(batch_dims + indices.shape[-1], len(shape)), len(leading))
    ]


def _read_lanes(lanes: Callable[..., list[Lane]]) -> Callable[[Site], list[Lane]]:
    """Those of a gather, or of its gradient op, in which dY stands where the data did and the data is the result."""

    def of(call: Site) -> list[Lane]:
        found = lanes(**{"shape": call.inputs[0].shape, "indices": call.inputs[1], **call.attrs})
        return [Lane([*y, *x[1:]], x[:1]) for x, y in found] if "shape" in call.attrs else found

    return of


def _tuple_stack(call: Stack) -> list[Lazy]:
    shape = {"shape": (call.count, *call.outputs[0].shape)} if "shape" in call.attrs else {}
    return call.again({k: call.whole(k) for k in (0, 1)}, batch_dims=call.attrs["batch_dims"] + 1, **shape)


_TUPLE_BATCH = Batching(_tuple_stack, _read_lanes(_tuple_lanes))


def _gather_samples(draw: Draw) -> Sample:
    data = draw.floats(draw.shape(1, 3))
    axis = draw.axis(data.ndim)
    size = data.shape[axis]
    return Sample(data, indices_along(draw, draw.shape(0, 2) if size else (0,), size), axis=axis)


@op(
    "Gather(data, indices: Tind) -> output",
    scratch=lambda data, indices, *, axis: 32 * indices.size + data.nbytes // max(data.shape[axis], 1) * indices.size,
    batch=along(axes="axis")._replace(lanes=_read_lanes(_slice_lanes)),
    example=Sample([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], [2, 0, 2]),
    samples=_gather_samples,
    when_empty=lambda data, indices, *, axis: checked_indices(indices, data.shape[axis]),
    large=lambda draw: Sample(draw.floats((8192, 256)), draw.integers((32, 128), 0, 8191)),
    **_gather_options("Gather", slices_shape),
)
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    """The slices of the data that the indices name along one axis, as in an embedding look-up.

    data: The tensor to read.
    indices: Positions along the axis, negative from its end. Their shape takes the place of that axis.
    axis: The axis to index.
    """
    axis %= data.ndim
    result = empty((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), data.dtype)
    do(_pick_slices, data, indices, axis, result)
    return result


def _pick_slices(data: Array, indices: Array, axis: int, out: Array) -> None:
    if data.flags.c_contiguous and data.flags.aligned:
        slice_places(data.shape, indices, axis).picked(data, out)
        return
    index: tuple[slice | Array, ...] = (*[slice(None)] * axis, checked_indices(indices, data.shape[axis]))
    out[...] = data[index]  # `take` would first copy all of the data.


@op(
    "GatherGradient(dY, indices: Tind) -> dX",
    when_empty=lambda dy, indices, *, shape, axis: checked_indices(indices, shape[axis]),
    batch=along(axes="axis", shape="shape")._replace(lanes=_read_lanes(_slice_lanes)),
    **_gradient_options("Gather", slices_shape),
)
def gather_gradient(dy: Array, indices: Array, *, shape: Ints, axis: int = 0) -> Array:
    """Zeros, with each slice of dY added to the one that Gather read it from.

    indices: As given to Gather.
    shape: The shape of the data.
    axis: As given to Gather.
    """
    places = slice_places(shape, indices, axis)
    outer, _, inner = places.grid
    if outer == 1 or inner > LANES:
        return _added_up(dy, shape, places)
    # Slices that lie scattered in short runs are faster taken element by element.
    dy = places.aligned(dy)
    each = np.broadcast_to(places.positions[:, None], dy.shape)
    return gather_elements_gradient(dy, each, shape=places.grid, axis=1).reshape(shape)


def element_samples(draw: Draw) -> Sample:
    data = draw.floats(draw.shape(1, 3, smallest=1))
    axis = draw.axis(data.ndim)
    shape = [draw.choice(size, draw.integer(1, size)) for size in data.shape]
    shape[axis] = draw.size()
    return Sample(data, indices_along(draw, tuple(shape), data.shape[axis]), axis=axis)


@op(
    "GatherElements(data, indices: Tind) -> output",
    scratch=_flattening_scratch,
    batch=along("data", "indices", axes="axis"),
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [[0, 0], [1, 0]], axis=1),
    samples=element_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024)), draw.integers((1024, 512), 0, 1023), axis=1),
    **_gather_options("GatherElements", elements_shape),
)
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    """One element of the data for each index: that in the index's own place, but moved along one axis.

    data: The tensor to read.
    indices: Positions along the axis, negative from its end, in a tensor of the data's rank.
    axis: The axis to index.
    """
    do(_pick_elements, data, indices, axis, result := empty(indices.shape, data.dtype))
    return result


def _pick_elements(data: Array, indices: Array, axis: int, out: Array) -> None:
    for rows, places in element_places(data.shape, indices, axis):
        places.picked(data[rows], out[rows])


@op(
    "GatherElementsGradient(dY, indices: Tind) -> dX",
    batch=along("dY", "indices", axes="axis", shape="shape"),
    **_gradient_options("GatherElements", elements_shape),
)
def gather_elements_gradient(dy: Array, indices: Array, *, shape: Ints, axis: int = 0) -> Array:
    """Zeros, with each element of dY added to the one that GatherElements read it from.

    indices: As given to GatherElements.
    shape: The shape of the data.
    axis: As given to GatherElements.
    """
    dx = np.zeros(shape, dy.dtype)
    for rows, places in element_places(shape, indices, axis):
        combine_into(dx[rows], np.add, places, dy[rows], blank=True)
    return dx


def index_tuples(draw: Draw, leading: Shape, sizes: Shape) -> Array:
    bounds = np.array(sizes, np.int64)
    return draw.rng.integers(-bounds, bounds, (*leading, len(sizes))).astype(draw.choice(np.int32, np.int64))


def _gather_nd_samples(draw: Draw) -> Sample:
    shape = draw.shape(1, smallest=1)
    batch = draw.integer(0, len(shape) - 1)
    sizes = shape[batch : draw.integer(batch + 1, len(shape))]
    return Sample(draw.floats(shape), index_tuples(draw, shape[:batch] + draw.shape(0, 2), sizes), batch_dims=batch)


@op(
    "GatherND(data, indices: Tind) -> output",
    scratch=_flattening_scratch,
    batch=_TUPLE_BATCH,
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [[0, 1], [1, 1]]),
    samples=_gather_nd_samples,
    when_empty=lambda data, indices, *, batch_dims: check_tuples(data.shape, indices, batch_dims),
    large=lambda draw: Sample(draw.floats((128, 128, 64)), draw.integers((16384, 2), 0, 127)),
    **_gather_options("GatherND", tuples_shape),
)
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    """The elements or slices of the data that tuples of indices name.

    data: The tensor to read.
    indices: Tuples along the last axis, which index the data's leading axes after the batch axes.
    batch_dims: The number of leading axes that data and indices share.
    """
    result = empty(indices.shape[:-1] + data.shape[batch_dims + indices.shape[-1] :], data.dtype)
    do(_pick_tuples, data, indices, batch_dims, result)
    return result


def _pick_tuples(data: Array, indices: Array, batch_dims: int, out: Array) -> None:
    tuple_places(data.shape, indices, batch_dims).picked(data, out)


@op(
    "GatherNDGradient(dY, indices: Tind) -> dX",
    when_empty=lambda dy, indices, *, shape, batch_dims: check_tuples(shape, indices, batch_dims),
    batch=_TUPLE_BATCH,
    **_gradient_options("GatherND", tuples_shape),
)
def gather_nd_gradient(dy: Array, indices: Array, *, shape: Ints, batch_dims: int = 0) -> Array:
    """Zeros, with each part of dY added to the one that GatherND read it from.

    indices: As given to GatherND.
    shape: The shape of the data.
    batch_dims: As given to GatherND.
    """
    return _added_up(dy, shape, tuple_places(shape, indices, batch_dims))
