"""Small models that between them use every kind of request, each with what it computes in NumPy."""

from pathlib import Path

import numpy as np
import onnx.parser

from opserve.dtypes import Array

ROUNDS = 5
FIRST = np.cos(np.arange(3 * 32, dtype=np.float32)).reshape(3, 32)
SECOND = np.sin(np.arange(32, dtype=np.float32)).reshape(32, 1) / 4

_GRAPHS = {
    "field": "(float[N, 1] y) { z = MatMul(x, first) h = Tanh(z) y = MatMul(h, second) }",
    "noisy": "(float[N, 3] y) { noise = RandomUniformLike(x) y = Add(x, noise) }",
    "looping": f"""(float[N, 3] y) <int64 rounds = {{{ROUNDS}}}> {{
        y = Loop(rounds, "", x) <body = round (int64 i, bool go, float[N, 3] h) => (bool on, float[N, 3] next) {{
            on = Identity(go) next = Sin(h) }}> }}""",
    "branching": """(float[N, 3] y) <float zero = {0}> {
        top = ReduceMax <keepdims = 0> (x) bottom = ReduceMin <keepdims = 0> (x) sum = Add(top, bottom)
        positive = Greater(sum, zero)
        y = If(positive) <then_branch = a () => (float[N, 3] out) { out = Sin(x) },
                          else_branch = b () => (float[N, 3] out) { out = Mul(x, x) }> }""",
}


def save(folder: Path, note: str = "") -> None:
    """Each takes `x` of shape [N, 3]. Another `note` makes another revision that computes the same."""
    for name, text in _GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {name} (float[N, 3] x) => {text}')
        if name == "field":
            model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (FIRST, SECOND), ("first", "second")))
        model.doc_string = note
        (partial := folder / f"{name}.partial").write_bytes(model.SerializeToString())
        partial.replace(folder / f"{name}.onnx")


def field(x: Array) -> tuple[Array, Array, Array]:
    """The value, and each sample's gradient and Hessian."""
    h = np.tanh(x.astype(np.float64) @ FIRST)
    slopes = (1 - h * h) * SECOND.T
    return h @ SECOND, slopes @ FIRST.T, np.einsum("nk,ik,jk->nij", -2 * h * slopes, FIRST, FIRST)


def looping(x: Array) -> tuple[Array, Array]:
    """The value and the gradient."""
    slope = np.ones(x.shape)
    for _ in range(ROUNDS):
        x, slope = np.sin(x), slope * np.cos(x)
    return x, slope


def branching(x: Array) -> tuple[Array, Array]:
    """The value and the gradient."""
    return (np.sin(x), np.cos(x)) if x.max() + x.min() > 0 else (x * x, 2 * x)
