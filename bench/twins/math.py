"""The math family in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Clip Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Round Rsqrt "
    "Sign Sin Sinh Sqrt Tan Tanh"
)

TWINS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "Cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "Cube": lambda x: x.pow(3),
    "Logit": lambda x, eps=1e-6: torch.logit(x, eps),
    "Scale": lambda x, scale=1.0: x * scale,
    "Sqr": torch.square,
}
