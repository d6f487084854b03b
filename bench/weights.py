"""The memory that a service with two workers takes for a model of 1 GB, as a multiple of the model's size."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from bench import memory
from bench.results import Result
from opserve import Client
from tests.serving import serving

WIDTH, LAYERS = 2048, 60
SIZE = 4 * WIDTH**2 * LAYERS
# Whether the weights lie in a file of their own, and whether the model transposes each.
FORMS = {"in one file": (False, False), "with external weights, each transposed": (True, True)}


def _write(path: Path, external: bool, transposed: bool) -> None:
    nodes, weights = [], []
    for k in range(LAYERS):
        weights.append(onnx.numpy_helper.from_array(np.full((WIDTH, WIDTH), 1 / WIDTH, np.float32), f"w{k}"))
        nodes.append(helper.make_node("Transpose" if transposed else "Identity", [f"w{k}"], [f"m{k}"]))
        nodes.append(helper.make_node("MatMul", [f"x{k}", f"m{k}"], [f"x{k + 1}"]))
    ends = ([helper.make_tensor_value_info(f"x{k}", TensorProto.FLOAT, ["batch", WIDTH])] for k in (0, LAYERS))
    graph = helper.make_graph(nodes, "wide", next(ends), next(ends), weights)
    onnx.save(helper.make_model(graph), path, save_as_external_data=external, location="weights")


def measure() -> Iterator[Result]:
    for form, (external, transposed) in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            _write(Path(folder, "wide.onnx"), external, transposed)
            with serving(workers=2, models=folder) as server:
                loading = memory.peak(server.process.pid)
                for _ in range(8):
                    with Client(server.url) as client:
                        client.model("wide").gradient(np.ones((4, WIDTH), np.float32))
                in_use = sum(map(memory.proportional, (server.process.pid, *server.workers)))
        yield Result("A model of 1 GB", f"{form}: the peak while it loads", 1, "× its size", loading / SIZE)
        yield Result("A model of 1 GB", f"{form}: all processes, after gradients", 2, "× its size", in_use / SIZE)
