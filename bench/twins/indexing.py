"""Reading and writing by index in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    off, on = values
    return off.expand(len(indices), int(depth)).scatter(1, indices[:, None], on.expand(len(indices), 1))


def _reverse_sequence(x: torch.Tensor, lengths: torch.Tensor, batch_axis: int = 1, time_axis: int = 0) -> torch.Tensor:
    x = x.movedim(time_axis, 0)
    steps = torch.arange(len(x))[:, None]
    return x[torch.where(steps < lengths, lengths - 1 - steps, steps), torch.arange(len(lengths))].movedim(0, time_axis)


def _tensor_scatter(cache: torch.Tensor, update: torch.Tensor, starts: torch.Tensor, axis: int = -2) -> torch.Tensor:
    result = cache.clone()
    for sample, start in enumerate(starts.tolist()):
        result[sample : sample + 1].narrow(axis, start, update.shape[axis]).copy_(update[sample : sample + 1])
    return result


TWINS: dict[str, Callable[..., Any]] = {
    "ReverseSequence": _reverse_sequence,
    "TensorScatter": _tensor_scatter,
    "Compress": lambda x, condition, axis: x.index_select(axis, condition.nonzero()[:, 0]),
    "Gather": lambda data, indices: F.embedding(indices, data),
    "GatherElements": lambda data, indices, axis: data.gather(axis, indices),
    "GatherND": lambda data, indices: data[indices.unbind(-1)],
    "NonZero": lambda x: x.nonzero().T,
    "OneHot": _one_hot,
    "ScatterElements": lambda data, indices, updates, axis=0: data.scatter(axis, indices, updates),
    "ScatterND": lambda data, indices, updates: data.index_put(indices.unbind(-1), updates),
}
