"""Matrix products and other functions of matrices in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

TWINS: dict[str, Callable[..., Any]] = {
    "Det": torch.linalg.det,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "FC": F.linear,
    "Gemm": lambda a, b, c, transB=False: torch.addmm(c, a, b.T if transB else b),
    "MatMul": torch.matmul,
    "Trilu": torch.triu,
}
