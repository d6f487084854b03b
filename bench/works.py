"""The jobs that are timed over HTTP."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from bench.peers import functions
from opserve.dtypes import Array

SIZES = (16, 65_536, 4_194_304)
CHAIN = [{"op": op, "inputs": ["x"], "outputs": ["x"]} for op in ("Sinh", "Cos", "Relu", "Log1p", "Tanh")]


class Work(NamedTuple):
    name: str
    path: str
    """Under /v1."""
    model: str | None
    """Its name under /v2, where a graph has none."""
    function: Callable[..., list[Array]]
    calls: Sequence[Mapping[str, Array]]
    """The inputs of each request, named as under /v2. The load cycles through them."""
    outputs: Sequence[str]
    fields: Mapping[str, Any] = {}
    headline: bool = False
    """Whether it is timed through every interface, and not only the binary ones."""
    onnxruntime: bool = False
    """Whether Triton runs it with onnxruntime, in place of NumPy."""

    @property
    def elements(self) -> int:
        return max(x.size for x in self.calls[0].values())

    @property
    def triton_model(self) -> str:
        first = next(iter(self.calls[0].values()))
        return f"{self.function.__name__}_{first.dtype}_{first.ndim}{'_onnx' * self.onnxruntime}"


def normal(*shape: int, dtype: Any = np.float32, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def tanh(name: str, *arrays: Array, headline: bool = False) -> Work:
    return Work(name, "ops/Tanh", "Tanh", functions.tanh, [{"input": x} for x in arrays], ["output"], {}, headline)


def tanh_gradient(size: int) -> Work:
    call = {"input": normal(size), "output_grad": normal(size, seed=1)}
    names = f"Tanh gradient {size:,}", "ops/Tanh/gradient", "Tanh.gradient"
    return Work(*names, functions.tanh_gradient, [call], ["output", "input_grad"], {}, True)


def tanh_product(size: int) -> Work:
    """The gradient without the value, which is what Tesseract's vector-Jacobian product gives."""
    work = tanh_gradient(size)
    return work._replace(name=f"Tanh gradient only {size:,}", fields={"gradients_only": True})


def chain(size: int) -> Work:
    fields = {"nodes": CHAIN, "outputs": ["x"]}
    return Work(f"graph of 5 ops {size:,}", "graph", None, functions.chain, [{"x": normal(size)}], ["y"], fields, True)


def dense(size: int) -> Work:
    call = {"x": normal(max(1, size // 64), 64)}
    return Work(f"dense model {call['x'].size:,}", "models/dense", "dense", functions.dense, [call], ["y"], {}, True)


def add(first: tuple[int, int], second: tuple[int, int]) -> Work:
    call = {"A": normal(*first), "B": normal(*second)}
    return Work(f"Add {list(first)} + {list(second)}", "ops/Add", "Add", functions.add, [call], ["C"])


def all_works() -> list[Work]:
    return [
        *(tanh(f"Tanh {size:,}", normal(size), headline=True) for size in SIZES),
        # Number lists of the largest size are past the limit on items, so this is their largest.
        tanh("Tanh 1,000,003", normal(1_000_003), headline=True),
        *(make(size) for make in (tanh_gradient, tanh_product, chain, dense) for size in SIZES),
        tanh("Tanh float64 70,001", normal(70_001, dtype=np.float64)),
        tanh("Tanh float16 300,007", normal(300_007, dtype=np.float16)),
        tanh("Tanh, 2,000 changing sizes", *(normal(size) for size in range(1, 2001))),
        # More shapes than the cache of plans holds, so that each request is planned afresh.
        tanh("Tanh, 16,807 changing shapes", *(normal(*shape) for shape in itertools.product(range(1, 8), repeat=5))),
        add((7, 3), (1, 3)),
        add((333_333, 3), (1, 3)),
        add((1021, 1), (1, 997)),
    ]


def save_dense_model(folder: Path) -> None:
    helper = onnx.helper
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 64]) for name in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    graph = helper.make_graph(nodes, "dense", [x], [y], [onnx.numpy_helper.from_array(functions.DENSE_WEIGHTS, "w")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, folder / "dense.onnx")
