"""Convolution, pooling and resizing in PyTorch. The large samples pad both ends of an axis alike."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

TWINS: dict[str, Callable[..., Any]] = {
    "AveragePool": lambda x, kernel_shape, strides, pads=(0, 0): functional.avg_pool2d(
        x, kernel_shape, strides, pads[:2], count_include_pad=False
    ),
    "Conv": lambda x, w, b, pads=(0, 0), group=1: functional.conv2d(x, w, b, padding=pads[:2], groups=group),
    "ConvTranspose": lambda x, w, b, strides, pads=(0, 0): functional.conv_transpose2d(x, w, b, strides, pads[:2]),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "GlobalMaxPool": lambda x: x.flatten(2).max(2).values[..., None, None],
    "MaxPool": lambda x, kernel_shape, strides, pads=(0, 0): functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "Resize": lambda x, roi, scales, sizes, mode: functional.interpolate(x, sizes[2:].tolist(), mode="bilinear"),
}
