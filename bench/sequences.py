"""Seeded networks without convolutions: transformers, a narrow, a recurrent and a graph network."""

import torch
from torch import Tensor, nn

from bench.networks import Network, frozen, normal


class PreNormLayer(nn.Module):
    """Attention written out, with one product for queries, keys and values, as vision transformers have it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(self.attention_norm(x)).view(x.shape[0], x.shape[1], 3, self.heads, self.head_width)
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind(0)
        weights = (query @ key.transpose(-1, -2) * self.head_width**-0.5).softmax(-1)
        x = x + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return x + self.feed(self.feed_norm(x))


def vision_transformer() -> Network:
    def make() -> nn.Module:
        return nn.Sequential(*(PreNormLayer(192, 3) for _ in range(6)), nn.LayerNorm(192))

    def inputs(batch: int = 2, tokens: int = 50) -> dict[str, Tensor]:
        return {"input": normal(batch, tokens, 192)}

    return Network(frozen(make), inputs, "features", {0: "batch", 1: "tokens"})


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class DecoderLayer(nn.Module):
    """Rotary positions and a gated feed-forward block, as in Llama."""

    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.attention_norm, self.feed_norm = RmsNorm(width), RmsNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        normed, half = self.attention_norm(x), self.head_width // 2
        query, key, value = (
            project(normed).view(x.shape[0], x.shape[1], self.heads, self.head_width).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        query, key = (y * cos + torch.cat([-y[..., half:], y[..., :half]], -1) * sin for y in (query, key))
        key, value = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.feed_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """A few new tokens, which attend to a cache of keys and values for each layer."""

    def __init__(self, layers: int = 4, width: int = 512, heads: int = 8, inner: int = 1376) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(width, heads, inner) for _ in range(layers))
        self.register_buffer("frequencies", 10_000 ** -torch.linspace(0, 1, width // heads // 2))

    def forward(self, embeds: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        past, new = keys.shape[3], embeds.shape[1]
        positions = torch.arange(new) + past
        angles = (positions[:, None] * self.frequencies).repeat(1, 2)
        mask = torch.where(torch.arange(past + new) <= positions[:, None], 0.0, -torch.inf)
        for index, layer in enumerate(self.layers):
            embeds = layer(embeds, keys[:, index], values[:, index], angles.cos(), angles.sin(), mask)
        return embeds


def decoder() -> Network:
    def inputs(batch: int = 2, tokens: int = 4) -> dict[str, Tensor]:
        cache = normal(2, batch, 4, 8, 64, 64)
        return {"embeds": normal(batch, tokens, 512), "keys": cache[0], "values": cache[1]}

    return Network(frozen(Decoder), inputs, "hidden", {0: "batch"})


def narrow() -> Network:
    def make() -> nn.Module:
        hidden = [layer for _ in range(4) for layer in (nn.GELU(), nn.Linear(64, 64))]
        return nn.Sequential(nn.Linear(3, 64), *hidden, nn.GELU(), nn.Linear(64, 1))

    return Network(frozen(make), lambda batch=7: {"input": normal(batch, 3)}, "field", {0: "batch"})


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrent, self.head = nn.LSTM(16, 128, 2, batch_first=True), nn.Linear(128, 4)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.recurrent(series)[0])


def recurrent() -> Network:
    return Network(frozen(Forecaster), lambda batch=1: {"series": normal(batch, 200, 16)}, "forecast", {0: "batch"})


class MessagePassing(nn.Module):
    """Each edge sends a message, and each node adds up those that it gets."""

    def __init__(self, nodes: int = 1500, edges: int = 9000, width: int = 64) -> None:
        super().__init__()
        self.register_buffer("senders", torch.randint(nodes, (edges,)))
        self.register_buffer("receivers", torch.randint(nodes, (edges,)))
        self.messages, self.updates = (
            nn.ModuleList(
                nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(3)
            )
            for _ in range(2)
        )

    def forward(self, nodes: Tensor) -> Tensor:
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(torch.cat([nodes[self.senders], nodes[self.receivers]], -1))
            received = torch.zeros_like(nodes).scatter_add(0, self.receivers[:, None].expand_as(sent), sent)
            nodes = nodes + update(torch.cat([nodes, received], -1))
        return nodes


def graph_network() -> Network:
    return Network(frozen(MessagePassing), lambda: {"nodes": normal(1500, 64)}, "updated", {})
