"""Dropout."""

import numpy as np

from ops import Array, Draw, Expression, Ints, Node, Sample, Shape, Spec, Symbol, Tensor, composite, require
from ops.core.declare import unlisted
from ops.core.gradient import KEY, reshaped
from ops.core.seeds import generator
from ops.library.stochastic.distributions import WORK_PER_DRAW, WORK_PER_KEY
from opserve.dtypes import FLOATS, widened


def _kept(key: Array, ratio: Array, *, shape: Ints, seed: int | None = None) -> Array:
    require(0 <= ratio < 1, "ratio", "needs ratio to be at least 0 and below 1.", "invalid_value")
    return np.asarray(generator(key, seed).random(shape, np.float32) >= ratio)


_KEPT = unlisted(
    "DropoutMask(key: uint64, ratio) -> mask: bool",
    _kept,
    shape=lambda key, ratio, *, shape: shape,
    no_gradient=["ratio"],
    work=lambda key, ratio, *, shape: WORK_PER_KEY + WORK_PER_DRAW * Spec(ratio.dtype, shape).size,
    scratch=lambda key, ratio, *, shape: 4 * Spec(ratio.dtype, shape).size,
)


def _shapes(data: Spec, ratio: Spec | None, training_mode: Tensor | None) -> list[Shape]:
    for name, tensor in (("ratio", ratio), ("training_mode", training_mode)):
        if tensor is not None:
            require(tensor.size == 1, name, f"needs {name} to be one value, but it has the shape {list(tensor.shape)}.")
    return [data.shape, data.shape]


def _samples(draw: Draw) -> Sample:
    ratio, training_mode = draw.choice((None, None), (0.25, None), (0.25, False), (0.0, True), (0.25, True))
    return Sample(draw.floats(draw.shape()), ratio, training_mode, output_count=draw.integer(1, 2), seed=1)


@composite(
    "Dropout(data, ratio?: T1, training_mode?: bool) -> output, mask?: bool",
    types={"T1": FLOATS},
    onnx=True,
    view=True,
    shape=_shapes,
    decides_shape=["training_mode"],
    no_gradient=["ratio"],
    example=[1.0, 2.0, 3.0],
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024))),
)
def dropout(
    data: Symbol, ratio: Symbol | None, training_mode: Array | None, *, seed: int | None = None
) -> list[Expression]:
    """The data unchanged or, in training, with elements set to 0 at random and the rest divided by 1 − ratio.

    ratio: The share of elements to drop in training, from 0 to below 1. It defaults to 0.5.
    training_mode: Whether to drop any. It defaults to false.
    mask: Which elements were kept.
    seed: Gives the same draw in every request that names no `seed` of its own.
    """
    if training_mode is None or not training_mode.item():
        return [data, np.broadcast_to(True, data.shape)]
    dtype = widened(data.dtype)
    share = np.array(0.5, dtype) if ratio is None else Node("Cast", reshaped(ratio, ()), to=dtype)
    mask = Node(_KEPT, KEY, share, shape=data.shape, seed=seed)
    return [Node("Where", mask, Node("Cast", data, to=dtype) / Node("Sub", 1.0, share), 0.0), mask]
