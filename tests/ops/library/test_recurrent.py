"""RNN, GRU and LSTM, with every attribute, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper

from ops import OpError
from ops.formula.compiling import compiling
from ops.inprocess import bind, run
from tests.ops.graph.building import by_onnxruntime, loaded, model, normal, value
from tests.ops.graph.differences import assert_near, check_derivatives

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
KINDS = {
    "RNN": ("RNN", {}),
    "GRU": ("GRU", {}),
    "GRU as in PyTorch": ("GRU", {"linear_before_reset": 1}),
    "LSTM": ("LSTM", {}),
    "coupled LSTM": ("LSTM", {"input_forget": 1}),
}
kinds = pytest.mark.parametrize(("op", "attrs"), KINDS.values(), ids=KINDS)


def inputs_of(op, directions=1, lengths=None, steps=5, batch=3, hidden=4, dtype=np.float32):
    width, state = GATES[op] * hidden, (directions, batch, hidden)
    shapes = {"X": (steps, batch, 2), "W": (directions, width, 2), "R": (directions, width, hidden)}
    shapes |= {"B": (directions, 2 * width), "sequence_lens": (), "initial_h": state}
    shapes |= {"initial_c": state, "P": (directions, 3 * hidden)} if op == "LSTM" else {}
    inputs = {name: normal(*shape, dtype=dtype, seed=k) / hidden**0.5 for k, (name, shape) in enumerate(shapes.items())}
    return inputs | {"sequence_lens": None if lengths is None else np.int32(lengths)}


def as_model(op, inputs, **attrs):
    given = {name: x for name, x in inputs.items() if x is not None}
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (op == "LSTM")]
    names = [name if name in given else "" for name in inputs]
    call = helper.make_node(op, names, outputs, hidden_size=inputs["R"].shape[2], **attrs)
    declared = [value(name, x.dtype, x.shape) for name, x in given.items()]
    return model([call], declared, [value(name, inputs["X"].dtype) for name in outputs]), given


def check_values(op, inputs, **attrs):
    proto, given = as_model(op, inputs, **attrs)
    for actual, expected in zip(loaded(proto).run(given).values(), by_onnxruntime(proto, given), strict=True):
        assert_near(actual, expected, 2e-5)


@kinds
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
@pytest.mark.parametrize("clip", [None, 0.4])
def test_values(op, attrs, direction, lengths, clip):
    inputs = inputs_of(op, 1 + (direction == "bidirectional"), lengths)
    check_values(op, inputs, direction=direction, clip=clip, **attrs)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(
    ("name", "numbers"),
    {
        **dict.fromkeys(["Relu", "Sigmoid", "Softsign", "Softplus"], 0),
        **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
        **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
    }.items(),
)
def test_activations(op, name, numbers):
    count = 2 * ACTIVATIONS[op]
    alphas, betas = (
        np.linspace(start, 0.6, count).tolist() if numbers > k else None for k, start in enumerate([0.1, 0.4])
    )
    attrs = {"activations": [name] * count, "activation_alpha": alphas, "activation_beta": betas}
    check_values(op, inputs_of(op, 2, steps=3), direction="bidirectional", **attrs)


def test_only_the_activations_that_have_an_alpha_take_one():
    names = ["HardSigmoid", "Tanh", "LeakyRelu"]
    check_values("LSTM", inputs_of("LSTM"), activations=names, activation_alpha=[0.3, 0.1], activation_beta=[0.4])


@pytest.mark.parametrize("when", ["never", "at once"])
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(300, 1, 64), (20, 32, 128), (4, 30, 100)])
def test_long_and_wide_layers(steps, batch, hidden, when):
    inputs = inputs_of("LSTM", 2, steps=steps, batch=batch, hidden=hidden)
    with compiling(when):
        check_values("LSTM", inputs, direction="bidirectional")


@kinds
def test_derivatives_agree_with_differences(op, attrs):
    inputs = inputs_of(op, 2, [3, 1], steps=3, batch=2, hidden=2, dtype=np.float64)
    proto, given = as_model(op, inputs, direction="bidirectional", clip=1.5, **attrs)
    check_derivatives(loaded(proto), given)


def test_the_gradient_of_a_large_batch_is_that_of_its_samples():
    inputs = [*inputs_of("LSTM", steps=20, batch=32, hidden=128).values()][:4]
    whole, first = (
        bind("LSTM", inputs, {}).gradient([x, *inputs[1:]]).gradients["X"] for x in (inputs[0], inputs[0][:, :1])
    )
    assert_near(whole[:, :1], first, 1e-5)


@kinds
def test_padding_reaches_no_value_and_no_gradient(op, attrs):
    inputs = inputs_of(op, 2, [5, 1, 2])
    proto, given = as_model(op, inputs, direction="bidirectional", **attrs)
    expected = loaded(proto).gradient(given)
    given["X"][2:, 1:] = np.nan
    actual = loaded(proto).gradient(given)
    for name, y in (expected.outputs | expected.gradients).items():
        assert_near((actual.outputs | actual.gradients)[name], y)


@pytest.mark.parametrize(
    ("lengths", "attrs", "message"),
    [
        ([5, 6, 1], {}, "sequence_lens to be from 0 to 5"),
        ([5, 1], {}, r"sequence_lens to have the shape \[3\]"),
        (None, {"hidden_size": 5}, "hidden_size"),
        (None, {"activations": ["Tanh"]}, "2 activations for each direction"),
        (None, {"activations": ["Tanh", "Gelu"]}, "no activation 'Gelu'"),
        (None, {"direction": "bidirectional"}, r"W to have the shape \[2, 12, 2\]"),
    ],
)
def test_a_bad_call_names_its_cause(lengths, attrs, message):
    with pytest.raises(OpError, match=message):
        run("GRU", *inputs_of("GRU", lengths=lengths).values(), **attrs)
