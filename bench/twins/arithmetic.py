"""Arithmetic in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

TWINS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Mod": lambda a, b, fmod=False: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Pow": torch.pow,
    "Sum": lambda *data: functools.reduce(torch.add, data),
    "Mean": lambda *data: functools.reduce(torch.add, data).div_(len(data)),
    "Max": lambda *data: functools.reduce(torch.maximum, data),
    "Min": lambda *data: functools.reduce(torch.minimum, data),
}
