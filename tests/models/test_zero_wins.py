"""Exported models at points where a step's own slope is infinite or NaN, but PyTorch's gradients are finite."""

import warnings

import numpy as np
import onnx
import pytest

from ops.inprocess import Function
from ops.onnx.loading import load_model

pytestmark = pytest.mark.models

WIDTH, HEADS, TOKENS = 32, 4, 6
EXPORTERS = pytest.mark.parametrize(("dynamo", "opset"), [(False, None), (True, 23)])


def assert_agrees_with_autograd(module, inputs, path, dynamo, opset):
    """In the value, and in the gradients of the float inputs and of the weights that keep their names."""
    import torch

    names = [f"x{k}" for k in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": dynamo, "opset_version": opset, "verbose": False}
        torch.onnx.export(module.eval(), inputs, path, input_names=names, output_names=["y"], **options)
    function = Function(load_model(path, expose_internals=True))
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in zip(names, inputs, strict=True)}
    y = module(*leaves.values())
    seed = torch.randn(y.shape)
    y.backward(seed)
    stored = {tensor.name for tensor in onnx.load(path).graph.initializer}
    varied = {name: x for name, x in leaves.items() if x.requires_grad}
    varied |= {name: x for name, x in module.named_parameters() if name in stored}
    result = function.gradient([x.numpy() for x in inputs], {"y": seed.numpy()}, [*varied])
    np.testing.assert_allclose(result.outputs["y"], y.detach(), 1e-4, 1e-5, equal_nan=False)
    for name, leaf in varied.items():
        np.testing.assert_allclose(result.gradients[name], leaf.grad, 1e-4, 1e-4, equal_nan=False, err_msg=name)


def decoder_block(style):
    import torch
    from torch import nn

    def rotated(x):
        angles = torch.arange(TOKENS)[:, None] * 0.1 ** torch.arange(WIDTH // HEADS // 2)
        first, second = x.chunk(2, -1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1
        )

    class RootMeanSquare(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            gated = style == "llama"
            self.norms = nn.ModuleList((RootMeanSquare if gated else nn.LayerNorm)(WIDTH) for _ in range(2))
            sizes = [(1, 3), (1, 1), (1, 4 if gated else 2), (2, 1)]
            self.layers = nn.ModuleList(nn.Linear(a * WIDTH, b * WIDTH, bias=not gated) for a, b in sizes)
            for parameter in self.norms.parameters():
                nn.init.uniform_(parameter, 0.5, 1.5)

        def forward(self, x, present):
            project, mix, up, down = self.layers
            q, k, v = project(self.norms[0](x)).view(-1, TOKENS, 3, HEADS, WIDTH // HEADS).permute(2, 0, 3, 1, 4)
            q, k = (rotated(q), rotated(k)) if style == "llama" else (q, k)
            allowed = torch.ones(TOKENS, TOKENS).tril().bool() & present[:, None, None, :]
            attended = nn.functional.scaled_dot_product_attention(q, k, v, allowed)
            x = x + mix(attended.transpose(1, 2).flatten(2))
            hidden = up(self.norms[1](x))
            if style == "llama":
                gate, hidden = hidden.chunk(2, -1)
                return x + down(nn.functional.silu(gate) * hidden)
            return x + down(nn.functional.gelu(hidden, approximate="tanh"))

    return Block()


def module_of(forward, *parts):
    from torch import nn

    class Module(nn.ModuleList):
        def forward(self, x, other):
            return forward(x, other)

    return Module(parts)


@EXPORTERS
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_left_padded_batch(style, dynamo, opset, tmp_path):
    import torch

    torch.manual_seed(0)
    first, second = decoder_block(style), decoder_block(style)
    module = module_of(lambda x, present: second(first(x, present), present), first, second)
    # Under a causal mask, a padding token on the left has nothing to attend to.
    present = torch.arange(TOKENS) >= torch.tensor([[0], [2], [5]])
    assert_agrees_with_autograd(module, (torch.randn(3, TOKENS, WIDTH), present), tmp_path / "m.onnx", dynamo, opset)


def test_distances_between_points_that_coincide(tmp_path):
    import torch

    torch.manual_seed(0)
    points, others = torch.randn(4, 3), torch.randn(5, 3)
    others[1] = points[2]
    assert_agrees_with_autograd(module_of(torch.cdist), (points, others), tmp_path / "m.onnx", False, None)


@EXPORTERS
def test_the_deviation_of_a_constant_row(dynamo, opset, tmp_path):
    import torch

    torch.manual_seed(0)
    x = torch.randn(3, 64)
    x[1] = 0.5
    module = module_of(lambda x, weights: x.std(1) * weights)
    assert_agrees_with_autograd(module, (x, torch.randn(3)), tmp_path / "m.onnx", dynamo, opset)
