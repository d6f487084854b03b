"""Trilu."""

import numpy as np

from ops import GO, Array, Draw, I, Node, Sample, Shape, Spec, op, require
from ops.core.batching import along
from ops.formula import Values, fused
from opserve.dtypes import ALL


def _shape(x: Spec, k: Spec | None) -> Shape:
    require(x.ndim >= 2, "input", f"needs an input with at least two axes, but it has rank {x.ndim}.")
    if k is not None:
        require(k.size == 1, "k", f"needs k to be one number, but it has the shape {list(k.shape)}.")
    return x.shape


def _samples(draw: Draw) -> Sample:
    return Sample(draw.floats(draw.shape(2)), draw.choice(None, draw.integer(-5, 5)), upper=draw.flag())


@op(
    "Trilu(input, k?: int64) -> output",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=_shape,
    work=lambda x, k: 256 * x.size,
    scratch=lambda x, k: x.nbytes * 3,
    gradient=lambda forward: Node("Trilu", GO(0), I(1), **forward.attrs),
    batch=along(),
    example=Sample([[1.0, 2.0], [3.0, 4.0]]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024))),
)
def trilu(x: Array, k: Array | None, *, upper: bool = True) -> Array:
    """Each matrix with zeros on one side of a diagonal.

    input: Matrices, in the last two axes.
    k: One number: how far above the main diagonal the last diagonal that is kept lies. It defaults to 0.
    upper: Whether to keep what is above that diagonal, in place of what is below.
    """
    rows, columns = x.shape[-2:]
    edge = min(max(0 if k is None else k.item(), -rows), columns) + rows - 1
    # One flag for each diagonal. Each row of the mask is a window on them.
    diagonals = np.zeros(rows + columns - 1, bool)
    diagonals[slice(max(edge, 0), None) if upper else slice(edge + 1)] = 1
    return _kept(np.lib.stride_tricks.sliding_window_view(diagonals, columns)[::-1], x)


@fused
def _kept(mask: Values, x: Values) -> Values:
    return np.where(mask, x, np.zeros_like(x))
