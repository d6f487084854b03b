"""Short ways to write graphs and ONNX models in tests."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ops.graph.graph import NamedNode, Origin, build_graph
from ops.graph.plan import ALL_OPTIMISATIONS, make_plan
from ops.graph.program import Optimisations
from ops.graph.trace import Trace
from ops.graph.wanted import Wanted
from ops.inprocess import Function
from ops.onnx.loading import graph_of_model
from ops.runtime.budget import Budget

UNOPTIMISED = Optimisations(fold=False, fuse=False, reuse=False)
VALUE, GRADIENT = Wanted(), Wanted(differentiate=True)


def graph(inputs, nodes, outputs):
    """Names are separated by spaces, and a node is `(op, inputs, outputs)` with perhaps its attributes."""
    named = [
        NamedNode(op, reads.split(), writes.split(), dict(*attrs), Origin(f"Node {index}", ("nodes", index)))
        for index, (op, reads, writes, *attrs) in enumerate(nodes)
    ]
    return build_graph(inputs.split(), named, outputs.split())


def plan_of(graph, inputs, wanted=VALUE, seeds=None, optimisations=ALL_OPTIMISATIONS):
    return make_plan(graph, Trace(graph, Budget()), wanted, inputs, seeds or {}, optimisations)


def node(op, inputs, outputs, **attrs):
    """An ONNX node. `_` skips an input."""
    return helper.make_node(op, [name.strip("_") for name in inputs.split()], outputs.split(), **attrs)


def value(name, dtype=np.float32, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model(nodes, inputs, outputs, weights=None, opset=20, **fields):
    """Inputs and outputs are value infos, or names of float32 tensors."""
    inputs, outputs = ([value(x) if isinstance(x, str) else x for x in values] for values in (inputs, outputs))
    tensors = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    source = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    return helper.make_model(source, opset_imports=opsets, ir_version=10, **fields)


def scaling(factor, **fields):
    return model([node("Mul", "x w", "y")], ["x"], ["y"], {"w": np.full(3, factor, np.float32)}, **fields)


def save(proto, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path, **options)
    return path


def loaded(model, expose_internals=False):
    return Function(graph_of_model(model, Path(), expose_internals))


def by_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
