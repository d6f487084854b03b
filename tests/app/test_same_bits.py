"""A request gets the same reply from a cold worker, from one that has compiled its loops, and from NumPy alone."""

import sys

import numpy as np
import psutil
import pytest

from tests.calling import MSGPACK, client_of, packed
from tests.ops.graph.building import model, node, normal, save
from tests.serving import serving, wait_until

NETWORK = model(
    [
        node("Conv", "x w", "c", group=4, pads=[1] * 4),
        node("Gelu", "c", "a"),
        node("MaxPool", "a", "p", kernel_shape=[3, 3], strides=[2, 2]),
        node("LayerNormalization", "p g", "n"),
        node("Softmax", "n", "s"),
        node("Mul", "s n", "y"),
    ],
    ["x"],
    ["y"],
    {"w": normal(4, 1, 3, 3), "g": normal(49)},
)


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists the libraries of a process only on Linux.")
def test_a_models_gradient_has_the_same_bits_cold_warm_and_uncompiled(tmp_path):
    save(NETWORK, tmp_path / "net.onnx")
    x = normal(2, 4, 99, 99)
    x[0, 0, 0, :3] = np.inf, np.nan, 1e30

    def reply(client):
        return client.post("/v1/models/net/gradient", content=packed(x), headers=MSGPACK).raise_for_status().content

    with serving("--models", tmp_path, compile=False) as server, client_of(server) as client:
        expected = reply(client)
    with serving("--models", tmp_path) as server, client_of(server) as client:

        def has_loaded_llvm():
            assert reply(client) == expected
            return any("llvmlite" in part.path for part in psutil.Process(*server.workers).memory_maps())

        wait_until(has_loaded_llvm)
        assert {reply(client) for _ in range(30)} == {expected}
