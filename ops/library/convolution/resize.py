"""Resize, as one resampling for each axis that changes."""

import math
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from ops import Array, Draw, Ints, Sample, Shape, Spec, op, require
from ops.core.batching import Site, Stack, along, past_the_stack
from ops.core.gradient import GO, Forward, Gradients, I, Lazy, Node
from ops.core.methods import Method, Setting
from ops.core.spec import checked_axes, require_shape
from ops.library.adjoints import adjoint
from ops.library.convolution.interpolation import Sampling, Stretch, resample, take_along
from opserve.dtypes import ALL, BOOL, FLOAT32, FLOAT64, FLOATS, DType

Transformation = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]
Policy = Literal["stretch", "not_larger", "not_smaller"]
Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_DOC = """
roi: For tf_crop_and_resize, the start of the crop on each axis and then the ends, as fractions of the axis.
scales: The factor for each axis; the new size is rounded down. Give this or `sizes`.
sizes: The new size of each axis.
antialias: Widen the linear or cubic filter when shrinking, so that every input cell counts.
axes: The axes that roi, scales and sizes describe, all by default.
coordinate_transformation_mode: How the position of an output cell maps to a position in X.
cubic_coeff_a: The slope of the cubic filter at a distance of one cell.
exclude_outside: Drop the filter's cells that lie outside X and rescale the rest, in place of repeating the edge.
extrapolation_value: The result where a crop reaches outside X.
keep_aspect_ratio_policy: Meet `sizes` exactly, or use one scale for all axes that stays within them or covers them.
mode: The filter.
nearest_mode: How the nearest mode rounds a position.
input_shape: The shape of X.
"""


def _crops(roi: Array | None, count: int, sampling: Sampling) -> list[list[float]]:
    if sampling.coordinate_transformation_mode != "tf_crop_and_resize" or roi is None or not roi.size:
        return [[0.0, 1.0]] * count
    require_shape(roi, (2 * count,), "roi")
    bounds = roi.astype(FLOAT64)
    require((np.abs(bounds) < 1e30).all(), "roi", "needs finite numbers below 1e30 in roi.", "invalid_value")
    return list(bounds.reshape(2, count).T.tolist())


def _by_scales(old: list[int], scales: Array) -> list[tuple[int, float, float]]:
    require_shape(scales, (len(old),), "scales")
    require(((scales > 0) & (scales < 2.0**56)).all(), "scales", "needs positive, finite scales.", "invalid_value")
    # The product is rounded as the scale was, so that 0.7 of 10 cells is 7.
    return [
        (int(FLOAT32.type(size * scale) if size * max(scale, 1) < 2**24 else size * scale), scale, 1)
        for size, scale in zip(old, scales.tolist(), strict=True)
    ]


def _by_sizes(old: list[int], sizes: Array, policy: str) -> list[tuple[int, float, float]]:
    require_shape(sizes, (len(old),), "sizes")
    require((sizes >= 0).all(), "sizes", "needs sizes that are not negative.", "invalid_value")
    pairs = list(zip(sizes.tolist(), old, strict=True))
    require(all(size or not new for new, size in pairs), "sizes", "cannot give cells to an empty axis of X.")
    if policy == "stretch":
        return [(new, new, size) for new, size in pairs]
    ratios = [Fraction(new, size) for new, size in pairs if size] or [Fraction(1)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(scale * size + Fraction(1, 2)), scale.numerator, scale.denominator) for size in old]


def _stretches(
    shape: Shape,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    axes: Ints | None,
    policy: str,
    sampling: Sampling,
) -> list[Stretch]:
    """The axes that change, those that shrink most first, so that no partial result outgrows both ends."""
    chosen = range(len(shape)) if axes is None else checked_axes(axes, len(shape))
    old = [shape[axis] for axis in chosen]
    # Exporters write an empty tensor for the one that they leave out.
    if sizes is not None and (sizes.size or not old):
        require(scales is None or not scales.size, "sizes", "takes scales or sizes, but not both.", "arity")
        targets = _by_sizes(old, sizes, policy)
    else:
        require(scales is not None, "scales", "needs scales or sizes.", "arity")
        targets = _by_scales(old, np.asarray(scales))
    crops = _crops(roi, len(old), sampling)
    stretches = [
        Stretch(axis, size, *target, start, end)
        for axis, size, target, (start, end) in zip(chosen, old, targets, crops, strict=True)
    ]
    changing = [stretch for stretch in stretches if stretch.size and not stretch.idle]
    return sorted(changing, key=lambda s: (s.length / s.size, s.axis if s.length < s.size else -s.axis))


