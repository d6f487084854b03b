"""Recurrent layers in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _layer(function: Callable[..., Any], order: Sequence[int], states: int) -> Callable[..., Tensor]:
    """`order` gives ONNX's place for each of PyTorch's gates."""

    def twin(x: Tensor, w: Tensor, r: Tensor, b: Tensor, **_: Any) -> Tensor:
        weights = [torch.cat([y.chunk(len(order))[k] for k in order]) for y in (w[0], r[0], *b[0].chunk(2))]
        zeros = x.new_zeros(1, x.shape[1], r.shape[2])
        y: Tensor = function(x, [zeros] * 2 if states == 2 else zeros, weights, True, 1, 0.0, False, False, False)[0]
        return y.unsqueeze(1)

    return twin


TWINS: dict[str, Callable[..., Any]] = {
    "GRU": _layer(torch.gru, [1, 0, 2], 1),
    "LSTM": _layer(torch.lstm, [0, 2, 3, 1], 2),
    "RNN": _layer(torch.rnn_tanh, [0], 1),
}
