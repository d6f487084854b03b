"""ONNX files, and folders of them, read into the graph form."""

import dataclasses
import hashlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ops.core.errors import OpError, quoted
from ops.graph.graph import Graph, build_graph
from ops.graph.model import Model, ModelError
from ops.graph.stamps import Stamps, stamp_of
from ops.graph.weights import folded, read_only, with_widened
from ops.onnx.external import external_files
from ops.onnx.finding import find_models, log_skipped
from ops.onnx.inner import inner_types
from ops.onnx.labels import with_numbered_labels
from ops.onnx.nodes import add_nodes, opsets_of
from ops.onnx.opsets import NEWEST_OPSET, NodeList
from ops.onnx.phases import guard_phases
from ops.onnx.skimming import skimmed_model
from ops.onnx.tensors import READABLE, array_of, declared_of, dtype_of, narrow_types


def load_model(path: Path, expose_internals: bool = False) -> Graph:
    """The model in one file. With `expose_internals`, callers may also name its weights and inner values."""
    return read_model(path.stem, "1", path, expose_internals).graph


def load_models(folder: Path, expose_internals: bool = False) -> dict[str, Model]:
    """The models in the folder, by name. What is skipped is logged, and one error names every bad file."""
    found = find_models(folder)
    log_skipped(found.skipped)
    models, faults = {}, [*found.faults.values()]
    for name, files in found.models.items():
        try:
            models[name] = read_versions(name, files, expose_internals, {})
        except ModelError as fault:
            faults.append(str(fault))
    if faults:
        raise ModelError("\n".join(faults))
    return models


def read_versions(name: str, files: dict[str, Path], expose_internals: bool, stamps: Stamps) -> Model:
    """The highest version, with the others as its `older`. `stamps` gains each file that is tried, even in vain."""
    versions, faults = [], []
    for version, path in files.items():
        try:
            versions.append(read_model(name, version, path, expose_internals, stamps))
        except ModelError as fault:
            faults.append(str(fault))
    if faults:
        raise ModelError("\n".join(faults))
    return dataclasses.replace(versions[0], older=tuple(versions[1:]))


def _parsed(path: Path, stamps: Stamps) -> tuple[onnx.ModelProto, str]:
    """The model, and its revision."""
    stamps[path] = stamp_of(path)
    model = skimmed_model(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for external in external_files(model, path, stamps):
        with external.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return model, digest.hexdigest()[:12]


def read_model(name: str, version: str, path: Path, expose_internals: bool, stamps: Stamps | None = None) -> Model:
    stamps = {} if stamps is None else stamps
    try:
        model, revision = _parsed(path, stamps)
        graph = graph_of_model(model, path, expose_internals)
        if stamp_of(path) != stamps[path]:
            raise ModelError("It changed while it was read.")
    except DecodeError:
        raise ModelError(f"Cannot load {path}. It is not an ONNX file.") from None
    except (ModelError, OpError, OSError, ValueError, IndexError, MemoryError, onnx.checker.ValidationError) as error:
        raise ModelError(f"Cannot load {path}. {error}") from None
    return Model(name, version, graph, opsets_of(model).get("", NEWEST_OPSET), model.doc_string, revision, stamps)


def graph_of_model(model: onnx.ModelProto, path: Path, expose_internals: bool = False) -> Graph:
    """The graph of a parsed model, which keeps no part of it alive. External weights are found from `path`."""
    model, labels = with_numbered_labels(model)
    source = model.graph
    if not source.output:
        raise ModelError("It has no outputs.")
    weights = {tensor.name: array_of(tensor, path) for tensor in source.initializer if tensor.data_type in READABLE}
    weights |= {tensor.values.name: array_of(tensor, path) for tensor in source.sparse_initializer}
    inputs = {value.name: value.type for value in source.input if value.name not in weights}
    outputs = {value.name: value.type for value in source.output}
    inner = [*weights, *(name for node in source.node for name in node.output if name)]
    target = NodeList(weights, {*inputs, *inner})
    target.narrow = narrow_types({tensor.name: tensor for tensor in source.initializer})
    add_nodes(model, path, target, name_nodes=expose_internals)
    guard_phases(target)
    # A weight of a type that we lack is refused only now, since the ops that we lack say more about such a model.
    for tensor in source.initializer:
        if tensor.data_type not in READABLE:
            dtype_of(tensor.data_type, f"The weight {quoted(tensor.name)}")
    declared = {name: declared_of(name, type_) for name, type_ in (outputs | inputs).items()}

    stored = {name: read_only(weights.pop(name)) for name in [*weights]}
    graph = build_graph([*inputs], target.nodes, [*outputs], stored)
    del stored  # Folding frees a weight that only the graph holds.
    for op, _, values, _, origin in graph.nodes:
        if len(values) > len(op.outputs) and not op.outputs[-1].variadic:
            raise ModelError(f"{origin.label} has {len(values)} outputs, and {op.name} gives {len(op.outputs)}.")
    visible = [*outputs, *inner] if expose_internals else [*outputs]
    if missing := [name for name in visible if name not in graph.names]:
        raise ModelError(f"No node gives {quoted(missing[0])}.")
    names = {name: graph.names[name] for name in visible}
    types = inner_types(model) if expose_internals else {}
    graph = dataclasses.replace(
        graph, names=names, declared=declared, inner=types, hides_internals=not expose_internals
    )
    return with_widened(folded(dataclasses.replace(graph, labels=labels), keep_nodes=expose_internals))
