"""Losses in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

TWINS: dict[str, Callable[..., Any]] = {
    "NegativeLogLikelihoodLoss": F.nll_loss,
    "SoftmaxCrossEntropyLoss": F.cross_entropy,
}
