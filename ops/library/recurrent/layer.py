"""What RNN, GRU and LSTM share: their checks, their directions, their layouts and their lengths."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ops import Array, Draw, Expression, Lazy, Node, Sample, Shape, Spec, Symbol, Values, require
from ops.core.batching import Batching, Lane
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.adjoints import filled
from ops.library.recurrent.cell import Operand, cell_of
from ops.library.recurrent.gates import Activation, activations_of
from ops.library.recurrent.recurrence import between, recurrence
from opserve.dtypes import BOOL

Direction = Literal["forward", "reverse", "bidirectional"]
Given = tuple[Lazy, int]
"""A tensor of rank 3 that the rounds are given, and how many blocks its last axis holds."""

DOCS = """
    X: The inputs: [steps, batch, features], or with layout 1 [batch, steps, features].
    W: The weights of the inputs: [directions, gates · hidden, features].
    R: The weights of the state: [directions, gates · hidden, hidden].
    B: The biases of the inputs, then those of the state: [directions, 2 · gates · hidden]. Zeros by default.
    sequence_lens: Each sample's number of steps. Past it Y is 0 and the state stands still. With no step, it is 0 too.
    initial_h: The first state: [directions, batch, hidden], or with layout 1 [batch, directions, hidden].
    Y: Every state: [steps, directions, batch, hidden], or with layout 1 [batch, steps, directions, hidden].
    Y_h: The last state, in the shape of initial_h.
    activations: For each direction in turn, some of Affine, Elu, HardSigmoid, LeakyRelu, Relu, ScaledTanh, Sigmoid,
        Softplus, Softsign, Tanh and ThresholdedRelu.
    activation_alpha: The alpha of each activation that has one, in their order.
    activation_beta: The beta of each activation that has one, in their order.
    clip: A bound on the size of each gate's input.
    direction: Which way the steps are taken.
    hidden_size: The length of a state, which R also gives.
    layout: 1 puts the batch first.
"""


def _running(lengths: Array, *, steps: int) -> Array:
    valid = ((lengths >= 0) & (lengths <= steps)).all()
    require(valid, "sequence_lens", f"needs each of sequence_lens to be from 0 to {steps}.", "invalid_value")
    return np.arange(steps)[:, None, None] < lengths[:, None]


_RUNNING = unlisted(
    "Lengths(sequence_lens: Tind) -> running: bool",
    _running,
    shape=lambda lengths, *, steps: (steps, lengths.size, 1),
    batch=Batching(lanes=lambda _: [Lane([0], [1])]),
)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One direction of a layer."""

    x: Lazy
    """Of shape [steps, batch, features]."""
    w: Lazy
    r: Lazy
    biases: tuple[Lazy, Lazy] | None
    first: Sequence[Expression]
    running: Lazy | None
    activations: Sequence[Activation]
    index: int
    backwards: bool
    spec: Spec
    """Of the states of all the steps."""

    def run(
        self, formula: Callable[..., Sequence[Values]], gates: int, given: Sequence[Given], repeat: int = 1
    ) -> list[Lazy]:
        """The history of each state. The formula takes the blocks of the product, the states and what is `given`."""
        dtype, count = self.spec.dtype, len(self.first)
        operands = [Operand(dtype, blocks) for blocks in (gates, *[1] * count, *(blocks for _, blocks in given))]
        inputs = [Node("Transpose", self.r), *self.first, *(term for term, _ in given)]

        def standing_still(*blocks: Sequence[Values]) -> list[Values]:
            *others, (running,) = blocks
            return [np.where(running, new, old) for new, (old,) in zip(formula(*others), others[1:], strict=False)]

        if self.running:
            operands, inputs = [*operands, Operand(BOOL, 1)], [*inputs, self.running]
        steps, batch, hidden = self.spec.shape
        inputs.insert(1 + count, filled(Spec(dtype, (batch, gates * hidden)), 0))
        cell = cell_of(standing_still if self.running else formula, operands, count)
        return recurrence(cell, inputs, repeat * steps, self.backwards)[:count]

    def projected(self, bias: Lazy | None) -> Lazy:
        """The inputs' part in the gates of all the steps, as one product."""
        return Node("Gemm", self.x, self.w, bias, transB=True)

    @property
    def bias(self) -> Lazy | None:
        return self.biases and self.biases[0] + self.biases[1]


