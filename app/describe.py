"""Ops and models as JSON-ready dicts, for the describing routes, the command line and the docs."""

from collections.abc import Mapping
from typing import Any

from app.examples.inner_values import inner_values
from app.examples.of_models import model_examples
from app.examples.of_ops import op_examples
from app.examples.values import json_value
from app.search import search
from ops.core.attributes import Attribute
from ops.core.call import Call
from ops.core.errors import NotFoundError, quoted, suggestion
from ops.core.gradient import Expression, Forward, Node, NodeOutput, Wire
from ops.core.registry import all_ops, op_of
from ops.core.sample import Sample
from ops.core.schema import Op, Port, named_ports
from ops.core.spec import spec_of
from ops.graph.graph import Declared
from ops.graph.model import Model
from ops.graph.recipe import node_attrs
from ops.testing.sampling import example_of
from ops.transforms.rules import gradient_expressions
from opserve.dtypes import FLOATS, NAMES

Description = dict[str, Any]


def op_summaries(q: str | None = None, family: str | None = None) -> list[Description]:
    """The ops of `family` that match `q`, the best first."""
    ops = all_ops()
    if family:
        families = sorted({op.family for op in ops})
        ops = [op for op in ops if op.family.lower() == family.lower()]
        if not ops:
            detail = f"There is no family {quoted(family)}.{suggestion(family, families)}"
            raise NotFoundError("unknown_family", f"{detail} The families are {', '.join(families)}.")
    return [_summary(op) for op in search(ops, q or "")]


def _summary(op: Op) -> Description:
    return {
        "name": op.name,
        "family": op.family,
        "summary": op.summary,
        "aliases": list(op.aliases),
        "is_gradient": op.is_gradient,
    }


def describe_op(op: Op) -> Description:
    """Everything that the declaration says."""
    sample = example_of(op)
    return _summary(op) | {
        "doc": op.doc,
        "inputs": [
            _port(port) | {"differentiable": op.differentiable(port), "decides_shape": port.decides_shape}
            for port in op.inputs
        ],
        "outputs": [_port(port) for port in op.outputs],
        "attrs": [_attribute(attribute) for attribute in op.attrs.values()],
        "inplace": [list(pair) for pair in op.inplace],
        "onnx": op.name if op.onnx else None,
        "elementwise": op.elementwise,
        "gradient": None if op.gradient is None or op.derives else _gradient_nodes(op, sample),
        **op_examples(op, sample),
    }


def signature(op: Op) -> str:
    """Such as `Clip(input, min?, max?) → output`."""
    inputs, outputs = (
        ", ".join(port.name + "?" * port.optional + "…" * port.variadic for port in ports)
        for ports in (op.inputs, op.outputs)
    )
    return f"{op.name}({inputs}) → {outputs}"


def _port(port: Port) -> Description:
    return {
        "name": port.name,
        "doc": port.doc,
        "type": port.variable,
        "dtypes": port.dtype_names,
        "optional": port.optional,
        "variadic": port.variadic,
    }


def _attribute(attribute: Attribute) -> Description:
    return {
        "name": attribute.name,
        "type": attribute.kind,
        "doc": attribute.doc,
        "required": attribute.required,
        "default": json_value(attribute.default),
        "choices": list(attribute.choices),
    }


def _gradient_nodes(op: Op, sample: Sample) -> list[Description]:
    """The nodes that the maker emits for this call, in an order that can run."""
    ports = [port for _, port in named_ports(op.inputs, max(len(sample.inputs), len(op.inputs)))]
    inputs = [x if x is None or port.decides_shape else spec_of(x) for port, x in zip(ports, sample.inputs)]  # noqa: B905
    call = Call(op, inputs, op.read_attrs(sample.attrs), sample.output_count)
    forward = Forward(call.inputs, call.outputs, call.attrs, [spec.dtype in FLOATS for spec in call.outputs])
    wiring = _Wiring(forward)
    for position, (port, expression) in enumerate(zip(ports, gradient_expressions(op, forward), strict=False)):
        if expression is not None and op.differentiable(port):
            wiring.assign(f"GI({position})", expression)
    return wiring.nodes


class _Wiring:
    """Expressions written out as nodes, with the values between them named t0, t1 and so on."""

    def __init__(self, forward: Forward) -> None:
        self.nodes: list[Description] = []
        self._forward = forward
        self._outputs: dict[Node, list[str | None]] = {}
        self._count = 0

    def assign(self, name: str, expression: Expression) -> None:
        if (source := self._name(expression, name)) != name:
            self.nodes.append({"op": "Identity", "inputs": [source], "outputs": [name], "attrs": {}})

    def _name(self, expression: Expression, wanted: str | None = None) -> Any:
        if isinstance(expression, Wire):
            return str(expression)
        if not isinstance(expression, Node | NodeOutput):
            return json_value(expression)
        node, index = (expression, 0) if isinstance(expression, Node) else (expression.node, expression.index)
        if node not in self._outputs:
            inputs = [self._name(x) for x in node.inputs]
            outputs = self._outputs[node] = [None] * (node.num_outputs or 1)
            attrs = _changed(op_of(node), node_attrs(node, self._forward.attrs))
            self.nodes.append({"op": op_of(node).name, "inputs": inputs, "outputs": outputs, "attrs": attrs})
        outputs = self._outputs[node]
        outputs += [None] * (index + 1 - len(outputs))
        if outputs[index] is None:
            outputs[index] = wanted or f"t{self._count}"
            self._count += wanted is None
        return outputs[index]


def _changed(op: Op, attrs: Mapping[str, Any]) -> Description:
    """The attributes that differ from the op's defaults."""
    written = {name: json_value(value) for name, value in attrs.items()}
    return {name: value for name, value in written.items() if value != json_value(op.attrs[name].default)}


def model_summary(model: Model) -> Description:
    """The model as any caller may see it. A dimension is a size or a name; it or the shape is None if unknown."""
    graph = model.graph
    return {
        "name": model.name,
        "version": model.version,
        "revision": model.revision,
        "opset": model.opset,
        "doc": model.doc,
        "inputs": [
            _declared(name, graph.declared[name])
            | {
                "differentiable": graph.declared[name].dtype in FLOATS and name not in graph.without_gradient,
                "decides_shape": name in graph.deciding,
            }
            for name in graph.inputs
        ],
        "outputs": [_declared(name, graph.declared[name]) for name in graph.outputs],
    } | ({"labels": list(graph.labels)} if graph.labels else {})


def describe_model(model: Model) -> Description:
    """The summary and examples, with `weights` and inner `values` if the model was loaded with any exposed."""
    graph = model.graph
    described = model_summary(model) | model_examples(graph)
    inner = {name: value for name, value in graph.names.items() if name not in graph.declared}
    if not inner:
        return described
    writers = {value: node.op.name for node in graph.nodes for value in node.outputs}
    return described | {
        "weights": [
            _declared(name, Declared(*spec_of(graph.weights[value])))
            for name, value in inner.items()
            if value not in writers
        ],
        "values": [
            _declared(name, inner_values(graph)[name]) | {"op": writers[value]}
            for name, value in inner.items()
            if value in writers
        ],
    }


def _declared(name: str, declared: Declared | None) -> Description:
    if declared is None:
        return {"name": name, "dtype": None, "shape": None}
    shape = None if declared.shape is None else list(declared.shape)
    return {"name": name, "dtype": NAMES[declared.dtype], "shape": shape}
