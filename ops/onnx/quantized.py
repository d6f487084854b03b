"""A model's quantized ops, ONNX's and onnxruntime's, with their weights made floats once."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from ops.library.quantization.formats import NARROW, UINT8
from ops.library.quantization.linear import QUANTIZE_TO_FLOAT
from ops.library.quantization.lstm import LSTM_STEPS
from ops.library.quantization.products import CENTRED, Side, taking_centred
from ops.onnx.fused import embedded
from ops.onnx.spelling import Name, Spelling, Writer
from opserve.dtypes import FLOAT32


def _quantize(w: Writer, x: Name, scale: Name, zero: Name = None, **attrs: Any) -> str:
    if narrow := w.target.narrow.get(zero or ""):
        attrs["output_dtype"] = narrow
    target = NARROW.get(attrs.get("output_dtype", 0))
    return w(QUANTIZE_TO_FLOAT if target and target.held_as == FLOAT32 else "QuantizeLinear", x, scale, zero, **attrs)


def _dequantize(w: Writer, *inputs: Name, **attrs: Any) -> str:
    return w("DequantizeLinear", *inputs, **attrs)


def _product(op: str, places: tuple[int, int], side: Side, w: Writer, *inputs: Name, **attrs: Any) -> str:
    """`places` are those of the second factor and its zero point among the inputs."""
    codes, zero = places
    given = [*inputs, *[None] * (zero + 1 - len(inputs))]
    given[codes], given[zero] = w(CENTRED, given[codes], given[zero], side=side), None
    return w(taking_centred(op, codes), *given, **attrs)


_matmul_integer = functools.partial(_product, "MatMulInteger", (1, 3), "columns")
_qlinear_conv = functools.partial(_product, "QLinearConv", (3, 5), "filters")


def matmul_to_float(
    w: Writer,
    a: Name,
    b: Name,
    a_scale: Name,
    b_scale: Name,
    a_zero: Name = None,
    b_zero: Name = None,
    bias: Name = None,
) -> str:
    total = w("Cast", _matmul_integer(w, a, b, a_zero, b_zero), to=FLOAT32)
    scale = w("Mul", *[w("Cast", one, to=FLOAT32) for one in (a_scale, b_scale)])
    return w.plus(w("CastLike", w("Mul", total, scale), b_scale), bias)


def _dynamic_matmul(w: Writer, a: Name, b: Name, b_scale: Name, b_zero: Name = None, bias: Name = None) -> str:
    codes, scale, zero = w.several(3, "DynamicQuantizeLinear", a)
    return matmul_to_float(w, codes, b, scale, b_scale, zero, b_zero, bias)


def _qgemm(
    w: Writer,
    a: Name,
    a_scale: Name,
    a_zero: Name,
    b: Name,
    b_scale: Name,
    b_zero: Name,
    bias: Name = None,
    y_scale: Name = None,
    y_zero: Name = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    a, b = w("Transpose", a) if transA else a, w("Transpose", b) if transB else b
    total = w.plus(
        w("Cast", _matmul_integer(w, a, b, a_zero, b_zero), to=FLOAT32), bias and w("Cast", bias, to=FLOAT32)
    )
    scale = w("Mul", w.scaled(a_scale or "", alpha), b_scale)
    if y_scale is None:
        return w("Mul", total, scale)
    return w("QuantizeLinear", w("Mul", total, w("Div", scale, y_scale)), w.constant(1, FLOAT32), y_zero)


def _requantized(w: Writer, y: Name, scale: Name, zero: Name, like: Name) -> str:
    return w("QuantizeLinear", y, scale, zero or w("CastLike", w.constant(0), like))


def _dequantized(w: Writer, triples: Sequence[Name]) -> list[str]:
    return [w("DequantizeLinear", *triples[at : at + 3]) for at in range(0, len(triples), 3)]


def _in_floats(op: str, operands: int, w: Writer, *inputs: Name, channels_last: int = 0, **attrs: Any) -> str:
    """The inputs are each operand with its scale and zero point, and then those of the result."""
    first, *others = _dequantized(w, inputs[: 3 * operands])
    scale, zero = [*inputs[3 * operands :], None][:2]
    y = w.over_channels(channels_last, first, lambda x: w(op, x, *others, **attrs))
    return _requantized(w, y, scale, zero, inputs[0])


def _qlinear_average_pool(
    w: Writer,
    x: Name,
    x_scale: Name,
    x_zero: Name,
    scale: Name,
    zero: Name = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> str:
    """Means of integers often lie halfway, and here onnxruntime adds the zero point before it rounds to even."""
    floats = w("DequantizeLinear", x, x_scale, x_zero)
    means = w.over_channels(channels_last, floats, lambda x: w("AveragePool", x, **window))
    moved = w.plus(w("Div", means, scale), zero and w("Cast", zero, to=FLOAT32))
    return _requantized(w, moved, w.constant(1, FLOAT32), None, x)


def _qlinear_softmax(w: Writer, *inputs: Name, opset: int, axis: int = -1) -> str:
    if opset >= 13:
        return _in_floats("Softmax", 1, w, *inputs, axis=axis)
    rows = _in_floats("Softmax", 1, w, w("Flatten", inputs[0], axis=axis), *inputs[1:])
    return w("Reshape", rows, w("Shape", inputs[0]), allowzero=1)


def _qlinear_mean(
    w: Writer, x: Name, x_scale: Name, x_zero: Name, scale: Name, zero: Name = None, *, axes: list[int], keepdims: int
) -> str:
    mean = w("ReduceMean", w("DequantizeLinear", x, x_scale, x_zero), w.constant(axes), keepdims=keepdims)
    return _requantized(w, mean, scale, zero, x)


def _quantized_embedding(
    w: Writer, words: Name, segments: Name, *inputs: Name, epsilon: float = 1e-12
) -> Sequence[Name]:
    """After the ids come three tables, gamma, beta and the mask, then five scales and five zero points."""
    tensors, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def dequantized(place: int, ids: Name = None) -> str:
        codes = w("Gather", tensors[place], ids) if ids else tensors[place]
        return w("DequantizeLinear", codes, scales[place], zeros[place])

    return embedded(w, (words, None, segments), dequantized, dequantized(3), dequantized(4), mask, epsilon)


def _dynamic_lstm(
    w: Writer,
    *inputs: Name,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[bytes | str] = (),
    input_forget: int = 0,
) -> list[str]:
    x, input_codes, state_codes, bias, lengths, h, c, peepholes, *parameters = inputs
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    usual = [os.fsdecode(name).lower() for name in activations] in ([], ["sigmoid", "tanh", "tanh"] * len(ways))
    w.require(usual and not (peepholes or input_forget), "peepholes, coupled gates or other activations")
    rounded, results = w("DequantizeLinear", *w.several(3, "DynamicQuantizeLinear", x)), []
    for index, backwards in enumerate(ways):
        each = (bias, h, c, input_codes, *parameters[:2], state_codes, *parameters[2:])
        biases, first_h, first_c, *triples = (name and w("Gather", name, w.constant(index)) for name in each)
        input_weights, state_weights = _dequantized(w, triples)
        halves = w.several(2, "Split", biases, num_outputs=2) if biases else [None]
        gates = w.plus(w("MatMul", rounded, input_weights), *halves)
        results.append(w.several(3, LSTM_STEPS, gates, state_weights, lengths, first_h, first_c, backwards=backwards))
    return [
        w("Concat", *[w("Unsqueeze", part, w.constant([-3])) for part in parts], axis=-3)
        for parts in zip(*results, strict=True)
    ]


def _unpacked(w: Writer, packed: Name, count: str, bits: int) -> str:
    """The first `count` codes along the last axis, as floats."""
    every = w("Mul", w("Squeeze", w("Shape", packed, start=-1)), w.constant(8 // bits))
    codes = w("Unpack", packed, every, bits=bits)
    return w("Cast", w("Slice", codes, w.constant([0]), count, w.constant([-1])), to=FLOAT32)


def _matmul_n_bits(
    w: Writer,
    a: Name,
    packed: Name,
    scales: Name,
    zeros: Name = None,
    groups: Name = None,
    bias: Name = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> str:
    w.require(not weight_prepacked, "weights that are packed for a GPU")
    w.require(bits in (2, 4, 8) and block_size > 0, f"blocks of {block_size} codes of {bits} bits")
    rows = w.constant([N, -1])
    codes, scales = _unpacked(w, w("Reshape", packed, rows), w.constant([K]), bits), w("Reshape", scales, rows)
    if zeros is None:
        codes = w("Sub", codes, w.constant(2 ** (bits - 1), FLOAT32))
    elif zeros in w.target.weights and w.target.weights[zeros].dtype != UINT8:
        zeros = w("Cast", w("Reshape", zeros, rows), to=FLOAT32)
    else:
        zeros = _unpacked(w, w("Reshape", zeros, rows), w.constant([-(-K // block_size)]), bits)
    if groups:
        scales, zeros, block_size = w("Gather", scales, groups, axis=1), zeros and w("Gather", zeros, groups, axis=1), 1
    weights = w("DequantizeLinear", codes, scales, zeros, axis=1, block_size=block_size)
    return w.plus(w("MatMul", a, w("Transpose", weights)), bias)


def _gather_blocks(
    w: Writer,
    table: str,
    indices: Name,
    scales: Name,
    zeros: Name = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> str:
    """The table stays quantized, unless its blocks lie along the axis that is gathered or one before it."""
    w.require(table in w.target.weights and bits in (2, 4, 8), "a table that is not a weight of 2, 4 or 8 bits")
    shape, is_packed = w.target.weights[table].shape, table not in w.target.narrow
    axis, block_size = quantize_axis % len(shape) - len(shape), block_size or shape[quantize_axis]
    gathers_first = gather_axis % len(shape) - len(shape) < axis
    codes: Name = table
    if gathers_first:
        codes, scales, zeros = (x and w("Gather", x, indices, axis=gather_axis) for x in (table, scales, zeros))
    if is_packed:
        codes = _unpacked(w, codes, w.constant([shape[-1] * 8 // bits]), bits)
        zeros = zeros and _unpacked(w, zeros, w("Shape", scales, start=-1), bits)
        codes = codes if zeros else w("Sub", codes, w.constant(2 ** (bits - 1), FLOAT32))
    floats = w("DequantizeLinear", codes, scales, zeros, axis=axis, block_size=block_size)
    return floats if gathers_first else w("Gather", floats, indices, axis=gather_axis)


_MICROSOFT: dict[str, Spelling] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulIntegerToFloat": matmul_to_float,
    "MatMulNBits": _matmul_n_bits,
    "NhwcMaxPool": lambda w, x, **window: w.over_channels(1, x, lambda x: w("MaxPool", x, **window)),
    "QEmbedLayerNormalization": _quantized_embedding,
    "QGemm": _qgemm,
    "QLinearAveragePool": _qlinear_average_pool,
    "QLinearConcat": lambda w, scale, zero, *parts, axis: _quantize(
        w, w("Concat", *_dequantized(w, parts), axis=axis), scale, zero
    ),
    "QLinearConv": lambda w, x, *inputs, channels_last=0, **window: w.over_channels(
        channels_last, x, lambda x: _qlinear_conv(w, x, *inputs, **window)
    ),
    "QLinearReduceMean": _qlinear_mean,
    "QLinearSoftmax": _qlinear_softmax,
    "QLinearWhere": lambda w, condition, *inputs: _quantize(
        w, w("Where", condition, *_dequantized(w, inputs[:6])), *inputs[6:]
    ),
    "QuantizeLinear": _quantize,
    **{f"QLinear{op}": functools.partial(_in_floats, op, 2) for op in ("Add", "Mul")},
    **{f"QLinear{op}": functools.partial(_in_floats, op, 1) for op in ("GlobalAveragePool", "LeakyRelu", "Sigmoid")},
}
SPELLINGS: dict[str, Spelling] = {
    "ConvInteger": functools.partial(_product, "ConvInteger", (1, 3), "filters"),
    "DequantizeLinear": _dequantize,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": functools.partial(_product, "QLinearMatMul", (3, 5), "columns"),
    "QuantizeLinear": _quantize,
    **{f"com.microsoft.{name}": spelling for name, spelling in _MICROSOFT.items()},
}
