"""Fourier transforms and windows in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

TWINS: dict[str, Callable[..., Any]] = {
    "BlackmanWindow": lambda size: torch.blackman_window(int(size), dtype=torch.float64).float(),
    "DFT": lambda x, onesided: torch.view_as_real(torch.fft.rfft(x.squeeze(-1))),
    "HammingWindow": lambda size: torch.hamming_window(int(size)),
    "HannWindow": lambda size: torch.hann_window(int(size)),
    "STFT": lambda x, step, window: torch.view_as_real(
        torch.stft(x.squeeze(-1), len(window), int(step), window=window, center=False, return_complex=True).mT
    ),
}
