"""Networks in plain PyTorch, with seeded random weights, for the benchmarks and the model tests."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench import vision
from bench.vision import as_if_trained, classifier, normed_conv


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            convs = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        else:
            convs = [(inputs, width, 3, stride), (width, width, 3)]
        layers = [layer for conv in convs for layer in (*normed_conv(*conv), nn.ReLU(inplace=True))]
        self.branch = nn.Sequential(*layers[:-1])
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Sequential(*([] if same else normed_conv(inputs, self.outputs, 1, stride)))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...], bottleneck: bool) -> None:
        super().__init__()
        layers = [*normed_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = 64
        for stage, depth in enumerate(depths):
            for index in range(depth):
                layers.append(block := Residual(channels, 64 << stage, 2 if stage and not index else 1, bottleneck))
                channels = block.outputs
        self.layers = nn.Sequential(*layers, *classifier(channels))
        as_if_trained(self)

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.mixed_norm, self.fed_norm = (nn.LayerNorm(width, eps=1e-12) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            project(x).view(x.shape[0], x.shape[1], self.heads, self.head_width).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=self.head_width**-0.5)
        x = self.mixed_norm(x + self.mix(attended.transpose(1, 2).flatten(2)))
        return self.fed_norm(x + self.feed(x))


class MiniLM(nn.Module):
    """The architecture of all-MiniLM-L6-v2. It takes word embeddings, not tokens, so that its input has a gradient."""

    def __init__(self, layers: int = 6, width: int = 384, heads: int = 12, inner: int = 1536) -> None:
        super().__init__()
        self.positions = nn.Embedding(512, width)
        self.token_types = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.layers = nn.ModuleList(EncoderLayer(width, heads, inner) for _ in range(layers))

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
        x = inputs_embeds + self.token_types(torch.zeros_like(attention_mask))
        x = self.norm(x + self.positions(torch.arange(inputs_embeds.shape[1])))
        mask = (1.0 - attention_mask[:, None, None, :].to(x.dtype)) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, mask)
        return x


class Network(NamedTuple):
    module: nn.Module
    """In evaluation mode, with weights that need no gradient."""
    inputs: Callable[..., dict[str, Tensor]]
    """Makes seeded inputs of given sizes. The first is the one to differentiate."""
    output: str
    dynamic: Mapping[int, str]
    """The axes that every input may vary, and their names."""


def frozen(make: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().eval().requires_grad_(False)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def _images(batch: int = 2, side: int = 224) -> dict[str, Tensor]:
    return {"image": normal(batch, 3, side, side)}


def resnet18() -> Network:
    return Network(frozen(lambda: ResNet((2, 2, 2, 2), bottleneck=False)), _images, "logits", {0: "batch"})


def resnet50() -> Network:
    return Network(frozen(lambda: ResNet((3, 4, 6, 3), bottleneck=True)), _images, "logits", {0: "batch"})


def mobilenet() -> Network:
    return Network(frozen(vision.MobileNet), _images, "logits", {0: "batch"})


def convnext() -> Network:
    return Network(frozen(vision.ConvNeXt), _images, "logits", {0: "batch"})


def unet() -> Network:
    return Network(frozen(vision.UNet), functools.partial(_images, side=64), "map", {0: "batch"})


def minilm(layers: int = 6) -> Network:
    def inputs(batch: int = 2, tokens: int = 16) -> dict[str, Tensor]:
        mask = torch.ones(batch, tokens, dtype=torch.int64)
        return {"inputs_embeds": normal(batch, tokens, 384), "attention_mask": mask}

    return Network(frozen(lambda: MiniLM(layers)), inputs, "last_hidden_state", {0: "batch", 1: "tokens"})


def export(network: Network, path: Path, dynamo: bool = False, opset: int | None = None) -> Path:
    """Write the network as ONNX, with the exporter built on `torch.export` or with the older, tracing one."""
    inputs = network.inputs()
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": {name: dict(network.dynamic) for name in inputs}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.module,
            tuple(inputs.values()),
            path,
            input_names=[*inputs],
            output_names=[network.output],
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **sizes,
        )
    return path


def value_and_gradient(network: Network, inputs: Mapping[str, Tensor], seed: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch's output, and its gradient with respect to the first input."""
    first, *others = inputs.values()
    first = first.detach().requires_grad_()
    output = network.module(first, *others)
    return output.detach(), torch.autograd.grad(output, first, seed)[0]
