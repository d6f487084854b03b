"""ONNX files, and folders of them, read into the graph form."""

import dataclasses
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ops.core.errors import OpError, quoted
from ops.graph.graph import Graph, build_graph
from ops.graph.model import Model, ModelError
from ops.graph.weights import as_weight, folded, with_widened
from ops.onnx.nodes import add_nodes, opsets_of
from ops.onnx.opsets import NEWEST_OPSET, NodeList
from ops.onnx.tensors import array_of, declared_of, dtype_of
from opserve.dtypes import BY_ONNX_NUMBER


def load_model(path: Path, expose_internals: bool = False) -> Graph:
    """The model in one file. With `expose_internals`, callers may also name its weights and inner values."""
    return read_model(path.stem, "1", path, expose_internals).graph


def load_models(folder: Path, expose_internals: bool = False) -> dict[str, Model]:
    """Each `NAME.onnx` in the folder, and the highest version of each `NAME/VERSION/model.onnx`."""
    try:
        found = [entry for path in sorted(folder.iterdir()) if (entry := _model_at(path))]
    except OSError as error:
        raise ModelError(f"Cannot read the models in {error.filename}: {error.strerror}.") from None
    paths: dict[str, Path] = {}
    for name, _, path in found:
        if paths.setdefault(name, path) != path:
            raise ModelError(f"Both {paths[name]} and {path} would be the model {quoted(name)}.")
    return {name: read_model(name, version, path, expose_internals) for name, version, path in found}


def _model_at(path: Path) -> tuple[str, str, Path] | None:
    """The name, version and file of the model that an entry of the folder holds."""
    if path.name.startswith("."):
        return None
    if not path.is_dir():
        return (path.stem, "1", path) if path.suffix == ".onnx" else None
    versions = [file for file in path.glob("*/model.onnx") if file.parent.name.isdecimal()]
    if not versions:
        return None
    file = max(versions, key=lambda file: int(file.parent.name))
    # Triton keeps a model of several files in a folder that has the file's name.
    return path.name, file.parent.name, file / "model.onnx" if file.is_dir() else file


def read_model(name: str, version: str, path: Path, expose_internals: bool) -> Model:
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        graph = graph_of_model(model, path.parent, expose_internals)
    except DecodeError:
        raise ModelError(f"Cannot load {path}. It is not an ONNX file.") from None
    except (ModelError, OpError, OSError, ValueError, IndexError, MemoryError, onnx.checker.ValidationError) as error:
        raise ModelError(f"Cannot load {path}. {error}") from None
    return Model(name, version, graph, opsets_of(model).get("", NEWEST_OPSET), model.doc_string)


def graph_of_model(model: onnx.ModelProto, folder: Path, expose_internals: bool = False) -> Graph:
    """The graph of a parsed model, which keeps no part of it alive. External weights lie in `folder`."""
    source = model.graph
    if not source.output:
        raise ModelError("It has no outputs.")
    weights = {
        tensor.name: array_of(tensor, folder) for tensor in source.initializer if tensor.data_type in BY_ONNX_NUMBER
    }
    weights |= {tensor.values.name: array_of(tensor, folder) for tensor in source.sparse_initializer}
    inputs = {value.name: value.type for value in source.input if value.name not in weights}
    outputs = {value.name: value.type for value in source.output}
    inner = [*weights, *(name for node in source.node for name in node.output if name)]
    target = NodeList(weights, {*inputs, *inner})
    add_nodes(model, folder, target, name_nodes=expose_internals)
    # A weight of a type that we lack is refused only now, since the ops that we lack say more about such a model.
    for tensor in source.initializer:
        dtype_of(tensor.data_type, f"The weight {quoted(tensor.name)}")
    declared = {name: declared_of(name, type_) for name, type_ in (outputs | inputs).items()}

    stored = {name: as_weight(array) for name, array in target.weights.items()}
    graph = build_graph([*inputs], target.nodes, [*outputs], stored)
    for op, _, values, _, origin in graph.nodes:
        if len(values) > len(op.outputs) and not op.outputs[-1].variadic:
            raise ModelError(f"{origin.label} has {len(values)} outputs, and {op.name} gives {len(op.outputs)}.")
    visible = [*outputs, *inner] if expose_internals else [*outputs]
    if missing := [name for name in visible if name not in graph.names]:
        raise ModelError(f"No node gives {quoted(missing[0])}.")
    names = {name: graph.names[name] for name in visible}
    graph = dataclasses.replace(graph, names=names, declared=declared)
    return with_widened(folded(graph, keep_nodes=expose_internals))
