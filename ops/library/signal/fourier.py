"""DFT and STFT, on SciPy's FFT. A last axis of 2 holds a real and an imaginary part, and one of 1 a real number."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ops import GO, Array, Draw, Forward, Lazy, Node, Sample, Shape, Spec, Symbol, along, checkpoint, composite, require
from ops.core.batching import folding
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.schema import Op
from ops.core.spec import checked_axis, require_shape
from ops.library.shape.arguments import require_single, with_size
from opserve.dtypes import INDICES


def _transform(
    x: Array, *, axis: int, length: int, inverse: bool, onesided: bool, scale: float = 1.0, interior: float = 1.0
) -> Array:
    """The plain sums, times `scale`. One-sided bins that stand for a pair are also multiplied by `interior`."""
    import scipy.fft  # Here, since SciPy is slow to load.

    paired = (*[slice(None)] * axis, slice(1, (length + 1) // 2))
    signal = (np.require(x, requirements=["C", "A"]).view(f"c{2 * x.itemsize}") if x.shape[-1] == 2 else x)[..., 0]
    if onesided and inverse:
        if interior != 1:
            signal = signal.copy()
            signal[paired] *= interior
        result: Array = scipy.fft.irfft(signal, length, axis, "forward")[..., None]
    else:
        transform = scipy.fft.rfft if onesided else scipy.fft.ifft if inverse else scipy.fft.fft
        result = transform(signal, length, axis, "forward" if inverse else "backward")[..., None].view(x.dtype)
        if interior != 1:
            result[paired] *= interior
    return result if scale == 1 else np.multiply(result, scale, out=result)


def _transformed_shape(x: Spec | Symbol, *, axis: int, length: int, inverse: bool, onesided: bool) -> Shape:
    bins = length // 2 + 1 if onesided and not inverse else length
    return (*with_size(x.shape, axis, bins)[:-1], 1 if onesided and inverse else 2)


def _adjoint(call: Forward) -> Lazy:
    attrs = {**call.attrs, "inverse": not call.attrs["inverse"]}
    if attrs["onesided"]:
        attrs["interior"] *= 0.5 if attrs["inverse"] else 2
    dx = Node(_FFT, GO(0), **attrs)
    return Node("Slice", dx, [0], [1], [-1]) if call.inputs[0].shape[-1] == 1 and not attrs["onesided"] else dx


def _flops(x: Spec, *, axis: int, length: int) -> int:
    return 5 * (x.size // x.shape[-1] // x.shape[axis]) * length * length.bit_length()


_FFT = unlisted(
    "FFT(X) -> Y",
    _transform,
    shape=_transformed_shape,
    gradient=_adjoint,
    batch=along(axes="axis", acts_on=lambda site: [site.attrs["axis"], -1]),
    flops=_flops,
    # A length with a large prime factor takes three transforms of twice its size, and tables for them.
    work=lambda x, *, axis, length: 60 * _flops(x, axis=axis, length=length),
    scratch=lambda x, *, length: 4 * x.nbytes + 400 * length,
)


def _whole(tensor: Array, at: str) -> int:
    require_single(tensor, at)
    return int(tensor.item())


def _positive(tensor: Array | None, default: int, at: str) -> int:
    number = default if tensor is None else _whole(tensor, at)
    require(number > 0, at, f"needs {at} to be 1 or more, but it is {number}.", "invalid_value")
    return number


def _require_parts(x: Spec | Symbol, at: str, allowed: tuple[int, ...]) -> None:
    parts = " or ".join({1: "1 (real)", 2: "2 (complex)"}[count] for count in allowed)
    fits = x.ndim > 1 and x.shape[-1] in allowed
    require(fits, at, f"needs signals and then a last axis of {parts} here, but {at} has the shape {list(x.shape)}.")


def _axis_and_length(
    x: Spec | Symbol, dft_length: Array | None, axis: Array | None, inverse: bool, onesided: bool
) -> tuple[int, int]:
    _require_parts(x, "input", (1 + inverse,) if onesided else (1, 2))
    along = checked_axis(-2 if axis is None else _whole(axis, "axis"), x.ndim)
    require(along < x.ndim - 1, "axis", "cannot transform the last axis, which holds the parts.", "invalid_axis")
    size = x.shape[along]
    return along, _positive(dft_length, 2 * (size - 1) if onesided and inverse else size, "dft_length")


def _dft_shape(x: Spec, dft_length: Array | None, axis: Array | None, *, inverse: bool, onesided: bool) -> Shape:
    along, length = _axis_and_length(x, dft_length, axis, inverse, onesided)
    return _transformed_shape(x, axis=along, length=length, inverse=inverse, onesided=onesided)


def _dft_samples(draw: Draw) -> Sample:
    inverse, onesided, shape = draw.flag(), draw.flag(), draw.shape(1, 2, smallest=2)
    x = draw.floats((*shape, 1 + (inverse if onesided else draw.flag())))
    axis = draw.choice(None, draw.integer(0, len(shape) - 1), -len(shape) - 1)
    return Sample(x, draw.choice(None, draw.integer(1, 7)), axis, inverse=inverse, onesided=onesided)


@composite(
    "DFT(input, dft_length?: T2, axis?: int64) -> output",
    types={"T2": INDICES},
    onnx=True,
    shape=_dft_shape,
    decides_shape=["dft_length", "axis"],
    example=Sample([[1.0], [2.0], [3.0], [4.0]], onesided=True),
    samples=_dft_samples,
    large=lambda draw: Sample(draw.floats((1024, 1024, 1)), onesided=True),
)
def dft(
    x: Symbol, dft_length: Array | None, axis: Array | None, *, inverse: bool = False, onesided: bool = False
) -> Lazy:
    """The discrete Fourier transform along one axis, or its inverse.

    input: Signals, with a last axis of 1 if they are real, or of 2 for their real and imaginary parts.
    dft_length: The length of the whole signal, to which the input is cut or padded with zeros.
    axis: The axis to transform, by default the one before the last.
    output: Its last axis is 2, except for the real signal of a one-sided inverse.
    inverse: Whether to transform back, which divides by the length.
    onesided: Whether the signal is real, and its spectrum is only the first dft_length // 2 + 1 bins.
    """
    along, length = _axis_and_length(x, dft_length, axis, inverse, onesided)
    pads = [0] * (2 * x.ndim)
    pads[x.ndim + along] = (length // 2 + 1 if onesided and inverse else length) - x.shape[along]
    fitted = Node("Pad", x, pads) if any(pads) else x
    scale = 1 / length if inverse else 1.0
    return Node(_FFT, fitted, axis=along, length=length, inverse=inverse, onesided=onesided, scale=scale)


def _frames(signal: Array, *, length: int, step: int, total: int) -> Array:
    return sliding_window_view(signal, length, 1)[:, ::step].swapaxes(2, 3)


def _overlapped(frames: Array, *, length: int, step: int, total: int) -> Array:
    """Each frame added at its place: the same part of all frames at once, or else frame by frame if that is fewer."""
    batch, count, _, parts = frames.shape
    signal = np.zeros((batch, total, parts), frames.dtype)
    places = sliding_window_view(signal, length, 1, writeable=True)[:, ::step].swapaxes(2, 3)
    by_frame = count * step <= length
    for start in range(count) if by_frame else range(0, length, step):
        checkpoint()
        part = np.s_[:, start] if by_frame else np.s_[:, :, start : start + step]
        np.add(places[part], frames[part], out=places[part])
    return signal


_FRAMES = unlisted(
    "Frames(X) -> Y",
    _frames,
    view=True,
    shape=lambda x, *, length, step, total: (x.shape[0], (total - length) // step + 1, length, x.shape[2]),
    gradient=lambda call: Node(_OVERLAPPED, GO(0), **call.attrs),
    batch=folding(),
)
_OVERLAPPED: Op = unlisted(
    "OverlapAdd(X) -> Y",
    _overlapped,
    shape=lambda frames, *, total: (frames.shape[0], total, frames.shape[3]),
    gradient=lambda call: Node(_FRAMES, GO(0), **call.attrs),
    batch=folding(),
    work=lambda frames: 300 * frames.size + 200_000 * min(frames.shape[1:3]),
)


class _Framing(NamedTuple):
    length: int
    step: int
    total: int


def _framing(
    signal: Spec | Symbol, step: Array, window: Spec | Symbol | None, frame_length: Array | None, onesided: bool
) -> _Framing:
    require(signal.ndim in (2, 3), "signal", f"needs signal to be [batch, length, parts], not {list(signal.shape)}.")
    if signal.ndim == 3:
        _require_parts(signal, "signal", (1,) if onesided else (1, 2))
    total = signal.shape[1]
    length = _positive(frame_length, total if window is None else window.size, "frame_length")
    if window is not None:
        require_shape(Spec(window.dtype, window.shape), (length,), "window")
    require(length <= total, "signal", f"needs a signal as long as a frame, {length}, but it has {total} samples.")
    return _Framing(length, min(_positive(step, 0, "frame_step"), total), total)


def _stft_shape(signal: Spec, step: Array, window: Spec | None, frame_length: Array | None, *, onesided: bool) -> Shape:
    length, hop, total = _framing(signal, step, window, frame_length, onesided)
    return (signal.shape[0], (total - length) // hop + 1, length // 2 + 1 if onesided else length, 2)


def _stft_samples(draw: Draw) -> Sample:
    onesided, length = draw.flag(), draw.integer(1, 5)
    signal = draw.floats((draw.integer(1, 2), length + draw.integer(0, 6), 1 if onesided else draw.integer(1, 2)))
    window, given = draw.choice((draw.floats((length,)), None), (draw.floats((length,)), length), (None, length))
    return Sample(signal, draw.integer(1, 4), window, given, onesided=onesided)


@composite(
    "STFT(signal, frame_step: T2, window?, frame_length?: T2) -> output",
    types={"T2": INDICES},
    onnx=True,
    shape=_stft_shape,
    decides_shape=["frame_step", "frame_length"],
    example=Sample([[[1.0], [2.0], [0.0], [-1.0], [3.0], [1.0]]], 2, [0.5, 1.0, 1.0, 0.5]),
    samples=_stft_samples,
    large=lambda draw: Sample(draw.floats((8, 64000, 1)), 160, draw.floats((400,))),
)
def stft(
    signal: Symbol, step: Array, window: Symbol | None, frame_length: Array | None, *, onesided: bool = True
) -> Lazy:
    """The short-time Fourier transform: the DFT of each frame of a signal, times a window. Nothing is padded.

    signal: [batch, length, 1] or [batch, length] if real, and [batch, length, 2] if complex.
    frame_step: The number of samples from one frame's start to the next.
    window: A factor for each sample of a frame. By default ones.
    frame_length: The number of samples in a frame. By default the window's, or else the signal's.
    output: [batch, frames, bins, 2].
    onesided: Whether to give only the first frame_length // 2 + 1 bins of a real signal.
    """
    framing = _framing(signal, step, window, frame_length, onesided)
    frames: Lazy = Node(_FRAMES, reshaped(signal, (*signal.shape, 1)[:3]), **framing._asdict())
    if window is not None:
        frames = frames * reshaped(window, (framing.length, 1))
    return Node(_FFT, frames, axis=2, length=framing.length, inverse=False, onesided=onesided)
