"""Quantization in PyTorch, by plain tensor arithmetic."""

from collections.abc import Callable
from typing import Any

TWINS: dict[str, Callable[..., Any]] = {
    "DequantizeLinear": lambda x, scale, zero: (x.float() - zero) * scale,
    "QuantizeLinear": lambda x, scale, zero: ((x / scale).round() + zero).clamp(0, 255).byte(),
}
