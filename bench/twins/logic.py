"""Comparisons, logic and selection in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

TWINS: dict[str, Callable[..., Any]] = {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "IsNaN": torch.isnan,
    "IsInf": torch.isinf,
    "And": torch.bitwise_and,
    "Or": torch.bitwise_or,
    "Xor": torch.bitwise_xor,
    "Not": torch.bitwise_not,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "BitwiseNot": torch.bitwise_not,
    "BitShift": lambda x, y, direction: x << y if direction == "LEFT" else x >> y,
    "Where": torch.where,
}
