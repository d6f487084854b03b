"""Reading and writing by index in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    off, on = values
    return off.expand(len(indices), int(depth)).scatter(1, indices[:, None], on.expand(len(indices), 1))


TWINS: dict[str, Callable[..., Any]] = {
    "Compress": lambda x, condition, axis: x.index_select(axis, condition.nonzero()[:, 0]),
    "Gather": lambda data, indices: F.embedding(indices, data),
    "GatherElements": lambda data, indices, axis: data.gather(axis, indices),
    "GatherND": lambda data, indices: data[indices.unbind(-1)],
    "NonZero": lambda x: x.nonzero().T,
    "OneHot": _one_hot,
    "ScatterElements": lambda data, indices, updates, axis=0: data.scatter(axis, indices, updates),
    "ScatterND": lambda data, indices, updates: data.index_put(indices.unbind(-1), updates),
}
