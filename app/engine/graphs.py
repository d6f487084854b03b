"""The graphs that requests describe, each built once."""

import marshal
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from app import envelope
from ops.core.errors import LimitError, OpError, Place, quoted
from ops.core.registry import find
from ops.core.schema import Op
from ops.graph.graph import Graph, NamedNode, Origin, build_graph, graph_of_op
from ops.graph.model import Model, find_model
from ops.graph.nesting import entry_of, nested
from ops.runtime.cache import BoundedCache
from opserve.dtypes import BOOL, FLOAT64
from opserve.numbers import Numbers
from opserve.wire import read_tensor

_graphs: BoundedCache[Graph] = BoundedCache(32 << 20)


def op_graph(op: Op, present: tuple[bool, ...], attrs: dict[str, Any] | None, count: int | None) -> Graph:
    identity = (op, present, _fingerprint(attrs, ("attrs",)) if attrs else b"", count)
    return _graphs.get(identity) or _remembered(
        identity, len(identity[2]), lambda: _op_graph(op, present, attrs, count)
    )


def written_graph(inputs: list[str], fields: Any, models: Mapping[str, Model]) -> Graph:
    """The same description gives another graph, and so other plans, once one of its models has been loaded anew."""
    written = _fingerprint([inputs, fields["nodes"], fields["outputs"]], ("nodes",))
    identity = (written, *[model.graph.identity for model in models.values()])
    return _graphs.get(identity) or _remembered(identity, len(written), lambda: _written_graph(inputs, fields, models))


def known_graph(message: dict[str, Any]) -> Graph | None:
    """The graph of ops alone that an unchecked message describes, if `written_graph` has built it."""
    if type(inputs := message.get("inputs")) is not dict:
        return None
    names = [name for name, tensor in inputs.items() if tensor is not None]
    try:
        return _graphs.get((marshal.dumps([names, message["nodes"], message.get("outputs")], 2),))
    except ValueError:
        return None


def _op_graph(op: Op, present: Sequence[bool], attrs: dict[str, Any] | None, count: int | None) -> Graph:
    try:
        return graph_of_op(op, present, _with_tensors(op, attrs, ("attrs",)), count)
    except OpError as error:
        if error.code == "unknown_attribute":
            error.detail += envelope.where_it_belongs(str(error.loc[-1]))
        raise


def _with_tensors(op: Op, attrs: dict[str, Any] | None, loc: Place) -> dict[str, Any]:
    """The attributes, with those that are tensors read into arrays of their own."""
    attrs = dict(attrs or {})
    for name, value in attrs.items():
        if value is not None and name in op.attrs and op.attrs[name].kind == "tensor":
            tensor = read_tensor(value, (*loc, name))
            attrs[name] = (
                tensor.typed(BOOL if tensor.boolean else FLOAT64) if isinstance(tensor, Numbers) else tensor.copy()
            )
    return attrs


def _node_origin(index: int, node: envelope.Node) -> Origin:
    name = f" {quoted(node['name'])}" if node.get("name") else ""
    kind = f"model {quoted(node['model'])}" if "model" in node else node["op"][:80]
    return Origin(f"Node {index}{name} ({kind})", ("nodes", index))


def models_of(nodes: Sequence[envelope.Node], loaded: Mapping[str, Model], max_nodes: int) -> dict[str, Model]:
    """The models among the nodes. Their own nodes count towards the limit."""
    models, count = {}, len(nodes)
    for index, node in enumerate(nodes):
        if "model" not in node:
            if "op" not in node:
                raise OpError("missing_field", "The field 'op' is missing.", ("nodes", index, "op"))
            continue
        try:
            if wrong := "op" if "op" in node else "attrs" if node.get("attrs") else None:
                raise OpError("invalid_request", f"A node that is a model has no {wrong}.", (wrong,))
            models[node["model"]] = model = find_model(loaded, node["model"])
        except OpError as error:
            raise _node_origin(index, node).blame(OpError(error.code, error.detail, error.loc or ("model",))) from None
        count += len(model.graph.nodes)
    check_node_count(count, max_nodes, ", with those of its models")
    return models


def check_node_count(count: int, max_nodes: int, counted: str = "") -> None:
    if count > max_nodes:
        detail = f"The graph has {count:,} nodes{counted}, past the limit of {max_nodes:,} (OPSERVE_MAX_NODES)."
        raise LimitError("node_limit", detail, ("nodes",))


def _written_graph(inputs: Sequence[str], fields: Any, models: Mapping[str, Model]) -> Graph:
    entries = {name: entry_of(model.graph) for name, model in models.items()}
    nodes = [_named_node(index, node, entries) for index, node in enumerate(fields["nodes"])]
    graph = build_graph(inputs, nodes, fields["outputs"])
    return nested(graph, {entries[name]: model.graph for name, model in models.items()}) if models else graph


def _named_node(index: int, node: envelope.Node, entries: Mapping[str, Op]) -> NamedNode:
    origin, attrs = _node_origin(index, node), node.get("attrs") or {}
    if attrs:
        try:
            op = find(node["op"])
        except OpError as error:
            raise origin.blame(OpError(error.code, error.detail, ("op",))) from None
        attrs = _with_tensors(op, attrs, (*origin.loc, "attrs"))
    called = entries[node["model"]] if "model" in node else node["op"]
    return NamedNode(called, node.get("inputs") or (), node["outputs"], attrs, origin)


def _fingerprint(description: Any, loc: Place) -> bytes:
    """Equal bytes for equal descriptions. Unlike `==`, it tells 0.0 from -0.0 and 1 from true."""
    try:
        return marshal.dumps(description, 2)
    except ValueError:
        raise OpError("invalid_attribute", "An attribute is of a type that no op takes.", loc) from None


def _remembered(identity: Hashable, written_bytes: int, build: Callable[[], Graph]) -> Graph:
    graph = build()
    graph.written_bytes = 8 * written_bytes
    _graphs.put(identity, graph, graph.written_bytes + 1024 * (2 + len(graph.nodes)) + 256 * len(graph.inputs))
    return graph
