"""Dropout, as far as it is not random."""

import numpy as np

from ops import GO, Array, Draw, Sample, Shape, Spec, op, require
from ops.core.batching import along
from opserve.dtypes import FLOATS


def _shapes(data: Spec, ratio: Spec | None, training_mode: Spec | None) -> list[Shape]:
    for name, tensor in (("ratio", ratio), ("training_mode", training_mode)):
        if tensor is not None:
            require(tensor.size == 1, name, f"needs {name} to be one value, but it has the shape {list(tensor.shape)}.")
    return [data.shape, data.shape]


def _samples(draw: Draw) -> Sample:
    ratio, training_mode = draw.choice((None, None), (0.3, None), (0.3, False), (0.0, True))
    return Sample(draw.floats(draw.shape()), ratio, training_mode, output_count=draw.integer(1, 2))


@op(
    "Dropout(data, ratio?: T1, training_mode?: bool) -> output, mask?: bool",
    types={"T1": FLOATS},
    onnx=True,
    view=True,
    shape=_shapes,
    gradient=GO(0),
    no_gradient=["ratio"],
    batch=along(),
    example=[1.0, 2.0, 3.0],
    samples=_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024))),
)
def dropout(
    data: Array, ratio: Array | None, training_mode: Array | None, *, output_count: int, seed: int | None = None
) -> list[Array]:
    """The data unchanged, as in inference. Dropping elements at random is refused.

    ratio: The share of elements to drop in training, 0.5 by default. In training it must be 0.
    training_mode: Whether the model is being trained. It defaults to false.
    mask: Which elements were kept: all of them.
    seed: Has no effect, since nothing is random.
    """
    if training_mode is not None and training_mode.item():
        message = "is random in training mode unless ratio is 0, and that is not supported. Turn training_mode off."
        require(ratio is not None and ratio.item() == 0, "training_mode", message, "unsupported")
    return [data, np.broadcast_to(True, data.shape)] if output_count > 1 else [data]
