"""Softmax and the normalizations in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _batch_normalization(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    if not mean.requires_grad:
        return F.batch_norm(x, mean, variance, scale, bias)
    # batch_norm has no gradient for the statistics, so they are folded into the scale and the bias.
    factor = scale * torch.rsqrt(variance + 1e-5)
    return F.batch_norm(x, torch.zeros_like(mean), torch.ones_like(mean) - 1e-5, factor, bias - mean * factor)


def _hardmax(x: Tensor) -> Tensor:
    return torch.zeros_like(x).scatter_(-1, x.argmax(-1, keepdim=True), 1)


TWINS: dict[str, Callable[..., Any]] = {
    "MeanVarianceNormalization": lambda x, axes=(0, 2, 3): (x - x.mean(axes, True)) / (x.std(axes, False, True) + 1e-9),
    "BatchNormalization": _batch_normalization,
    "Dropout": lambda x: F.dropout(x, training=False),
    "GroupNormalization": lambda x, scale, bias, num_groups: F.group_norm(x, num_groups, scale, bias),
    "Hardmax": _hardmax,
    "InstanceNormalization": lambda x, scale, bias: F.group_norm(x, x.shape[1], scale, bias),
    "LayerNormalization": lambda x, scale, bias: F.layer_norm(x, x.shape[-1:], scale, bias),
    "LogSoftmax": lambda x: x.log_softmax(-1),
    "LpNormalization": lambda x: F.normalize(x, dim=-1),
    "LRN": F.local_response_norm,
    "RMSNormalization": lambda x, scale: F.rms_norm(x, x.shape[-1:], scale, 1e-5),
    "Softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "softmax": lambda x: x.softmax(-1),
}