def _sampling(
    x: Spec, roi: Array | None, scales: Array | None, sizes: Array | None, **attrs: Any
) -> tuple[Sampling, list[Stretch]]:
    sampling, policy = Sampling(*(attrs[name] for name in Sampling._fields)), attrs["keep_aspect_ratio_policy"]
    return sampling, _stretches(attrs.get("input_shape", x.shape), roi, scales, sizes, attrs["axes"], policy, sampling)


def _read(
    x: Spec, roi: Array | None, scales: Array | None, sizes: Array | None, **attrs: Any
) -> tuple[Shape, Shape, list[int]]:
    """For the rules of both ops: the shapes of X and Y, and the numbers of weights and of products on the way."""
    before: Shape = attrs.get("input_shape", x.shape)
    require(min(before, default=0) >= 0, "input_shape", "needs input_shape to have no negative size.")
    sampling, stretches = _sampling(x, roi, scales, sizes, **attrs)
    shape, weights, products = list(before), 0, 0
    for stretch in stretches:
        shape[stretch.axis] = stretch.length
        weights += stretch.length * stretch.taps(sampling) + stretch.size
        products += math.prod(shape) * stretch.taps(sampling)
    return before, tuple(shape), [weights, products]


def _work(*inputs: Any, **attrs: Any) -> int:
    before, after, (weights, products) = _read(*inputs, **attrs)
    return 8000 * weights + 200 * products + 200 * sum(map(int.__ne__, before, after)) * math.prod(before)


def _scratch(x: Spec, *others: Any, **attrs: Any) -> int:
    before, after, (weights, _) = _read(x, *others, **attrs)
    itemsize = x.dtype.itemsize if attrs["mode"] == "nearest" and "input_shape" not in attrs else 8
    return 600 * min(weights, 1 << 16) + 80 * weights + 3 * itemsize * max(math.prod(before), math.prod(after))


def _changing(call: Site) -> list[int]:
    return [stretch.axis for stretch in _sampling(*call.inputs, **call.attrs)[1]]


def _stack(call: Stack) -> list[Lazy]:
    axes = range(call.inputs[0].ndim) if call.attrs["axes"] is None else call.attrs["axes"]
    shape = {"input_shape": (call.count, *call.outputs[0].shape)} if "input_shape" in call.attrs else {}
    return call.again(axes=past_the_stack(axes), **shape)


_SHARED: dict[str, Any] = {
    "decides_shape": ["roi", "scales", "sizes"],
    "no_gradient": ["roi", "scales"],
    "flops": lambda *inputs, **attrs: 0 if attrs["mode"] == "nearest" else 2 * _read(*inputs, **attrs)[2][1],
    "batch": along(acts_on=_changing)._replace(stack=_stack),
    "work": _work,
    "scratch": _scratch,
}


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1, 4)
    axes = [int(axis) - draw.choice(0, len(shape)) for axis in draw.rng.permutation(len(shape))[: draw.integer(1, 3)]]
    attrs: dict[str, Any] = {"axes": axes} if draw.flag() else {}
    old = [shape[axis] for axis in attrs.get("axes", range(len(shape)))]
    attrs |= {
        "mode": draw.choice(*get_args(Mode)),
        "coordinate_transformation_mode": draw.choice(*get_args(Transformation)),
        "nearest_mode": draw.choice(*get_args(Rounding)),
        "keep_aspect_ratio_policy": draw.choice("stretch", *get_args(Policy)),
        "antialias": draw.flag(),
        "exclude_outside": draw.flag(),
        "cubic_coeff_a": draw.choice(-0.5, -0.75),
        "extrapolation_value": draw.choice(0.0, 3.0),
    }
    roi = np.repeat([0.0, 1.0], len(old)) + draw.integers((2 * len(old),), -2, 2) / 8 if draw.flag() else None
    if draw.flag():
        scales = np.array([draw.choice(0.5, 0.8, 1, 1.5, 2) for _ in old], FLOAT32)
        return Sample(draw.floats(shape), roi, scales, **attrs)
    return Sample(
        draw.floats(shape), roi, None, np.array([size and draw.integer(1, size + 2) for size in old]), **attrs
    )


