"""Write the small models that the docs and the other examples use: python make_models.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

# One layer of a network, which most pages of the docs call.
DENSE = """
<ir_version: 8, opset_import: ["" : 17]>
dense (float[batch, 3] x) => (float[batch, 2] y) {
    hidden = MatMul(x, w)
    y = Tanh(hidden)
}
"""

# Scores a grey picture for vertical stripes (class 0) and horizontal ones (class 1), by the energy of its edges.
STRIPES = """
<ir_version: 8, opset_import: ["" : 17]>
stripes (float[batch, 1, height, width] image) => (float[batch, 2] scores) {
    edges = Conv(image, filters)
    energy = Mul(edges, edges)
    mean = GlobalAveragePool(energy)
    scores = Flatten(mean)
}
"""

# Where the hand of a planar arm is, given the angles of its three joints.
ARM = """
<ir_version: 8, opset_import: ["" : 17]>
arm (double[3] angles) => (double[2] hand) {
    headings = CumSum(angles, axis)
    across = Cos(headings)
    up = Sin(headings)
    x = MatMul(lengths, across)
    y = MatMul(lengths, up)
    hand = Concat<axis = 0>(x, y)
}
"""

# The negative log-likelihood of counts whose mean is strength · exp(-time / lifetime) + background.
DECAY = """
<ir_version: 8, opset_import: ["" : 17]>
decay (double[3] parameters, double[n] times, double[n] counts) => (double loss) {
    strength, lifetime, background = Split(parameters)
    lifetimes = Div(times, lifetime)
    weakening = Exp(lifetimes)
    signal = Div(strength, weakening)
    mean = Add(signal, background)
    log_mean = Log(mean)
    fit = Mul(counts, log_mean)
    surprise = Sub(mean, fit)
    loss = ReduceSum<keepdims = 0>(surprise)
}
"""

# A network that stands in for a simulation: the temperature in a cooling rod, at each point (x, t).
HEAT = """
<ir_version: 8, opset_import: ["" : 17]>
heat (double[n, 2] points) => (double[n] temperature) {
    sums = Gemm(points, hidden_weights, hidden_biases)
    hidden = Tanh(sums)
    temperature = MatMul(hidden, output_weights)
}
"""

# How much a text likes its subject. A word's embedding is its warmth, and how much it negates the text.
SENTIMENT = """
<ir_version: 8, opset_import: ["" : 17]>
sentiment (int64[batch, tokens] input_ids) => (float[batch, 1] score) {
    embeddings = Gather(table, input_ids)
    sums = ReduceSum<keepdims = 0>(embeddings, tokens_axis)
    warmth, negation = Split<axis = 1>(sums)
    sign = Cos(negation)
    meaning = Mul(warmth, sign)
    score = Tanh(meaning)
}
"""


def fitted_heat_weights() -> dict[str, np.ndarray]:
    """A random hidden layer, and the output layer that best fits the exact solution for x and t from 0 to 1."""
    rng = np.random.default_rng(0)
    weights, biases, points = rng.normal(0, 1.5, (2, 48)), rng.normal(0, 1.5, 48), rng.random((2000, 2))
    exact = np.sin(np.pi * points[:, 0]) * np.exp(-0.1 * np.pi**2 * points[:, 1])
    output = np.linalg.lstsq(np.tanh(points @ weights + biases), exact, rcond=1e-7)[0]
    return {"hidden_weights": weights, "hidden_biases": biases, "output_weights": output}


def write(path: Path, text: str, **weights: np.ndarray) -> None:
    model = parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "models")
folder.mkdir(parents=True, exist_ok=True)
write(folder / "dense.onnx", DENSE, w=np.arange(1, 7, dtype=np.float32).reshape(3, 2) / 10)
sobel = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)
write(folder / "stripes.onnx", STRIPES, filters=np.stack([sobel, sobel.T])[:, None])
write(folder / "arm.onnx", ARM, axis=np.array(0, np.int64), lengths=np.array([[1.0, 0.8, 0.5]]))
write(folder / "decay.onnx", DECAY)
write(folder / "heat.onnx", HEAT, **fitted_heat_weights())
table = np.array([[0, 0], [0.1, 0], [0, 0], [0, 2.5], [1, 0], [-1, 0]], np.float32)
write(folder / "sentiment.onnx", SENTIMENT, table=table, tokens_axis=np.array([1], np.int64))
print(f"Now run: opserve serve --models {folder} --expose-internals")
