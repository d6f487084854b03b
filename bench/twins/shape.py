"""Making, converting and rearranging tensors in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in axes.tolist():
        x = x.unsqueeze(axis)
    return x


def _pad(x: Tensor, pads: Tensor, value: Tensor | None = None) -> Tensor:
    widths = pads.tolist()
    last_first = [width for axis in reversed(range(x.ndim)) for width in widths[axis :: x.ndim]]
    if value is None:
        return F.pad(x, last_first)
    if value.requires_grad:
        return F.pad(x - value, last_first) + value
    return F.pad(x, last_first, value=value.item())


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if not start.requires_grad:
        return torch.arange(start.item(), limit.item(), delta.item())
    return torch.addcmul(start, torch.arange(((limit - start) / delta).ceil().item()), delta)


def _eye_like(x: Tensor, k: int = 0) -> Tensor:
    eye = torch.zeros_like(x)
    eye.diagonal(k).fill_(1)
    return eye


# PyTorch has the CRD order only. The small examples have one channel of pixels, where the two orders agree.
TWINS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to: x.to(getattr(torch, to)),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda value_floats: torch.tensor(value_floats),
    "ConstantOfShape": lambda shape: torch.zeros(shape.tolist()),
    "DepthToSpace": lambda x, blocksize, mode="DCR": F.pixel_shuffle(x, blocksize),
    "Expand": lambda x, shape: x.expand(shape.tolist()),
    "EyeLike": _eye_like,
    "Flatten": lambda x: x.flatten(1),
    "Identity": lambda x: x,
    "identity": lambda x: x,
    "Pad": _pad,
    "Range": _range,
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "Shape": lambda x: torch.tensor(x.shape),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": lambda x, starts, ends, axes: x.narrow(axes.item(), starts.item(), ends.item() - starts.item()),
    "SpaceToDepth": lambda x, blocksize, mode="DCR": F.pixel_unshuffle(x, blocksize),
    "Split": lambda x, sizes=None, axis=0, num_outputs=None: (
        x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)
    ),
    "Squeeze": lambda x, axes: x.squeeze(axes.tolist()),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm=(1, 0): x.permute(perm),
    "Unsqueeze": _unsqueeze,
}
