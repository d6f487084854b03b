"""Models with recurrent layers and control flow, from both of PyTorch's exporters with their default settings."""

import warnings

import numpy as np
import onnx
import pytest

from ops.inprocess import Function
from ops.onnx.loading import load_model
from tests.ops.graph.building import by_onnxruntime

pytestmark = pytest.mark.models

TRACED, DYNAMO = "traced", "dynamo"
BOTH = (TRACED, DYNAMO)
EXPORTERS = {
    "lstm_forecaster": BOTH,
    "gru_forecaster": BOTH,
    "relu_rnn": BOTH,
    "packed_lstm": (TRACED,),
    "rolled_out_cell": BOTH,
    "squeezed": BOTH,
    "conditional": (DYNAMO,),
    "scripted_branch": (TRACED,),
    "scripted_rnn": (TRACED,),
    "scripted_solver": (TRACED,),
    "scripted_filling": (TRACED,),
    "scripted_decoder": (TRACED,),
    "while_loop": (DYNAMO,),
    "graph_convolution": BOTH,
    "graph_attention": BOTH,
    "padded_decoder": BOTH,
}


def assert_close(actual, expected):
    expected = np.asarray(expected, np.float32)
    np.testing.assert_allclose(actual, expected, 0, 1e-4 * np.abs(expected).max() + 1e-7, strict=True)


def exported(specimen, exporter, path):
    import torch

    inputs = specimen.inputs(0)
    names = [f"input{k}" for k in range(len(inputs))]
    if exporter == DYNAMO:
        free = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in specimen.free]}
    else:
        axes = [{axis: f"{name}_{axis}" for axis in axes} for name, axes in zip(names, specimen.free, strict=True)]
        free = {"dynamic_axes": dict(zip(names, axes, strict=True)), "dynamo": False}
    module = torch.jit.script(specimen.module) if specimen.scripted else specimen.module
    torch.onnx.export(module, inputs, path, input_names=names, output_names=["y"], **free)
    return names


@pytest.mark.parametrize(("name", "exporter"), [(name, x) for name, exporters in EXPORTERS.items() for x in exporters])
def test_values_agree_with_onnxruntime_and_derivatives_with_pytorch(name, exporter, tmp_path):
    from tests.models import control_zoo

    assert_agrees(getattr(control_zoo, name), exporter, tmp_path)


def assert_agrees(make, exporter, tmp_path):
    import torch

    torch.manual_seed(0)
    specimen, path = make(), tmp_path / "model.onnx"
    specimen.module.eval()
    with warnings.catch_warnings(action="ignore"):
        names = exported(specimen, exporter, path)
    function = Function(load_model(path))
    specimen.module.double()
    for variant in range(3):
        first, *others = specimen.inputs(variant)
        arrays = {name: x.numpy() for name, x in zip(names, (first, *others), strict=True)}
        output = function.run(arrays)["y"]
        assert_close(output, by_onnxruntime(onnx.load(path), arrays)[0])

        seed, direction = torch.randn(output.shape), torch.randn(first.shape)
        result = function.gradient(arrays, {"y": seed.numpy()}, names[:1], tangents={names[0]: direction.numpy()})
        x = first.double().requires_grad_()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y = (specimen.eager or specimen.module)(x, *others)
            (gradient,) = torch.autograd.grad(y, x, seed.double(), create_graph=True)
            (curvature,) = torch.autograd.grad((gradient * direction).sum() + 0 * x.sum(), x)
        assert_close(output, y.detach())
        assert_close(result.gradients[names[0]], gradient.detach())
        assert_close(result.gradient_tangents[names[0]], curvature)
