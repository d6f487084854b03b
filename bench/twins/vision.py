"""Grids, folding and the rarer pooling ops in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def _unpool(x: torch.Tensor, indices: torch.Tensor, *_: Any, kernel_shape: list[int], strides: list[int]) -> Any:
    """PyTorch counts positions within each channel."""
    unpool = functional.max_unpool1d if x.ndim == 3 else functional.max_unpool2d
    return unpool(x, indices % (x[0, 0].numel() * 2 ** (x.ndim - 2)), kernel_shape, strides)


def _lp_pool(x: torch.Tensor, kernel_shape: list[int], strides: list[int]) -> Any:
    if x.ndim == 3:
        return functional.lp_pool1d(x, 2, kernel_shape[0], strides[0])
    return functional.lp_pool2d(x, 2, kernel_shape, strides)


TWINS: dict[str, Callable[..., Any]] = {
    "AffineGrid": lambda theta, size: functional.affine_grid(theta, size.tolist(), align_corners=False),
    "Col2Im": lambda x, image, block, pads=(0, 0): functional.fold(x, image.tolist(), block.tolist(), padding=pads[:2]),
    "GlobalLpPool": lambda x: torch.linalg.vector_norm(x, dim=tuple(range(2, x.ndim)), keepdim=True),
    "GridSample": lambda x, grid: functional.grid_sample(x, grid, align_corners=False),
    "LpPool": _lp_pool,
    "MaxUnpool": _unpool,
}
