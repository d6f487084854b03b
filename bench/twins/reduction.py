"""Reductions, scans and ranking in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _reducing(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims=True: function(x, axes.item(), keepdims)


TWINS: dict[str, Callable[..., Any]] = {
    "LogCumSumExp": lambda x, axis=0: torch.logcumsumexp(x, axis),
    "ArgMax": lambda x, axis=0, keepdims=True: x.argmax(axis, keepdims),
    "ArgMin": lambda x, axis=0, keepdims=True: x.argmin(axis, keepdims),
    "CumProd": lambda x, axis: x.cumprod(axis.item()),
    "CumSum": lambda x, axis: x.cumsum(axis.item()),
    "ReduceL1": _reducing(lambda x, axis, keep: x.abs().sum(axis, keep)),
    "ReduceL2": _reducing(lambda x, axis, keep: torch.linalg.vector_norm(x, 2, axis, keep)),
    "ReduceLogSum": _reducing(lambda x, axis, keep: x.sum(axis, keep).log()),
    "ReduceLogSumExp": _reducing(torch.logsumexp),
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(torch.mean),
    "ReduceMin": _reducing(torch.amin),
    "ReduceProd": _reducing(torch.prod),
    "ReduceSum": _reducing(torch.sum),
    "ReduceSumSquare": _reducing(lambda x, axis, keep: x.square().sum(axis, keep)),
    "TopK": lambda x, k: tuple(x.topk(k.item())),
}
