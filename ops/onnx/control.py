"""Nodes of control flow, whose inner graphs become graphs of our own, and nodes of sequences and optional values."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from ops.control.branches import if_op
from ops.control.loops import batched_scan_op, loop_op, scan_op
from ops.control.sequences import CONTAINER_OPS, map_op
from ops.control.unfolding import with_inputs
from ops.core.errors import quoted
from ops.core.spec import Spec
from ops.graph.graph import Graph, NamedNode, Origin, build_graph
from ops.graph.model import ModelError
from ops.onnx.opsets import NodeList
from ops.onnx.tensors import array_of, attribute_of, narrow_types
from opserve.dtypes import BY_ONNX_NUMBER, FLOAT32

_INNER_GRAPHS = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",), "SequenceMap": ("body",)}
CONTROL_OPS = frozenset({*_INNER_GRAPHS, *CONTAINER_OPS})


def bound(
    template: NodeProto,
    names: Mapping[str, str],
    fresh: Callable[[str], str],
    given: Mapping[str, AttributeProto] | None = None,
) -> NodeProto:
    """The node under other names, and with the attributes that it refers to, in its inner graphs too."""
    node = NodeProto(op_type=template.op_type, domain=template.domain, overload=template.overload)
    node.input.extend(names.get(name, name) for name in template.input)
    node.output.extend(names.get(name, name) for name in template.output)
    for attribute in template.attribute:
        if attribute.ref_attr_name:
            if given and attribute.ref_attr_name in given:
                node.attribute.append(given[attribute.ref_attr_name])
                node.attribute[-1].name = attribute.name
        elif attribute.HasField("g"):
            inner = _renamed(attribute.g, names, fresh, given)
            node.attribute.add(name=attribute.name, type=AttributeProto.GRAPH, g=inner)
        else:
            node.attribute.append(attribute)
    return node


def _renamed(
    source: GraphProto,
    outer: Mapping[str, str],
    fresh: Callable[[str], str],
    given: Mapping[str, AttributeProto] | None,
) -> GraphProto:
    """The graph with new names for its own values, since two inner graphs may use the same."""
    graph = GraphProto(
        input=source.input,
        output=source.output,
        initializer=source.initializer,
        sparse_initializer=source.sparse_initializer,
    )
    defined = [*graph.input, *graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]
    own = [*(value.name for value in defined), *(name for node in source.node for name in node.output if name)]
    names = ChainMap({name: fresh(name) for name in own}, outer)  # type: ignore[arg-type]
    for value in (*defined, *graph.output):
        value.name = names.get(value.name, value.name)
    graph.node.extend(bound(node, names, fresh, given) for node in source.node)
    return graph


def _collected_spec(value: onnx.ValueInfoProto) -> Spec:
    tensor = value.type.tensor_type
    return Spec(BY_ONNX_NUMBER.get(tensor.elem_type, FLOAT32), tuple(max(x.dim_value, 0) for x in tensor.shape.dim))


class ControlNode:
    """One such node on its way into `target`. The weights of its inner graphs join the model's."""

    def __init__(self, node: NodeProto, origin: Origin, target: NodeList, path: Path) -> None:
        self.node = bound(node, {}, target.fresh)
        self._origin, self._target, self._path = origin, target, path
        self._sources = {x.name: x.g for x in self.node.attribute if x.HasField("g")}
        # An optional value's type says nothing that its contents will not.
        plain = [x for x in self.node.attribute if not (x.HasField("g") or x.HasField("tp"))]
        self._attrs = {attribute.name: attribute_of(attribute, path) for attribute in plain}

    def add(self, opset: int, translate: Callable[[NodeProto, Origin], set[str]]) -> set[str]:
        """Returns the ops that its inner graphs need and we lack."""
        node, target = self.node, self._target
        self._require({*self._sources} == {*_INNER_GRAPHS.get(node.op_type, ())}, "it has the wrong inner graphs")
        if node.op_type in CONTAINER_OPS:
            op = CONTAINER_OPS[node.op_type]
            target.nodes.append(NamedNode(op, [*node.input], [*node.output], self._attrs, self._origin))
            return set()
        lacking, inner, outer_nodes = set[str](), dict[str, list[NamedNode]](), target.nodes
        try:
            for name in _INNER_GRAPHS[node.op_type]:
                source, inner[name] = self._sources[name], []
                target.nodes = inner[name]
                target.weights.update({x.name: array_of(x, self._path) for x in source.initializer})
                target.narrow.update(narrow_types({x.name: x for x in source.initializer}))
                target.weights.update({x.values.name: array_of(x, self._path) for x in source.sparse_initializer})
                for index, each in enumerate(source.node):
                    lacking |= translate(each, Origin(f"{self._origin.label}, {name} node {index} ({each.op_type})"))
        finally:
            target.nodes = outer_nodes
        if not lacking:
            target.nodes.append(self._with_graphs(inner, opset))
        return lacking

    def _require(self, condition: object, fault: str) -> None:
        if not condition:
            raise ModelError(f"{self._origin.label} is not valid: {fault}.")

    def _formals(self, name: str) -> list[str]:
        return [value.name for value in self._sources[name].input if value.name not in self._target.weights]

    def _outer_names(self, name: str, nodes: Sequence[NamedNode]) -> list[str]:
        own = {*self._formals(name), *(x for node in nodes for x in node.outputs)}
        read = [*(x for node in nodes for x in node.inputs), *(x.name for x in self._sources[name].output)]
        return [x for x in read if x and x not in own]

    def _with_graphs(self, inner: Mapping[str, Sequence[NamedNode]], opset: int) -> NamedNode:
        """The node, with the outer values that its graphs read as further inputs."""
        node, attrs = self.node, self._attrs
        outer = list(dict.fromkeys(x for name, nodes in inner.items() for x in self._outer_names(name, nodes)))
        graphs: list[Graph] = []
        for name, nodes in inner.items():
            outputs = [value.name for value in self._sources[name].output]
            self._require(all(outputs), f"an output of {quoted(name)} has no name")
            graphs.append(build_graph([*self._formals(name), *outer], nodes, outputs))
        body, inputs = graphs[0], [*node.input]
        formals, results = len(body.inputs) - len(outer), len(body.outputs)
        if node.op_type == "If":
            fits = len(inputs) == 1 and all(inputs) and len(body.inputs) == len(graphs[1].inputs) == len(outer)
            self._require(fits and results == len(graphs[1].outputs), "its branches and its inputs do not fit")
            op, controls = if_op(*graphs), 1
        elif node.op_type == "SequenceMap":
            self._require(inputs and all(inputs) and formals == len(inputs), "its body and its inputs do not fit")
            op, controls = map_op(body, formals), 0
        else:
            is_loop = node.op_type == "Loop"
            controls, stacks = (2, 0) if is_loop else (int(opset < 9), attrs.pop("num_scan_inputs", 0))
            inputs += [""] * (controls - len(inputs))
            states = len(inputs) - controls - stacks
            fits = all(inputs[controls:]) and formals == states + stacks + 2 * is_loop and (is_loop or stacks > 0)
            self._require(fits and 0 <= states <= results - is_loop, "its body and its inputs do not fit")
            declared = [_collected_spec(value) for value in self._sources["body"].output[states + is_loop :]]
            scan = batched_scan_op if controls else scan_op
            op = loop_op(body, states, declared) if is_loop else scan(body, states, stacks, declared)
        deciding = [k < controls for k in range(len(inputs))]
        deciding += [any(name in graph.deciding for graph in graphs) for name in outer]
        return NamedNode(with_inputs(op, deciding), [*inputs, *outer], [*node.output], attrs, self._origin)
