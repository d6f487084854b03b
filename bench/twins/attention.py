"""Attention and the other layers of language models in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([cos * first - sin * second, sin * first + cos * second], -1)


def _causal_conv(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    whole = F.pad(x, (w.shape[2] - 1, 0))
    return F.conv1d(whole, w, groups=len(w)), whole[..., x.shape[2] :]


TWINS: dict[str, Callable[..., Any]] = {
    "Attention": F.scaled_dot_product_attention,
    "CausalConvWithState": _causal_conv,
    "FlexAttention": F.scaled_dot_product_attention,
    "GeGLU": lambda a, b: F.gelu(a) * b,
    "RotaryEmbedding": _rotary,
    "SwiGLU": lambda a, b: F.silu(a) * b,
}
