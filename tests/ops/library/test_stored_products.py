"""Products with a model's weights, which the plan may cut into panels."""

import gc

import numpy as np
import pytest

from ops.graph import packings
from ops.graph.graph import NamedNode, Origin, build_graph
from ops.inprocess import Function
from ops.runtime import threads
from tests.ops.graph.building import normal


def layer(op, weights, **attrs):
    return Function(build_graph(["x"], [NamedNode(op, ["x", *weights], ["y"], attrs, Origin())], ["y"], weights))


@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 520, 64), (41, 200, 333), (197, 1601, 130), (6, 64, 1000)])
def test_a_layer_and_its_gradient_agree_with_float64(rows, depth, columns, count, room, monkeypatch):
    monkeypatch.setattr(threads, "_count", count)
    gc.collect()  # Models that are gone give their room back.
    monkeypatch.setattr(packings._Room, "free", room)
    x, w, b, dy = normal(rows, depth), normal(depth, columns, seed=1), normal(columns), normal(rows, columns, seed=2)
    wide = w.astype(float)
    for function, shape, bias in [
        (layer("MatMul", {"w": w}), (1, rows, -1), 0),
        (layer("Gemm", {"w": w.T.copy(), "b": b}, transB=True), (rows, -1), b),
    ]:
        result = function.gradient([np.asfortranarray(x).reshape(shape)], {"y": dy.reshape(shape)})
        np.testing.assert_allclose(result.outputs["y"].reshape(rows, -1), x @ wide + bias, atol=3e-4)
        np.testing.assert_allclose(result.gradients["x"].reshape(rows, -1), dy @ wide.T, atol=3e-4)


def test_zero_wins_beside_an_infinite_weight():
    w, dy = normal(256, 256), normal(4, 256)
    expected = dy[:, 1:] @ w[:, 1:].T
    w[7, 0], dy[:, 0] = np.inf, 0
    gradients = layer("MatMul", {"w": w}).gradient([normal(4, 256)], {"y": dy}).gradients
    np.testing.assert_allclose(gradients["x"], expected, atol=1e-4)
