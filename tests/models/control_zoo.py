"""Small PyTorch models that export to recurrent layers, If, Loop and sequences."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Specimen(NamedTuple):
    module: nn.Module
    inputs: Callable
    """Of variant 0, which is exported, and of 1 and 2, with other sizes. The first is differentiated by."""
    free: list
    """The dynamic axes of each input."""
    scripted: bool = False
    eager: Callable | None = None
    """The same function, where autograd has no second derivative of the module."""


class Wired(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def series(variant):
    return (torch.randn((3, 1, 5)[variant], 6, 4),)


def ragged_series(variant):
    return (torch.randn((3, 1, 5)[variant], (6, 9, 2)[variant], 4),)


def forecaster(recurrent, width):
    module = Wired(lambda x, rnn, head: head(rnn(x)[0][:, -1]), rnn=recurrent, head=nn.Linear(width, 2))
    return Specimen(module, series, [[0]])


def lstm_forecaster():
    return forecaster(nn.LSTM(4, 8, 2, batch_first=True), 8)


def gru_forecaster():
    return forecaster(nn.GRU(4, 8, 2, batch_first=True, bidirectional=True), 16)


def relu_rnn():
    module = Wired(lambda x, rnn: rnn(x)[0].sin(), rnn=nn.RNN(4, 8, nonlinearity="relu", bias=False))
    return Specimen(module, lambda _: series(0), [[]])


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 5, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed, (_, cell) = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
        return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0].sum(1)[:, :5] + cell.sum(0)


def packed_lstm():
    lengths = [[6, 4, 1], [6], [6, 5, 5, 2, 1]]
    return Specimen(Packed(), lambda variant: (*series(variant), torch.tensor(lengths[variant])), [[0], [0]])


def rolled_out_cell():
    def forecast(x, encoder, cell, head):
        state, steps = encoder(x)[1][0], []
        for _ in range(3):
            steps.append(head(state))
            state = cell(steps[-1], state)
        return torch.stack(steps, 1)

    layers = {"encoder": nn.GRU(4, 6, batch_first=True), "cell": nn.GRUCell(2, 6), "head": nn.Linear(6, 2)}
    return Specimen(Wired(forecast, **layers), series, [[0]])


def squeezed():
    module = Wired(lambda x, head: head(x.squeeze(1)).tanh(), head=nn.Linear(4, 2))
    return Specimen(module, lambda variant: (torch.randn(3 + variant, 1, 4),), [[0, 1]])


def signed(variant):
    return (torch.randn(3 + variant, 4) + (2, -2, 2)[variant],)


def conditional():
    def branch(x):
        return x.sin() if x.sum() > 0 else x.tanh() * x

    module = Wired(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.tanh() * x, (x,)))
    return Specimen(module, signed, [[0]], eager=branch)


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = nn.Linear(4, 2), nn.Linear(4, 3)

    def forward(self, x):
        return self.high(x).sin() if x.sum() > 0 else self.low(x).tanh()


def scripted_branch():
    return Specimen(Branch(), signed, [[0]], scripted=True)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(5, 5), nn.Linear(4, 5)

    def forward(self, x):
        state, states = x.new_zeros(x.size(0), 5), []
        for step in range(x.size(1)):
            state = torch.tanh(self.inner(state) + self.outer(x[:, step]))
            if state.sum() > 0:
                state = state * state
            states.append(state)
        return torch.stack(states, 1)


def scripted_rnn():
    return Specimen(ByHand(), ragged_series, [[0, 1]], scripted=True)


class Solver(nn.Module):
    def forward(self, x):
        target = x * x + 1
        root = target
        while (root * root - target).abs().max() > 1e-2:
            root = (root + target / root) / 2
        return root


def scripted_solver():
    return Specimen(Solver(), signed, [[0]], scripted=True)


class Filling(nn.Module):
    def forward(self, x):
        out = torch.zeros_like(x)
        for row in range(x.size(0)):
            for step in range(x.size(1)):
                out[row, step] = x[row, : step + 1].sum(0).sin()
        return out


def scripted_filling():
    return Specimen(Filling(), ragged_series, [[0, 1]], scripted=True)


class Generating(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        for _ in range(4):
            weights = (x[:, -1:] @ x.transpose(1, 2)).softmax(-1)
            x = torch.cat([x, self.head(weights @ x)], 1)
        return x


def scripted_decoder():
    return Specimen(Generating(), ragged_series, [[0, 1]], scripted=True)


def while_loop():
    def goes_on(x):
        return x.abs().sum() > 1

    def shrunk(x):
        return (x.sin() * 0.7,)

    def eager(x):
        while goes_on(x):
            (x,) = shrunk(x)
        return x

    return Specimen(Wired(lambda x: torch.while_loop(goes_on, shrunk, (x,))[0]), signed, [[0]], eager=eager)


def nodes_and_edges(variant):
    count = 5 + 2 * variant
    return torch.randn(count, 4), torch.randint(count, (2, 3 * count))


def summed_at(nodes, targets, messages):
    zeros = messages.new_zeros(nodes.size(0), messages.size(1))
    return zeros.scatter_add(0, targets[:, None].expand_as(messages), messages)


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 3)])

    def forward(self, x, edges):
        source, target = edges[0], edges[1]
        scale = (1 + summed_at(x, target, torch.ones_like(x[source, :1]))).rsqrt()
        for layer in self.layers:
            x = layer(x) * scale
            x = torch.tanh((x + summed_at(x, target, x[source])) * scale)
        return x


def graph_convolution():
    return Specimen(Convolving(), nodes_and_edges, [[0], [1]])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.score = nn.Linear(4, 5), nn.Linear(10, 1)

    def forward(self, x, edges):
        x, source, target = self.message(x), edges[0], edges[1]
        weights = nn.functional.leaky_relu(self.score(torch.cat([x[source], x[target]], 1)), 0.2).exp()
        shares = weights / summed_at(x, target, weights)[target]
        return nn.functional.elu(summed_at(x, target, shares * x.index_select(0, source)))


def graph_attention():
    return Specimen(Attending(), nodes_and_edges, [[0], [1]])


class PaddedDecoder(nn.Module):
    """With padding on the left, the first rows of its causal mask attend to nothing."""

    def __init__(self):
        super().__init__()
        self.norm, self.heads, self.out = nn.LayerNorm(4), nn.Linear(4, 12), nn.Linear(4, 4)

    def forward(self, x, mask):
        batch, length = x.size(0), x.size(1)
        q, k, v = (y.reshape(batch, length, 2, 2).transpose(1, 2) for y in self.heads(self.norm(x)).chunk(3, -1))
        allowed = torch.ones(length, length, dtype=torch.bool).tril() & mask[:, None, None]
        scores = (q @ k.transpose(2, 3)).masked_fill(~allowed, torch.finfo(torch.float32).min)
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, 4))


def padded_decoder():
    def inputs(variant):
        (x,) = ragged_series(variant)
        return x, torch.arange(x.size(1)) >= torch.arange(1, x.size(0) + 1)[:, None] % x.size(1)

    return Specimen(PaddedDecoder(), inputs, [[0, 1], [0, 1]])
