"""The same elements in another order."""

from typing import Literal

import numpy as np

from ops import GO, Array, Draw, Forward, Gradients, Ints, Node, Sample, Shape, Tensor, op, require
from ops.core.batching import Batching, Lane, Site, folding
from ops.library.adjoints import adjoint
from ops.library.shape.arguments import LARGE_IMAGES
from ops.library.shape.reshaping import VIEW
from opserve.dtypes import ALL

Mode = Literal["DCR", "CRD"]

# Blocks up to this wide are copied a column at a time, since NumPy is slow when its innermost loop is short.
_NARROW_BLOCK = 8


def _transpose_shape(data: Tensor, *, perm: Ints | None) -> Shape:
    if perm is None:
        return data.shape[::-1]
    complete = sorted(perm) == list(range(data.ndim))
    require(complete, "perm", f"needs perm to name each of the {data.ndim} axes once, counting from 0.", "invalid_axis")
    return tuple(data.shape[axis] for axis in perm)


def _transpose_gradient(call: Forward) -> Gradients:
    perm = call.attrs["perm"]
    return Node("Transpose", GO(0), perm=perm and np.argsort(perm).tolist())


def _transpose_samples(draw: Draw) -> Sample:
    x = draw.floats(draw.shape())
    return draw.choice(Sample(x), *[Sample(x, perm=draw.rng.permutation(x.ndim).tolist())] * 3)


def _order(call: Site) -> list[int]:
    rank, perm = call.inputs[0].ndim, call.attrs["perm"]
    return [*reversed(range(rank))] if perm is None else [axis % rank for axis in perm]


@op(
    "Transpose(data) -> transposed",
    shape=_transpose_shape,
    gradient=_transpose_gradient,
    batch=Batching(
        lambda call: call.again(perm=[0, *[axis + 1 for axis in _order(call)]]),
        lambda call: [Lane([axis], [place]) for place, axis in enumerate(_order(call))],
    ),
    example=[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]],
    samples=_transpose_samples,
    large=lambda draw: Sample(draw.floats((8, 128, 16, 64)), perm=[0, 2, 1, 3]),
    **VIEW,
)
def transpose(data: Array, *, perm: Ints | None = None) -> Array:
    """The input with its axes in another order.

    transposed: The rearranged tensor.
    perm: For each axis of the result, the input's axis that it is. By default the axes are reversed.
    """
    return data.transpose(perm)


def _require_images(x: Tensor, blocksize: int) -> None:
    require(x.ndim == 4, "input", f"needs input to have the axes N, C, H and W, but it has the shape {list(x.shape)}.")
    require(blocksize >= 1, "blocksize", "needs a blocksize of 1 or more.")


def _paired_columns(deep: Array, wide: Array, blocksize: int, mode: Mode) -> list[tuple[Array, Array]]:
    """Pairs of views of the two layouts that hold the same elements. Splitting an axis never copies."""
    batch, channels, height, width = len(wide), wide.shape[1], *deep.shape[2:]
    wide = wide.reshape(batch, channels, height, blocksize, width, blocksize)
    if mode == "DCR":
        deep = deep.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        deep = deep.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    if blocksize > _NARROW_BLOCK:
        return [(deep, wide)]
    return [(deep[..., column], wide[..., column]) for column in range(blocksize)]


def _wide_shape(x: Tensor, *, blocksize: int) -> Shape:
    _require_images(x, blocksize)
    batch, channels, height, width = x.shape
    require(channels % blocksize**2 == 0, "blocksize", f"needs the square of blocksize to divide {channels} channels.")
    return batch, channels // blocksize**2, height * blocksize, width * blocksize


def _deep_shape(x: Tensor, *, blocksize: int) -> Shape:
    _require_images(x, blocksize)
    batch, channels, height, width = x.shape
    divides = height % blocksize == width % blocksize == 0
    require(divides, "blocksize", f"needs blocksize to divide the height {height} and the width {width}.")
    return batch, channels * blocksize**2, height // blocksize, width // blocksize


def _block_samples(draw: Draw, deep: bool) -> Sample:
    block = draw.integer(1, 3)
    factors = (1, block**2, 1, 1) if deep else (1, 1, block, block)
    shape = tuple(draw.size() * factor for factor in factors)
    return Sample(draw.floats(shape), blocksize=block, mode=draw.choice("DCR", "CRD"))


def _declare_blocks(name: str, inverse: str, summary: str, example: Shape, from_deep: bool) -> None:
    shape = _wide_shape if from_deep else _deep_shape

    @op(
        f"{name}(input) -> output",
        doc=f"""{summary}

        input: Images with the axes N, C, H and W.
        blocksize: The side of a block.
        mode: In DCR the place in the block varies slowest along the {"input" if from_deep else "result"}'s channels,
            and in CRD fastest.
        """,
        types={"T": ALL},
        onnx=True,
        moves_data=True,
        shape=shape,
        scratch=lambda x: 0,
        gradient=adjoint(inverse),
        batch=folding(),
        example=Sample(np.arange(8.0).reshape(example), blocksize=2),
        samples=lambda draw: _block_samples(draw, from_deep),
        large=lambda draw: Sample(draw.floats(LARGE_IMAGES), blocksize=2, mode="CRD"),
    )
    def kernel(x: Array, *, blocksize: int, mode: Mode = "DCR") -> Array:
        result = np.empty(shape(x, blocksize=blocksize), x.dtype)
        deep, wide = (x, result) if from_deep else (result, x)
        for pair in _paired_columns(deep, wide, blocksize, mode):
            source, target = pair if from_deep else pair[::-1]
            target[...] = source
        return result


_declare_blocks(
    "DepthToSpace",
    "SpaceToDepth",
    "Groups of channels spread out into square blocks of pixels.",
    (1, 4, 1, 2),
    from_deep=True,
)
_declare_blocks(
    "SpaceToDepth", "DepthToSpace", "Square blocks of pixels stacked into channels.", (1, 1, 2, 4), from_deep=False
)
