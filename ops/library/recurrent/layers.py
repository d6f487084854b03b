"""RNN, GRU and LSTM."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ops import Expression, Floats, Lazy, Node, Sample, Spec, Strings, Symbol, Values, composite
from ops.core.gradient import reshaped
from ops.library.adjoints import filled
from ops.library.recurrent.gates import clipping
from ops.library.recurrent.layer import DOCS, Direction, Layer, Pass, part
from ops.library.recurrent.recurrence import between

Blocks = Sequence[Values]

_RNN, _GRU, _LSTM = Layer(1, ("Tanh",)), Layer(3, ("Sigmoid", "Tanh")), Layer(4, ("Sigmoid", "Tanh", "Tanh"), 2)
_INPUTS = "X, W, R, B?, sequence_lens?: Tind, initial_h?"


def _example(gates: int) -> Sample:
    return Sample([[[1.0]], [[2.0]]], [[[0.5]] * gates], [[[0.25]] * gates])


@composite(
    f"RNN({_INPUTS}) -> Y?, Y_h?",
    onnx=True,
    doc=f"""A simple recurrent layer: each state is f(x Wᵀ + h Rᵀ + biases), where f is Tanh by default.
    {DOCS}""",
    shape=_RNN.shapes,
    params=["W", "R", "B"],
    example=_example(1),
    samples=_RNN.sample,
    large=_RNN.large,
)
def rnn(
    *inputs: Symbol | None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = ("Tanh", "Tanh"),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Expression]:
    def histories(one: Pass) -> list[Lazy]:
        (f,) = clipping(one.activations, clip)
        return one.run(lambda r, _, x: [f(x[0] + r[0])], 1, [(one.projected(one.bias), 1)])

    return _RNN.outputs(inputs, locals(), histories)


def _reset_after_the_product(one: Pass) -> list[Lazy]:
    f, g = one.activations
    hidden = one.spec.shape[2]

    def cell(r: Blocks, h: Blocks, x: Blocks, bias: Blocks = ()) -> list[Values]:
        r = [a + b for a, b in zip(r, bias, strict=True)] if bias else r
        update, new = f(x[0] + r[0]), g(x[2] + f(x[1] + r[1]) * r[2])
        return [(1 - update) * new + update * h[0]]

    if one.biases is None:
        return one.run(cell, 3, [(one.projected(None), 3)])
    return one.run(cell, 3, [(one.projected(one.biases[0]), 3), (reshaped(one.biases[1], (1, 1, 3 * hidden)), 3)])


def _reset_before_the_product(one: Pass) -> list[Lazy]:
    """A step has two products, so it takes two rounds. The first feeds the reset state to the second."""
    f, g = one.activations
    dtype, (steps, batch, hidden) = one.spec

    def cell(r: Blocks, _: Blocks, h: Blocks, update: Blocks, x: Blocks, turn: Blocks) -> list[Values]:
        is_first, state = turn[0] > 0, (1 - update[0]) * g(x[2] + r[2]) + update[0] * h[0]
        reset = f(x[1] + r[1]) * h[0]
        return [np.where(is_first, reset, state), np.where(is_first, h[0], state), f(x[0] + r[0])]

    def twice(x: Expression, width: int) -> Lazy:
        repeated = Node("Expand", Node("Unsqueeze", x, [1]), (steps, 2, batch, width))
        return reshaped(repeated, (2 * steps, batch, width))

    turns = reshaped(
        Node("Expand", np.array([0, 1] if one.backwards else [1, 0], dtype), (steps, 2)), (2 * steps, 1, 1)
    )
    given = [(twice(one.projected(one.bias), 3 * hidden), 3), (turns, 1)]
    first = [*one.first, *one.first, filled(Spec(dtype, (batch, hidden)), 0)]
    halves = dataclasses.replace(one, first=first, running=one.running and twice(one.running, 1))
    return [between(halves.run(cell, 3, given, repeat=2)[1], 0, 2 * steps + 1, 2)]


@composite(
    f"GRU({_INPUTS}) -> Y?, Y_h?",
    onnx=True,
    doc=f"""A layer of gated recurrent units. The gates lie in the order update, reset, new.

    The activations are that of the first two gates and that of the third: Sigmoid and Tanh by default.

    linear_before_reset: The reset gate scales the state's product, as in PyTorch, and not the state.{DOCS}""",
    shape=_GRU.shapes,
    params=["W", "R", "B"],
    example=_example(3),
    samples=lambda draw: _GRU.sample(draw, linear_before_reset=draw.flag()),
    large=lambda draw: _GRU.large(draw, linear_before_reset=True),
)
def gru(
    *inputs: Symbol | None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: bool = False,
) -> list[Expression]:
    def histories(one: Pass) -> list[Lazy]:
        one = dataclasses.replace(one, activations=clipping(one.activations, clip))
        return _reset_after_the_product(one) if linear_before_reset else _reset_before_the_product(one)

    return _GRU.outputs(inputs, locals(), histories)


@composite(
    f"LSTM({_INPUTS}, initial_c?, P?) -> Y?, Y_h?, Y_c?",
    onnx=True,
    doc=f"""A layer of long short-term memory. The gates lie in the order input, output, forget, new.

    The activations are that of the first three gates, that of the fourth, and that of the cell on its way out:
    Sigmoid, Tanh and Tanh by default.

    initial_c: The first cell, in the shape of initial_h.
    P: The weights of the cell in the input, output and forget gates: [directions, 3 · hidden].
    Y_c: The last cell.
    input_forget: The forget gate is 1 less the input gate.{DOCS}""",
    shape=_LSTM.shapes,
    params=["W", "R", "B", "P"],
    example=_example(4),
    samples=lambda draw: _LSTM.sample(draw, input_forget=draw.flag()),
    large=_LSTM.large,
)
def lstm(
    *inputs: Symbol | None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: Literal[0, 1] = 0,
) -> list[Expression]:
    def histories(one: Pass) -> list[Lazy]:
        (f, g), h = clipping(one.activations[:2], clip), one.activations[2]

        def cell(r: Blocks, _: Blocks, c: Blocks, x: Blocks, peepholes: Blocks = ()) -> list[Values]:
            def gate(k: int, seen: Values) -> Values:
                return f(x[k] + r[k] + peepholes[k] * seen if peepholes else x[k] + r[k])

            admitted = gate(0, c[0])
            new = (1 - admitted if input_forget else gate(2, c[0])) * c[0] + admitted * g(x[3] + r[3])
            return [gate(1, new) * h(new), new]

        given = [(one.projected(one.bias), 4)]
        if p := inputs[7]:
            given.append((reshaped(part(p, one.index), (1, 1, p.shape[1])), 3))
        return one.run(cell, 4, given)

    return _LSTM.outputs(inputs[:7], locals(), histories)
