"""A tensor cropped or padded about its centre."""

from ops import Array, Draw, Expression, Ints, Node, Sample, Shape, Spec, Symbol, composite, require
from opserve.dtypes import ALL


def _shape(x: Spec | Symbol, sizes: Array, *, axes: Ints | None) -> Shape:
    named = range(x.ndim) if axes is None else axes
    distinct = {axis % x.ndim for axis in named if -x.ndim <= axis < x.ndim}
    require(len(distinct) == len(named), "axes", f"needs distinct axes of input_data, which has {x.ndim}.")
    fits = sizes.shape == (len(named),) and (sizes >= 0).all()
    require(fits, "shape", f"needs shape to be a list of {len(named)} sizes, none of them negative.")
    wanted = {axis % x.ndim: int(size) for axis, size in zip(named, sizes, strict=True)}
    return tuple(wanted.get(axis, size) for axis, size in enumerate(x.shape))


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1, 3)
    axes = draw.choice(None, [draw.axis(len(shape))])
    return Sample(draw.floats(shape), [draw.size() for _ in axes or shape], axes=axes)


@composite(
    "CenterCropPad(input_data, shape: Tind) -> output_data",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    decides_shape=["shape"],
    shape=_shape,
    example=Sample([[1.0, 2.0, 3.0, 4.0]], [3, 2]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((8, 3, 256, 200)), [224, 224], axes=[2, 3]),
)
def center_crop_pad(x: Symbol, sizes: Array, *, axes: Ints | None = None) -> Expression:
    """The middle of the input, with zeros around it where it is too small. An odd cell is cut or added at the end.

    input_data: The tensor.
    shape: The new size of each of the axes.
    output_data: The tensor in its new shape.
    axes: The axes that change. By default all.
    """
    growth = [new - old for new, old in zip(_shape(x, sizes, axes=axes), x.shape, strict=True)]
    before = [more // 2 if more >= 0 else -(-more // 2) for more in growth]
    return (
        Node("Pad", x, [*before, *[more - first for more, first in zip(growth, before, strict=True)]])
        if any(growth)
        else x
    )
