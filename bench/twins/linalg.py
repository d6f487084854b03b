"""Matrix products and other functions of matrices in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


def _grouped(x: torch.Tensor, w: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    y = x.new_zeros((*groups.shape, w.shape[2]))
    for group, matrix in enumerate(w):
        rows, choices = torch.where(groups == group)
        y[rows, choices] = x[rows] @ matrix
    return y


TWINS: dict[str, Callable[..., Any]] = {
    "GroupedMatMul": _grouped,
    "Det": torch.linalg.det,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "FC": F.linear,
    "Gemm": lambda a, b, c, transB=False: torch.addmm(c, a, b.T if transB else b),
    "MatMul": torch.matmul,
    "Trilu": torch.triu,
}
