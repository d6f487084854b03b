"""The activation family in PyTorch, for the attributes of each op's example and large sample."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


def _rational_tanh(x: torch.Tensor) -> torch.Tensor:
    u = x * (2 / 3)
    square = u * u
    return 1.7159 * u.sign() * (1 - 1 / (1 + u.abs() + square + 1.41645 * square * square))


def _hard_sigmoid(x: torch.Tensor) -> torch.Tensor:
    # PyTorch's slope is 1/6, and ONNX's 1/5.
    return F.hardsigmoid(x * 1.2)


TWINS: dict[str, Callable[..., Any]] = {
    "Celu": F.celu,
    "Elu": F.elu,
    "Gelu": F.gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": F.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Mish": F.mish,
    "PRelu": lambda x, slope: F.prelu(x, slope.flatten()),
    "Relu": torch.relu,
    "ReluN": F.relu6,
    "Selu": F.selu,
    "Shrink": lambda x, bias=0.0: {0.0: F.hardshrink, 0.5: F.softshrink}[bias](x),
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Swish": F.silu,
    "ThresholdedRelu": lambda x: F.threshold(x, 1.0, 0.0),
    "crelu": lambda x: torch.cat([x, -x], -1).relu_(),
    "hardsigmoid": _hard_sigmoid,
    "hardtanh": F.hardtanh,
    "prelu": lambda x, alpha, shared_axes=(): F.prelu(x, alpha),
    "rationaltanh": _rational_tanh,
    "rectifiedtanh": lambda x: x.tanh().relu(),
    "relu": torch.relu,
    "relu6": F.relu6,
    "selu": F.selu,
    "thresholdedrelu": lambda x, theta=0.0: F.threshold(x, theta, 0.0),
}
