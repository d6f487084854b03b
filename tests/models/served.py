"""A function with two float inputs, an integer one, and outputs of both kinds, for the frameworks' tests."""

import numpy as np

from opserve import node

NODES = [
    node("MatMul", ["x", "w"], "h"),
    node("Exp", "h", "e"),
    node("ArgMax", "e", "best", axis=1),
    node("Gather", ["e", "rows"], "picked"),
    node("Mul", ["picked", "picked"], "y"),
    node("Einsum", ["x", "x", "w"], "z", equation="ni,ni,ik->"),
]
OUTPUTS = ["y", "best", "z"]
X, W = (np.random.default_rng(0).uniform(-1, 1, shape) for shape in ((2, 3), (3, 2)))
ROWS = np.array([1, 1, 0])


def twin(library, x, w):
    """The float outputs, computed by the framework itself."""
    return library.exp(x @ w)[ROWS] ** 2, ((x * x) @ w).sum()