def _gradients(forward: Forward) -> Gradients:
    return Node("ResizeGradient", GO(0), I(1), I(2), I(3), input_shape=forward.inputs[0].shape)


def _stored(values: Array, dtype: DType) -> Array:
    """Real numbers as `dtype`. Integers take the nearest value that they can hold."""
    if dtype in FLOATS:
        return values
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(np.rint(np.nan_to_num(values)).clip(low, np.nextafter(high + 1.0, 0)), dtype)


def _resized(x: Array, stretches: list[Stretch], sampling: Sampling, outside_value: float, exact_ties: bool) -> Array:
    y = x
    if sampling.mode == "nearest" or not stretches:
        for stretch in stretches:
            y = take_along(stretch.nearest(sampling), y, stretch.axis)
    else:
        y = x if x.dtype in FLOATS else x.astype(FLOAT64)
        for stretch in stretches:
            y = resample(y, stretch, sampling, exact_ties=exact_ties)
        y = _stored(y, x.dtype)
    for stretch in stretches:
        if (outside := stretch.outside(sampling)).size:
            y.swapaxes(0, stretch.axis)[outside] = _stored(np.array(outside_value), x.dtype)
    return y


def _planned(setting: Setting, x: Spec, *targets: Any, **attrs: Any) -> Method:
    sampling, stretches = _sampling(x, *targets, **attrs)
    # Integers are rounded, so a last bit would show.
    exact_ties = setting.ties_matter or x.dtype not in FLOATS
    name = "nearest" if sampling.mode == "nearest" else "sparse" if exact_ties else "bands"
    return Method(name, lambda x, *_: _resized(x, stretches, sampling, attrs["extrapolation_value"], exact_ties))


@op(
    "Resize(X, roi?: T2, scales?: float32, sizes?: int64) -> Y",
    doc=f"Resamples X to another size. Integers are interpolated in float64 and rounded to the nearest.\n{_DOC}",
    types={"T": ALL, "T2": FLOATS},
    shape=lambda *inputs, **attrs: _read(*inputs, **attrs)[1],
    **_SHARED,
    onnx=True,
    gradient=_gradients,
    method=_planned,
    example=Sample([[[[1.0, 2.0], [3.0, 4.0]]]], None, None, [1, 1, 2, 4], mode="linear"),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1, 64, 64, 64)), None, None, np.array([1, 64, 128, 128]), mode="linear"),
)
def resize(
    x: Array,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Array:
    sampling = Sampling(antialias, coordinate_transformation_mode, cubic_coeff_a, exclude_outside, mode, nearest_mode)
    stretches = _stretches(x.shape, roi, scales, sizes, axes, keep_aspect_ratio_policy, sampling)
    return _resized(x, stretches, sampling, extrapolation_value, exact_ties=True)


def _gradient_shape(dy: Spec, *others: Any, **attrs: Any) -> Shape:
    before, after, _ = _read(dy, *others, **attrs)
    require_shape(dy, after, "dY")
    return before


@op(
    "ResizeGradient(dY, roi?: T2, scales?: float32, sizes?: int64) -> dX",
    doc=f"Adds each element of dY to the cells that Resize read for it, with the same weights.\n{_DOC}",
    types={"T2": FLOATS},
    shape=_gradient_shape,
    **_SHARED,
    gradient=adjoint("Resize", I(1), I(2), I(3)),
    gradient_of="Resize",
)
def resize_gradient(
    dy: Array,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    *,
    input_shape: Ints,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Array:
    if not dy.size:
        return np.zeros(input_shape, dy.dtype)
    sampling = Sampling(antialias, coordinate_transformation_mode, cubic_coeff_a, exclude_outside, mode, nearest_mode)
    for stretch in reversed(_stretches(input_shape, roi, scales, sizes, axes, keep_aspect_ratio_policy, sampling)):
        dy = resample(dy, stretch, sampling, transposed=True)
    return dy
