"""A kernel run over one slice of its arrays after another, where each slice needs the results of the last."""

import ctypes
import math
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ops.core.spec import Shape
from ops.formula.evaluator import Block
from ops.formula.loop import Kernel
from ops.formula.walk import walk_of
from ops.runtime.budget import checkpoint
from opserve.dtypes import Array

_MOST_ROUNDS_BETWEEN_CHECKPOINTS = 256
_ELEMENTS_IN_THE_CACHE = 1 << 16


def in_rounds(
    kernel: Kernel,
    shape: Shape,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    rounds: range,
    preparing: Callable[[range], Iterable[object]],
    between_checkpoints: int,
) -> None:
    """Run the kernel on each of `rounds` along axis 0 of `shape`, to which the inputs, of its rank, broadcast.

    `preparing` gives an iterator over some rounds, which is advanced once before each. Compiled code is handed whole
    arrays and the bounds of a slice, since making views would take longer than a small round.
    """
    arrays = (*inputs, *outputs)
    walk = walk_of(arrays, shape, range(len(shape)), ())
    # The gates of a round are many short runs of memory, taken in turns.
    pattern = walk.pattern._replace(prefetches=math.prod(shape) > _ELEMENTS_IN_THE_CACHE)
    slot, table, parameters = kernel.slot(pattern), walk.table(), kernel.parameters
    count = min(between_checkpoints, _MOST_ROUNDS_BETWEEN_CHECKPOINTS)
    for start in range(0, len(rounds), count):
        checkpoint()
        some = rounds[start : start + count]
        if code := slot and slot.ready():
            run, held = code.run_bare, ctypes.py_object(arrays)
            for _, box in zip(preparing(some), _boxes(walk.kept, walk.kept[0] // shape[0], some), strict=True):
                run(held, table, box, parameters)
            continue
        started = time.perf_counter()
        for _, index in zip(preparing(some), some, strict=True):
            slices = [x[index % len(x)] for x in inputs]
            kernel.evaluator.run(Block(shape[1:]), slices, [x[index] for x in outputs])
        if slot:
            slot.charge(time.perf_counter() - started)


def _boxes(kept: Shape, length: int, rounds: range) -> list[bytes]:
    """For each round, the start and stop along each axis of the walk, whose first has `length` for a round."""
    bounds = np.zeros((len(rounds), len(kept), 2), np.int64)
    bounds[:, :, 1] = kept
    bounds[:, 0] = (np.arange(rounds.start, rounds.stop, rounds.step)[:, None] + (0, 1)) * length
    boxes: list[bytes] = bounds.ravel().view(f"V{16 * len(kept)}").tolist()
    return boxes
