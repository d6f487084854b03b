"""Small seeded networks, put through onnxruntime's optimizers and quantizers with their default settings."""

import functools
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from ops.graph.model import ModelError
from ops.inprocess import Function
from ops.onnx.loading import load_model
from tests.ops.graph.building import by_onnxruntime, normal

pytestmark = pytest.mark.models


@functools.cache
def networks():
    import torch
    from torch import nn

    from bench.networks import Network, Residual, frozen
    from bench.vision import as_if_trained

    class Vision(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), Residual(16, 16, 1, False)
            )
            self.left = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.LeakyReLU(0.1), nn.AvgPool2d(3, 2))
            self.right = nn.Sequential(nn.Conv2d(16, 8, 3, 2), nn.SiLU())
            self.head = nn.Sequential(
                nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 5)
            )
            as_if_trained(self)

        def forward(self, x):
            x = self.stem(x)
            return self.head(torch.cat([self.left(x), self.right(x)], 1))

    class Layer(nn.Module):
        """Written as BERT's is, which is the pattern that the transformer optimizer looks for."""

        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.mix = (nn.Linear(32, 32) for _ in range(4))
            self.feed = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
            self.first, self.second = nn.LayerNorm(32), nn.LayerNorm(32)

        def forward(self, x, mask):
            q, k, v = (f(x).view(*x.shape[:2], 4, 8).permute(0, 2, 1, 3) for f in (self.q, self.k, self.v))
            weights = (q @ k.transpose(-1, -2) / math.sqrt(8) + mask).softmax(-1)
            x = self.first(self.mix((weights @ v).permute(0, 2, 1, 3).reshape(*x.shape[:2], 32)) + x)
            return self.second(self.feed(x) + x)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layers = nn.LayerNorm(32), nn.ModuleList([Layer(), Layer()])

        def forward(self, x, mask):
            x, bias = self.norm(x), (1.0 - mask[:, None, None, :].float()) * -10000.0
            for layer in self.layers:
                x = layer(x, bias)
            return x

    class Forecaster(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(6, 16, batch_first=True, bidirectional=True), nn.Linear(32, 2)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    def inputs(*shape, masked=False):
        def make(seed=0):
            x, mask = torch.tensor(normal(*shape, seed=seed)), torch.arange(shape[1]) < torch.tensor([[9], [6]])
            return {"x": x, "mask": mask.long()} if masked else {"x": x}

        return make

    return {
        "vision": Network(frozen(Vision), inputs(2, 3, 14, 14), "y", {0: "batch"}),
        "encoder": Network(frozen(Encoder), inputs(2, 9, 32, masked=True), "y", {0: "batch", 1: "tokens"}),
        "forecaster": Network(frozen(Forecaster), inputs(2, 7, 6), "y", {0: "batch"}),
    }


def arrays(network, seed=0):
    return {name: x.numpy() for name, x in network.inputs(seed).items()}


def optimized(source, target, network, level="ORT_ENABLE_EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    onnxruntime.InferenceSession(source, options)


def fused(source, target, network, multi_head=False):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    optimize_model(str(source), optimization_options=options).save_model_to_file(str(target))


def dynamic(source, target, network):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def static(source, target, network, operators=False, sixteen_bits=False, **options):
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Calibration(CalibrationDataReader):
        batches = (arrays(network, seed) for seed in range(8))

        def get_next(self):
            return next(self.batches, None)

    if sixteen_bits:
        options |= {"activation_type": QuantType.QInt16, "weight_type": QuantType.QInt16}
    if operators:
        options |= {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    # Calibrated on it, the mask's -10000 would leave the scores no precision.
    masking = [node.name for node in onnx.load(source).graph.node if node.name.endswith(("/Add", "/Softmax"))]
    quantize_static(source, target, Calibration(), nodes_to_exclude=masking * ("mask" in arrays(network)), **options)


def four_bits(source, target, network):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source))
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


TOOLS = {
    **{tool.__name__: tool for tool in (optimized, fused, dynamic, static, four_bits)},
    "multi_head": functools.partial(fused, multi_head=True),
    "per_channel": functools.partial(static, per_channel=True),
    "sixteen_bits": functools.partial(static, sixteen_bits=True),
    "operators": functools.partial(static, operators=True),
}
# The network, the tools in their order, and ops that the file must hold for the case to mean anything.
ZOO = [
    ("vision", "optimized", "FusedConv FusedGemm QuickGelu"),
    ("encoder", "optimized", "FusedMatMul BiasGelu"),
    ("encoder", "fused", "Attention SkipLayerNormalization"),
    ("encoder", "multi_head", "MultiHeadAttention"),
    ("vision", "dynamic", "ConvInteger MatMulInteger"),
    ("encoder", "dynamic", "DynamicQuantizeLinear MatMulInteger"),
    ("encoder", "dynamic optimized", "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    ("encoder", "fused dynamic", "QAttention"),
    ("forecaster", "dynamic", "DynamicQuantizeLSTM"),
    ("vision", "static", "QuantizeLinear DequantizeLinear"),
    ("vision", "per_channel", "QuantizeLinear"),
    ("vision", "sixteen_bits", "QuantizeLinear"),
    ("encoder", "static", "QuantizeLinear"),
    ("vision", "static optimized", "QLinearConv"),
    ("vision", "operators", "QLinearConv QLinearAdd QLinearMul QLinearConcat QLinearSigmoid QLinearAveragePool QGemm"),
    ("encoder", "operators", "QLinearMatMul"),
    ("encoder", "four_bits", "MatMulNBits"),
]


def made(name, tools, folder):
    from bench.networks import export

    path = export(networks()[name], folder / "model.onnx")
    for k, tool in enumerate(tools):
        source, path = path, folder / f"model{k}.onnx"
        tool(source, path, networks()[name])
    return path


def distance(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("name", "tools", "ops"), ZOO, ids=[f"{name}-{tools}" for name, tools, _ in ZOO])
def test_values_follow_onnxruntime_and_derivatives_the_float_network(name, tools, ops, tmp_path):
    import torch

    network, path = networks()[name], made(name, [TOOLS[tool] for tool in tools.split()], tmp_path)
    proto, function, feeds = onnx.load(path), Function(load_model(path)), arrays(network)
    assert {node.op_type for node in proto.graph.node} >= {*ops.split()}
    (expected,), (x, *others) = by_onnxruntime(proto, feeds), network.inputs().values()
    seed, direction = normal(*expected.shape, seed=1), normal(*x.shape, seed=2)
    result = function.gradient(feeds, {"y": seed}, ["x"], tangents={"x": direction})

    x.requires_grad_()
    floats = network.module(x, *others)
    (gradient,) = torch.autograd.grad(floats, x, torch.tensor(seed), create_graph=True)
    (curvature,) = torch.autograd.grad(gradient, x, torch.tensor(direction))
    noise = distance(expected, floats.detach().numpy())
    # A value near a tie may round the other way. That must stay far below what quantizing changes, unless
    # the steps are so fine that float32's own rounding meets ties everywhere.
    assert distance(result.outputs["y"], expected) <= max(noise if tools == "sixteen_bits" else noise / 4, 1e-5)
    # Rounding moves the point, and flips a share of the kinks and ties that is proportional to the noise. Each flip
    # changes a whole element, so their norm goes as the root.
    tolerance = 1e-4 if noise < 1e-5 else 2 * (noise**0.5 if name == "vision" else noise)
    assert distance(result.gradients["x"], gradient.detach().numpy()) <= tolerance
    assert distance(result.gradient_tangents["x"], curvature.numpy()) <= 2 * tolerance


def test_a_file_laid_out_for_one_processor_says_how_to_save_it(tmp_path):
    path = made("vision", [functools.partial(optimized, level="ORT_ENABLE_ALL")], tmp_path)
    if not any(node.domain == "com.microsoft.nchwc" for node in onnx.load(path).graph.node):
        pytest.skip("onnxruntime has no such layout for this processor.")
    with pytest.raises(ModelError, match="ORT_ENABLE_EXTENDED"):
        load_model(path)


def test_the_published_quantized_minilm():
    from huggingface_hub import hf_hub_download

    from tests.models.test_real_models import sentences

    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in ("model_quantized", "model")]
    function, protos = Function(load_model(Path(paths[0]))), [onnx.load(path) for path in paths]
    for inputs in (sentences(1, 1), sentences(1, 16), sentences(3, 60)):
        (expected,), (floats,) = (by_onnxruntime(proto, inputs) for proto in protos)
        assert distance(function.run(inputs)["last_hidden_state"], expected) <= distance(expected, floats) / 4
