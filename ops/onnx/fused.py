"""The ops that onnxruntime's optimizers fuse, spelled out again. The planner fuses what pays here."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ops.onnx.spelling import Name, Spelling, Writer
from opserve.dtypes import INT32

_EPSILON = 1e-12


def _activated(w: Writer, x: str, activation: str | None, **parameters: float) -> str:
    if activation == "Clip":
        return w("Clip", x, *[w.number(bound, x) for bound in parameters.values()])
    if activation in ("ScaledTanh", "ParametricSoftplus"):
        inner = w("Tanh" if activation == "ScaledTanh" else "Softplus", w.scaled(x, parameters["beta"]))
        return w.scaled(inner, parameters["alpha"])
    return w(activation, x, **parameters) if activation else x


def _fused_conv(
    w: Writer,
    x: Name,
    filters: Name,
    bias: Name = None,
    residual: Name = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> str:
    total = w.plus(w("Conv", x, filters, bias, **window), residual)
    return _activated(w, total, activation, **dict(zip(("alpha", "beta"), activation_params, strict=False)))


def _channels_last_conv(w: Writer, x: Name, filters: Name, bias: Name = None, **window: Any) -> str:
    return w.over_channels(1, x, lambda x: w("Conv", x, w.moved(filters, -1, 1), bias, **window))


def _fused_gemm(w: Writer, *inputs: Name, activation: str | None = None, **attrs: Any) -> str:
    own = {
        name: attrs.pop(f"activation_{name}") for name in ("alpha", "beta", "gamma") if f"activation_{name}" in attrs
    }
    return _activated(w, w("Gemm", *inputs, **attrs), activation, **own)


def _fused_matmul(w: Writer, a: Name, b: Name, *, alpha: float = 1.0, **flags: int) -> str:
    def arranged(x: Name, side: str) -> Name:
        x = w.moved(x, 0, -2) if flags.pop(f"transBatch{side}", 0) else x
        return w.moved(x, -1, -2) if flags.pop(f"trans{side}", 0) else x

    product = w("MatMul", arranged(a, "A"), arranged(b, "B"))
    w.require(not flags, f"the attribute {', '.join(flags)}")
    return w.scaled(product, alpha)


def _gelu(approximate: str, w: Writer, x: str, bias: Name = None) -> str:
    return w("Gelu", w.plus(x, bias), approximate=approximate)


def _bias_split_gelu(w: Writer, x: str, bias: Name) -> str:
    linear, gate = w.several(2, "Split", w.plus(x, bias), axis=-1, num_outputs=2)
    return w("Mul", linear, w("Gelu", gate))


def _rms_normalization(w: Writer, x: Name, scale: Name, *, axis: int = -1, epsilon: float = 1e-5, **attrs: int) -> str:
    return w("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, **attrs)


def _skip_layer_normalization(
    w: Writer, x: str, skip: Name, gamma: Name, beta: Name = None, bias: Name = None, *, epsilon: float = _EPSILON
) -> list[Name]:
    total = w.plus(x, skip, bias)
    if w.wants(1) or w.wants(2):
        return [*w.several(3, "LayerNormalization", total, gamma, beta, epsilon=epsilon), total]
    return [w("LayerNormalization", total, gamma, beta, epsilon=epsilon), None, None, total]


def _skip_rms_normalization(
    w: Writer, x: str, skip: Name, gamma: Name, bias: Name = None, *, epsilon: float = _EPSILON
) -> list[Name]:
    total = w.plus(x, skip, bias)
    return [w("RMSNormalization", total, gamma, epsilon=epsilon), None, None, total]


def _group_norm(
    w: Writer,
    x: Name,
    gamma: Name,
    beta: Name,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> str:
    def normalized(x: Name) -> str:
        parameters = [w("CastLike", name, x) for name in (gamma, beta)]
        y = w("GroupNormalization", x, *parameters, num_groups=groups, epsilon=epsilon)
        return w("Swish", y) if activation else y

    return w.over_channels(channels_last, x, normalized)


def embedded(
    w: Writer,
    ids: Sequence[Name],
    look_up: Callable[[int, str], str],
    gamma: Name,
    beta: Name,
    mask: Name,
    epsilon: float,
) -> list[Name]:
    """`ids` are of the words, the positions and the segments, and `look_up` reads the table at one of those places."""
    words, positions, segments = ids
    length = w("Squeeze", w("Shape", words, start=1, end=2))
    indices = (words, positions or w("Range", w.constant(0), length, w.constant(1)), segments)
    total = w.plus(*[look_up(place, index) for place, index in enumerate(indices) if index])
    ones = w("Equal", mask, w.constant(1, INT32)) if mask else w("Less", words, words)
    counts = w("ReduceSum", w("Cast", ones, to=INT32), w.constant([1]), keepdims=0)
    return [w("LayerNormalization", total, gamma, beta, epsilon=epsilon), counts, total]


def _embed_layer_normalization(
    w: Writer,
    words: Name,
    segments: Name,
    word_table: Name,
    position_table: Name,
    segment_table: Name,
    gamma: Name,
    beta: Name,
    mask: Name = None,
    positions: Name = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Name]:
    tables = (word_table, position_table, segment_table)
    return embedded(
        w, (words, positions, segments), lambda k, ids: w("Gather", tables[k], ids), gamma, beta, mask, epsilon
    )


_MICROSOFT: dict[str, Spelling] = {
    "BiasAdd": lambda w, x, bias, skip: w.plus(x, bias, skip),
    "BiasGelu": functools.partial(_gelu, "none"),
    "BiasSplitGelu": _bias_split_gelu,
    "EmbedLayerNormalization": _embed_layer_normalization,
    "FastGelu": functools.partial(_gelu, "tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": functools.partial(_gelu, "none"),
    "GemmFastGelu": lambda w, x, weights, bias=None: _gelu("tanh", w, w("MatMul", x, weights), bias),
    "GroupNorm": _group_norm,
    "NhwcConv": _channels_last_conv,
    "QuickGelu": lambda w, x, *, alpha=1.702: w("Swish", x, alpha=alpha),
    "SkipLayerNormalization": _skip_layer_normalization,
    "SkipSimplifiedLayerNormalization": _skip_rms_normalization,
    "TransposeMatMul": _fused_matmul,
}
SPELLINGS = {f"com.microsoft.{name}": spelling for name, spelling in _MICROSOFT.items()}
# In ONNX's own domain, though it has no such ops. All but the first were experimental up to opset 9.
SPELLINGS |= {
    "SimplifiedLayerNormalization": _rms_normalization,
    "Affine": lambda w, x, *, alpha=1.0, beta=0.0: w.plus(w.scaled(x, alpha), w.number(beta, x)),
    "ImageScaler": lambda w, x, *, bias, scale=1.0: w.plus(w.scaled(x, scale), w.number([[[b]] for b in bias], x)),
    "ParametricSoftplus": lambda w, x, *, alpha, beta: _activated(w, x, "ParametricSoftplus", alpha=alpha, beta=beta),
    "ScaledTanh": lambda w, x, *, alpha, beta: _activated(w, x, "ScaledTanh", alpha=alpha, beta=beta),
}
