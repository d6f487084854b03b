"""The recurrence of onnxruntime's DynamicQuantizeLSTM, which quantizes the hidden state anew at each step."""

import numpy as np

from ops import Expression, Node, Shape, Spec, Symbol, require
from ops.control.body import scratch_trace
from ops.control.scan import Rounds
from ops.core.declare import unlisted_composite
from ops.core.gradient import reshaped
from ops.core.registry import find
from ops.core.spec import require_shape
from ops.graph.graph import Origin
from opserve.dtypes import BOOL, FLOAT32, INT32


def _shapes(gates: Spec, r: Spec, lengths: Spec | None, h: Spec | None, c: Spec | None) -> list[Shape]:
    require(gates.ndim == 3 and r.ndim == 2 and gates.shape[0], "X", "needs X to be (steps, batch, size), with a step.")
    steps, batch, width = gates.shape
    size = r.shape[0]
    require(width == r.shape[1] == 4 * size, "R", f"needs W and R to have {4 * size} columns.")
    state = (batch, size)
    for name, given, shape in (("sequence_lens", lengths, (batch,)), ("initial_h", h, state), ("initial_c", c, state)):
        if given is not None:
            require_shape(given, shape, name)
    return [(steps, *state), state, state]


def _steps(
    gates: Symbol, r: Symbol, lengths: Symbol | None, h: Symbol | None, c: Symbol | None, *, backwards: bool
) -> list[Expression]:
    (steps, batch, width), trace = gates.shape, scratch_trace()
    state, rounds, apply = (
        Spec(FLOAT32, (batch, r.shape[0])),
        Rounds[Expression](trace, steps, backwards=backwards),
        trace.apply,
    )
    specs = (state, state, Spec(FLOAT32, (batch, width)), Spec(FLOAT32, r.shape), Spec(BOOL, (batch, 1)))
    hidden, cell, arriving, weights, is_live = (trace.placeholder(spec, chained=False) for spec in specs)

    rounded = apply("DequantizeLinear", *trace.add(find("DynamicQuantizeLinear"), [hidden], {}, Origin()))
    total, split = apply("Add", arriving, apply("MatMul", rounded, weights)), find("Split")
    *sums, candidate = trace.add(split, [total], split.read_attrs({"axis": 1, "num_outputs": 4}), Origin(), 4)
    admit, show, keep = (apply("Sigmoid", x) for x in sums)
    next_cell = apply("Add", apply("Mul", keep, cell), apply("Mul", admit, apply("Tanh", candidate)))
    shown = next_hidden = apply("Mul", show, apply("Tanh", next_cell))
    if lengths is not None:
        places = reshaped(Node("Range", np.array(0, INT32), steps, 1), (steps, 1, 1))
        rounds.stacks[is_live] = places < reshaped(lengths, (batch, 1))
        pairs = ((shown, trace.filled(state, 0)), (next_hidden, hidden), (next_cell, cell))
        shown, next_hidden, next_cell = (apply("Where", is_live, *pair) for pair in pairs)

    zeros = np.broadcast_to(np.zeros((), FLOAT32), state.shape)
    rounds.initial, rounds.following = {hidden: h or zeros, cell: c or zeros}, {hidden: next_hidden, cell: next_cell}
    rounds.stacks[arriving], rounds.shared[weights] = gates, r
    last_hidden, last_cell, every = rounds.terms([hidden, cell], [shown])
    return [every, last_hidden, last_cell]


LSTM_STEPS = unlisted_composite(
    "DynamicQuantizeLSTM(X, R, sequence_lens?: int32, initial_h?, initial_c?) -> Y, Y_h, Y_c",
    _steps,
    types={"T": {FLOAT32}},
    shape=_shapes,
)
"""One direction. X holds what the input and the biases add to the gates."""