@dataclasses.dataclass(frozen=True)
class Layer:
    gates: int
    activations: tuple[str, ...]
    """The usual ones of a direction."""
    states: int = 1

    def shapes(self, x: Spec, w: Spec, r: Spec, *others: Spec | None, **attrs: Any) -> list[Shape]:
        for name, tensor in (("X", x), ("W", w), ("R", r)):
            require(tensor.ndim == 3, name, f"needs {name} to have rank 3, but it has rank {tensor.ndim}.")
        layout, directions, hidden = attrs["layout"], 1 + (attrs["direction"] == "bidirectional"), r.shape[2]
        require(attrs["hidden_size"] in (None, hidden), "hidden_size", f"needs hidden_size to be R's, {hidden}.")
        require(attrs["clip"] is None or attrs["clip"] > 0, "clip", "needs clip to be positive.")
        self._activations(attrs, directions)
        steps, batch = x.shape[layout], x.shape[1 - layout]
        state = (batch, directions, hidden) if layout else (directions, batch, hidden)
        expected = {
            "W": (directions, self.gates * hidden, x.shape[2]),
            "R": (directions, self.gates * hidden, hidden),
            "B": (directions, 2 * self.gates * hidden),
            "sequence_lens": (batch,),
            "initial_h": state,
            "initial_c": state,
            "P": (directions, 3 * hidden),
        }
        for (name, shape), given in zip(expected.items(), (w, r, *others), strict=False):
            if given is not None:
                require_shape(given, shape, name)
        return [(batch, steps, directions, hidden) if layout else (steps, *state), *[state] * self.states]

    def _activations(self, attrs: Mapping[str, Any], directions: int) -> list[Activation]:
        each = len(self.activations)
        names = attrs["activations"] or self.activations * directions
        fits = len(names) in (each * directions, each * 2)
        require(fits, "activations", f"needs {each} activations for each direction, but there are {len(names)} in all.")
        return activations_of(names, attrs["activation_alpha"], attrs["activation_beta"])

    def outputs(
        self, inputs: Sequence[Symbol | None], attrs: Mapping[str, Any], histories: Callable[[Pass], Sequence[Lazy]]
    ) -> list[Expression]:
        """`inputs` are the op's, up to the first states."""
        x, w, r, b, lengths, *initial = inputs
        assert x and w and r
        layout, (directions, width, hidden) = attrs["layout"], r.shape
        steps, batch = x.shape[layout], x.shape[1 - layout]
        spec, each = Spec(x.dtype, (steps, batch, hidden)), len(self.activations)
        activations, running = self._activations(attrs, directions), lengths and Node(_RUNNING, lengths, steps=steps)
        zeros, results = filled(Spec(x.dtype, (batch, hidden)), 0), []
        for index in range(directions):
            backwards = bool(index) or attrs["direction"] == "reverse"
            bias = b and part(b, index)
            one = Pass(
                Node("Transpose", x, perm=[1, 0, 2]) if layout else x,
                part(w, index),
                part(r, index),
                (between(bias, 0, width), between(bias, width, 2 * width)) if bias else None,
                [zeros if state is None else part(state, index, layout) for state in initial],
                running,
                activations[index * each : (index + 1) * each],
                index,
                backwards,
                spec,
            )
            made = histories(one)
            y = between(made[0], 1 - backwards, 1 - backwards + steps)
            last: list[Lazy] = [Node("Gather", history, 0 if backwards else steps) for history in made]
            if lengths and running:
                y = Node("Where", running, y, 0)
                last = [Node("Where", reshaped(lengths > 0, (batch, 1)), state, 0) for state in last]
            y = reshaped(y, (steps, 1, batch, hidden))
            results.append([y, *(reshaped(state, (1, batch, hidden)) for state in last)])
        joined: list[Expression] = []
        for k, parts in enumerate(zip(*results, strict=True)):
            whole = Node("Concat", *parts, axis=-3) if directions > 1 else parts[0]
            joined.append(Node("Transpose", whole, perm=[1, 0, 2] if k else [2, 0, 1, 3]) if layout else whole)
        return joined

    def sample(self, draw: Draw, **attrs: Any) -> Sample:
        steps, batch, features, hidden = (draw.integer(1, most) for most in (3, 2, 2, 2))
        direction, layout = draw.choice(*["forward", "reverse"] * 2, "bidirectional"), draw.integer(0, 1)
        directions, width = 1 + (direction == "bidirectional"), self.gates * hidden
        state = (batch, directions, hidden) if layout else (directions, batch, hidden)
        x = draw.floats((batch, steps, features) if layout else (steps, batch, features))
        weights = [draw.floats((directions, width, size), -1, 1) for size in (features, hidden)]
        others = [draw.floats((directions, 2 * width), -1, 1), draw.integers((batch,), 0, steps).astype(np.int32)]
        others += [
            draw.floats(shape, -1, 1) for shape in [state, state, (directions, 3 * hidden)][: 2 * self.states - 1]
        ]
        given = [x, *weights, *(draw.choice(other, None) for other in others)]
        count = draw.integer(1, 1 + self.states)
        return Sample(*given, output_count=count, direction=direction, layout=layout, **attrs)

    def large(self, draw: Draw, **attrs: Any) -> Sample:
        shapes = [(1, self.gates * 128, 64), (1, self.gates * 128, 128), (1, self.gates * 256)]
        return Sample(draw.floats((100, 32, 64)), *(draw.floats(shape, -0.1, 0.1) for shape in shapes), **attrs)


def part(whole: Symbol, index: int, axis: int = 0) -> Lazy:
    """One direction's part of an input, as a view."""
    kept = whole.shape[:axis] + whole.shape[axis + 1 :]
    return reshaped(whole if whole.shape[axis] == 1 else Node("Slice", whole, [index], [index + 1], [axis]), kept)
