"""Margins added to a tensor or cut from it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ops import Array, Draw, Ints, Sample, Shape, Spec, Tensor, op, require
from ops.core.batching import Site, Stack, along
from ops.core.gradient import GO, Forward, Gradients, Lazy, Node, reshaped
from ops.core.spec import checked_axes
from ops.library.adjoints import alike, filled
from ops.library.shape.arguments import LARGE_IMAGES, SUM_WORK, listed, require_single
from ops.runtime.summation import accurate_sum
from opserve.dtypes import ALL, FLOAT64

Extension = Literal["reflect", "edge", "wrap"]


class Layout(NamedTuple):
    shape: Shape
    """Of the padded tensor."""
    kept: tuple[slice, ...]
    """The part of the input that is not cut off."""
    inner: tuple[slice, ...]
    """Where that part lies in the padded tensor."""


def _all_pads(rank: int, pads: Array, axes: Array | None) -> Ints:
    """The pads before every axis, then those after."""
    chosen = range(rank) if axes is None else checked_axes(listed(axes, "axes"), rank)
    amounts = listed(pads, "pads")
    require(len(amounts) == 2 * len(chosen), "pads", f"needs {2 * len(chosen)} pads, but got {len(amounts)}.")
    by_place = dict(zip([*chosen, *(rank + axis for axis in chosen)], amounts, strict=True))
    return tuple(by_place.get(place, 0) for place in range(2 * rank))


def _layout(shape: Shape, pads: Ints, extends: bool = False) -> Layout:
    padded, kept, inner = [], [], []
    for size, before, after in zip(shape, pads[: len(shape)], pads[len(shape) :], strict=True):
        require(size + before + after >= 0, "pads", f"cannot cut more than there is from the shape {list(shape)}.")
        length = max(size + min(before, 0) + min(after, 0), 0)
        padded.append(size + before + after)
        kept.append(slice(max(-before, 0), max(-before, 0) + length))
        inner.append(slice(max(before, 0), max(before, 0) + length))
    if extends and 0 not in padded:
        require(all(part.stop > part.start for part in kept), "pads", "can only fill an empty axis in constant mode.")
    return Layout(tuple(padded), tuple(kept), tuple(inner))


def _margins(padded: Array, inner: tuple[slice, ...]) -> Iterator[Array]:
    """Views that cover everything outside `inner` once."""
    for axis, part in enumerate(inner):
        for side in (slice(part.start), slice(part.stop, None)):
            if (margin := padded[(*inner[:axis], side)]).size:
                yield margin


def _pad_shape(data: Tensor, pads: Array, value: Tensor | None, axes: Array | None, *, mode: str) -> Shape:
    if value is not None:
        require_single(value, "constant_value")
    return _layout(data.shape, _all_pads(data.ndim, pads, axes), mode != "constant").shape


def _pad_gradient(call: Forward) -> Gradients:
    data, amounts, value, axes = call.inputs
    pads = _all_pads(data.ndim, amounts, axes)
    if call.attrs["mode"] != "constant":
        return Node("PadGradient", GO(0), pads=pads)
    return [
        # A cut past int64's range cannot be negated, and one place less cuts everything just as well.
        Node("Pad", GO(0), [min(-amount, 2**63 - 1) for amount in pads]),
        None,
        value and reshaped(Node("PadValueGradient", GO(0), pads=pads), value.shape),
    ]


def _pads_of(call: Site) -> tuple[Ints, Ints]:
    """Those before every axis and those after, in a call of Pad or of its gradient."""
    rank = call.inputs[0].ndim
    pads = call.attrs["pads"] if "pads" in call.attrs else _all_pads(rank, call.inputs[1], call.inputs[3])
    return pads[:rank], pads[rank:]


def _stack(call: Stack) -> list[Lazy] | None:
    if not call.only([0]):
        return None
    before, after = _pads_of(call)
    pads = [0, *before, 0, *after]
    return call.again(pads=pads) if "pads" in call.attrs else call.again({1: pads, 3: None})


def _padded_axes(call: Site) -> list[int]:
    return [axis for axis, widths in enumerate(zip(*_pads_of(call), strict=True)) if any(widths)]


_BATCH = along(acts_on=_padded_axes)._replace(stack=_stack)


def _samples(draw: Draw) -> Sample:
    mode = draw.choice("constant", "constant", "reflect", "edge", "wrap")
    x = draw.floats(draw.shape(0, 3, smallest=int(mode != "constant")))
    axes = draw.choice(None, draw.rng.permutation(x.ndim)[: draw.integer(0, x.ndim)] - draw.choice(0, x.ndim))
    sizes = x.shape if axes is None else [x.shape[axis] for axis in axes]
    pads = [draw.integer(-(size > 2), draw.choice(2, 9)) for size in (*sizes, *sizes)]
    return Sample(x, np.array(pads, np.int64), draw.choice(None, draw.floats(()), draw.floats((1,))), axes, mode=mode)


@op(
    "Pad(data, pads: int64, constant_value?, axes?: Tind) -> output",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=_pad_shape,
    decides_shape=["pads", "axes"],
    gradient=_pad_gradient,
    batch=_BATCH,
    example=Sample([[1.0, 2.0], [3.0, 4.0]], [0, 1, 0, 1], 9.0),
    samples=_samples,
    large=lambda draw: Sample(draw.floats(LARGE_IMAGES), [0, 0, 1, 1, 0, 0, 1, 1]),
)
def pad(
    data: Array,
    pads: Array,
    value: Array | None,
    axes: Array | None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """The input with margins around it.

    pads: The width before each axis, then the width after each. Negative widths cut, before anything is added.
    constant_value: What fills the margins in constant mode. By default 0.
    axes: The axes that pads speaks of. By default all.
    mode: Fill with a constant, a mirror image about the outermost element, that element, or the opposite side.
    """
    shape, kept, inner = _layout(data.shape, _all_pads(data.ndim, pads, axes))
    if mode != "constant" and data.ndim:
        widths = [(part.start, size - part.stop) for part, size in zip(inner, shape, strict=True)]
        return np.pad(data[kept], widths, mode)
    padded = np.empty(shape, data.dtype)
    padded[inner] = data[kept]
    for margin in _margins(padded, inner):
        margin[...] = 0 if value is None else value
    return padded


def _unpadded_shape(dy: Tensor, *, pads: Ints, mode: str = "constant") -> Shape:
    require(len(pads) == 2 * dy.ndim, "pads", f"needs {2 * dy.ndim} pads, but got {len(pads)}.")
    shape = _layout(dy.shape, tuple(-amount for amount in pads)).shape
    _layout(shape, pads, mode != "constant")
    return shape


def _fold_margin(margin: Array, inner: Array, mode: Extension) -> None:
    """Add the margin that follows `inner` along the first axis to the elements that it copied."""
    length = len(inner)
    if mode == "edge" or length == 1:
        inner, length, mode = inner[-1:], 1, "wrap"
    period = length if mode == "wrap" else 2 * length - 2
    if len(margin) > period:
        turns, rest = divmod(len(margin), period)
        wound = accurate_sum(margin[: turns * period].reshape(turns, period, *margin.shape[1:]), (0,))
        wound[:rest] += margin[turns * period :]
        margin = wound
    if mode == "reflect":
        mirrored, margin = margin[: length - 1], margin[length - 1 :]
        inner[-2::-1][: len(mirrored)] += mirrored
        inner = inner[1:]
    inner[: len(margin)] += margin


@op(
    "PadGradient(dY) -> dX",
    shape=_unpadded_shape,
    work=lambda dy: SUM_WORK * dy.size,
    batch=_BATCH,
    example=Sample([1.0, 2.0, 3.0, 4.0], pads=[1, 1], mode="edge"),
    gradient=lambda call: alike(call, "Pad", GO(0), call.attrs["pads"]),
    gradient_of="Pad",
)
def pad_gradient(dy: Array, *, pads: Ints, mode: Extension) -> Array:
    """The inner part of dY, with each element of the margins added to the one that it copied.

    pads: The width before every axis, then the width after every axis.
    mode: How Pad filled the margins.
    """
    dx = np.zeros(_unpadded_shape(dy, pads=pads), dy.dtype)
    if dy.size:
        _, kept, inner = _layout(dx.shape, pads)
        folded = dy.copy()
        for axis, part in enumerate(inner):
            line = np.moveaxis(folded[inner[:axis]], axis, 0)
            _fold_margin(line[part.stop :], line[part], mode)
            _fold_margin(line[: part.start][::-1], line[part][::-1], mode)
        dx[kept] = folded[inner]
    return dx


def _value_shape(dy: Spec, *, pads: Ints) -> Shape:
    _unpadded_shape(dy, pads=pads)
    return ()


def _in_margins(call: Forward) -> Gradients:
    dy, pads = call.inputs[0], call.attrs["pads"]
    inner = _layout(_unpadded_shape(dy, pads=pads), pads).inner
    bounds = [part.indices(size)[:2] for part, size in zip(inner, dy.shape, strict=True)]
    widths = [start for start, _ in bounds] + [size - stop for (_, stop), size in zip(bounds, dy.shape, strict=True)]
    return Node("Pad", filled(Spec(dy.dtype, tuple(stop - start for start, stop in bounds)), 0), widths, GO(0))


@op(
    "PadValueGradient(dY) -> dvalue",
    shape=_value_shape,
    scratch=lambda dy: 0,
    example=Sample([1.0, 2.0, 3.0, 4.0], pads=[1, 1]),
    gradient=_in_margins,
    gradient_of="Pad",
)
def pad_value_gradient(dy: Array, *, pads: Ints) -> Array:
    """The sum of dY over the margins.

    dvalue: The gradient with respect to Pad's constant_value.
    pads: The width before every axis, then the width after every axis.
    """
    inner = _layout(_unpadded_shape(dy, pads=pads), pads).inner
    return np.array(sum(margin.sum(dtype=FLOAT64) for margin in _margins(dy, inner)), FLOAT64)
