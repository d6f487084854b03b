"""Windows and the mel filter bank. They are computed in float64, and rounded once."""

import math
from typing import Any

import numpy as np

from ops import STEP, Array, Draw, DType, Sample, Shape, Spec, op, require
from ops.library.shape.arguments import require_single
from opserve.dtypes import FLOAT32, FLOATS, INDICES, NUMBERS

_DOC = """

size: The number of points.
output: The window. A symmetric window of one point is its peak.
periodic: Whether the period is `size`, as spectral analysis wants. Otherwise it is size − 1, and the window symmetric.
output_datatype: The dtype of the result.
"""
_COEFFICIENTS_DOC = "alpha: The constant.\nbeta: The factor of the cosine."


def _count(tensor: Array, at: str, least: int = 0) -> int:
    require_single(tensor, at)
    require(tensor.item() >= least, at, f"needs {at} to be {least} or more.", "invalid_value")
    return int(tensor.item())


def _output_dtype(*inputs: Spec, output_datatype: DType) -> DType:
    require(output_datatype in NUMBERS, "output_datatype", "needs output_datatype to be a dtype of numbers.")
    return output_datatype


def _options(summary: str, more: str = "") -> dict[str, Any]:
    return {
        "doc": summary + _DOC + more,
        "types": {"T1": INDICES, "T2": NUMBERS},
        "onnx": True,
        "shape": lambda size: (_count(size, "size"),),
        "dtype": _output_dtype,
        "decides_shape": ["size"],
        "work": lambda size: 2000 * size.item(),
        "scratch": lambda size: 48 * size.item(),
        "example": Sample(8),
        "samples": lambda draw: Sample(draw.integer(0, 9), periodic=draw.flag()),
        "large": lambda draw: Sample(65536),
    }


def _hann(size: Array, periodic: bool) -> Array:
    """sin²(πn / period), from the nearer end. Unlike 1 − cos, that does not cancel."""
    count = size.item()
    if (period := count - (not periodic)) <= 0:
        return np.ones(count)
    # Each angle is a coarse one plus a fine one, so only the square root of the points need a sine.
    half = period // 2 + 1
    step = math.isqrt(half)
    coarse, fine = np.arange(0, half, step) / period * np.pi, np.arange(step) / period * np.pi
    sines = (np.stack([np.sin(coarse), np.cos(coarse)], 1) @ np.stack([np.cos(fine), np.sin(fine)])).ravel()[:half]
    sines = np.minimum(np.square(sines, out=sines), 1, out=sines)
    if period % 2 == 0:
        sines[-1] = 1
    return np.concatenate([sines, sines[period - half :: -1]])[:count]


@op("HannWindow(size: T1) -> output: T2", **_options("The Hann window, ½ − ½ cos(2πn / period)."))
def hann_window(size: Array, *, periodic: bool = True, output_datatype: DType = FLOAT32) -> Array:
    return _hann(size, periodic)


@op(
    "HammingWindow(size: T1) -> output: T2",
    **_options("The Hamming window, alpha − beta · cos(2πn / period).", _COEFFICIENTS_DOC),
)
def hamming_window(
    size: Array, *, alpha: float = 0.54, beta: float = 0.46, periodic: bool = True, output_datatype: DType = FLOAT32
) -> Array:
    return alpha - beta + 2 * beta * _hann(size, periodic)


@op(
    "BlackmanWindow(size: T1) -> output: T2",
    **_options("The Blackman window, 0.42 − 0.5 cos θ + 0.08 cos 2θ, where θ is 2πn / period."),
)
def blackman_window(size: Array, *, periodic: bool = True, output_datatype: DType = FLOAT32) -> Array:
    hann = _hann(size, periodic)
    return (0.36 + 0.64 * hann) * hann


def _mel_shape(bands: Array, dft_length: Array, sample_rate: Spec, lower: Spec, upper: Spec) -> Shape:
    for tensor, at in ((sample_rate, "sample_rate"), (lower, "lower_edge_hertz"), (upper, "upper_edge_hertz")):
        require_single(tensor, at)
    return (_count(dft_length, "dft_length", 1) // 2 + 1, _count(bands, "num_mel_bins"))


def _mel_samples(draw: Draw) -> Sample:
    edges = (draw.integer(1, 50) * 8.0, draw.integer(16, 31) * 128.0)
    return Sample(draw.integer(1, 4), draw.integer(8, 32), 8192, *edges)


@op(
    "MelWeightMatrix(num_mel_bins: T1, dft_length: T1, sample_rate: T1, lower_edge_hertz: T2, upper_edge_hertz: T2)"
    " -> output: T3",
    types={"T1": INDICES, "T2": FLOATS, "T3": NUMBERS},
    onnx=True,
    shape=_mel_shape,
    dtype=_output_dtype,
    decides_shape=["num_mel_bins", "dft_length"],
    gradient=STEP,
    work=lambda bands, dft_length, *rest: 1000 * (bands.item() + 2) * dft_length.item(),
    scratch=lambda bands, dft_length, *rest: 48 * (bands.item() + 2) * (dft_length.item() // 2 + 2),
    example=Sample(3, 16, 8000, 0.0, 4000.0),
    samples=_mel_samples,
    large=lambda draw: Sample(128, 2048, 44100, 20.0, 20000.0),
)
def mel_weight_matrix(
    bands: Array, dft_length: Array, sample_rate: Array, lower: Array, upper: Array, *, output_datatype: DType = FLOAT32
) -> Array:
    """Triangular filters, evenly spaced in mels, whose corners are rounded down to bins. Its gradient is 0.

    num_mel_bins: The number of filters.
    dft_length: The length of the transform.
    sample_rate: The number of samples in a second.
    lower_edge_hertz: Where the first filter starts.
    upper_edge_hertz: One step beyond where the last one ends. It is at most half the sample rate.
    output: [dft_length // 2 + 1, num_mel_bins], by which a one-sided spectrogram is multiplied.
    output_datatype: The dtype of the result.
    """
    length, rate, edges = dft_length.item(), _count(sample_rate, "sample_rate", 1), [lower.item(), upper.item()]
    fits = edges[0] >= 0 and edges[0] <= edges[1] < rate * (length // 2 + 2) / (length + 1)
    require(fits, "upper_edge_hertz", "needs edges that rise from 0 to half the sample rate.", "invalid_value")
    lowest, highest = 2595 * np.log10(1 + np.divide(edges, 700))
    mels = np.linspace(lowest, highest, bands.item() + 2, endpoint=False)
    corners = np.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)
    start, peak, end, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    heights = np.where(bins < peak, (bins - start) / (peak - start), (end - bins) / (end - peak))
    return np.where(bins == peak, 1, np.maximum(heights, 0))
