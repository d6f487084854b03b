"""A model's nodes as nodes of our ops: functions expanded, and older opsets upgraded."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from onnx import FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from ops.core.errors import quoted
from ops.core.registry import find_serving
from ops.graph.graph import NamedNode, Origin
from ops.graph.model import ModelError
from ops.onnx import attention, fused, quantized
from ops.onnx.control import CONTROL_OPS, ControlNode, bound, passed_types
from ops.onnx.functions import body_of
from ops.onnx.lacking import lacking_message
from ops.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET, UPGRADES, NodeList, add_upgraded
from ops.onnx.spelling import add_spelled
from ops.onnx.tensors import attribute_of, narrow_types
from opserve.dtypes import MAX_RANK, Array

Opsets = Mapping[str, int]
_FunctionKey = tuple[str, str, str]
_SPELLINGS = attention.SPELLINGS | quantized.SPELLINGS | fused.SPELLINGS


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _schema(node: NodeProto, opsets: Opsets) -> OpSchema | None:
    domain = _domain(node.domain)
    found = domain in opsets and onnx.defs.has(node.op_type, opsets[domain], domain)
    return onnx.defs.get_schema(node.op_type, opsets[domain], domain) if found else None


def _full_name(node: NodeProto) -> str:
    return ".".join(filter(None, (_domain(node.domain), node.op_type)))


def _is_ours(node: NodeProto) -> bool:
    name = _full_name(node)
    return name in UPGRADES or name in _SPELLINGS or find_serving(name) is not None


def _trimmed(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


class _Types:
    """The types of values, on which function bodies depend. They are inferred only once one is needed."""

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        typed = [value for value in (*graph.value_info, *graph.input) if value.HasField("type")]
        self._types: dict[str, TypeProto] = {value.name: value.type for value in typed}
        self.pending: list[tuple[NodeProto, Opsets]] = []
        self.alike: dict[str, str] = {}
        """For a value that control flow passes on, the one whose dtype it has."""

    def _known(self, name: str) -> TypeProto:
        source = None if name in self._types else self.alike.pop(name, None)
        if source and (dtype := self._known(source).tensor_type.elem_type):
            self._types[name] = onnx.helper.make_tensor_type_proto(dtype, None)
        if (weight := self._weights.get(name)) is None:
            return self._types.get(name, TypeProto())
        return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(weight.dtype), weight.shape)

    def of(self, name: str) -> TypeProto:
        for node, opsets in self.pending:
            types = {source: self._known(source) for source in node.input if source}
            shapes = {
                source: onnx.numpy_helper.from_array(self._weights[source])
                for source in types
                if source in self._weights and self._weights[source].size <= 2 * MAX_RANK
            }
            if (schema := _schema(node, opsets)) is not None:
                # A node that is wrong is refused in our own words when it is planned.
                with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
                    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, shapes)
                    self._types.update({key: type_ for key, type_ in inferred.items() if key not in self._types})
        self.pending.clear()
        return self._known(name)


class Translation:
    """Walks a model's nodes into `target`."""

    def __init__(self, model: onnx.ModelProto, path: Path, target: NodeList) -> None:
        self._path = path
        self._target = target
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._types = _Types(model.graph, target.weights)
        self._expanding: list[_FunctionKey] = []

    def add(self, node: NodeProto, opsets: Opsets, origin: Origin) -> set[str]:
        """Add one node. Returns the ops that it needs and we lack."""
        key = (_domain(node.domain), node.op_type, node.overload)
        if _full_name(node) == attention.FLEX_ATTENTION and any(x.HasField("g") for x in node.attribute):
            parts = attention.flex_attention_nodes(node, self._target.fresh)
            return set().union(*[self.add(part, {"": NEWEST_OPSET, **opsets}, origin) for part in parts])
        if _is_ours(node):
            self._add_ours(node, opsets, origin)
            return set()
        if _full_name(node) in CONTROL_OPS:
            control = ControlNode(node, origin, self._target, self._path)
            self._types.alike.update(passed_types(control.node))
            return control.add(opsets.get("", NEWEST_OPSET), lambda inner, at: self.add(inner, opsets, at))
        if key in self._functions:
            function = self._functions[key]
            return self._expand(key, node, function, function.attribute_proto, opsets, origin)
        lacking = {_full_name(node)}
        schema = _schema(node, opsets)
        if schema is not None and (body := self._body(node, schema, opsets[key[0]])) is not None:
            defaults = [spec.default_value for spec in schema.attributes.values() if spec.default_value.type]
            body_lacks = self._expand(key, node, body, [*body.attribute_proto, *defaults], opsets, origin)
            return lacking if body_lacks else set()
        self._types.pending.append((node, opsets))
        for attribute in node.attribute:
            for inner in attribute.g.node:
                lacking |= self.add(inner, opsets, origin)
        return lacking

    def _add_ours(self, node: NodeProto, opsets: Opsets, origin: Origin) -> None:
        if (domain := _domain(node.domain)) not in opsets:
            raise ModelError(f"It uses the ops of {quoted(domain or 'ai.onnx')} but names no opset for them.")
        attrs = {attribute.name: attribute_of(attribute, self._path) for attribute in node.attribute}
        if node.op_type == "Constant" and len(node.output) == 1 and [*attrs] in (["value"], ["sparse_value"]):
            (self._target.weights[node.output[0]],) = attrs.values()
            self._target.narrow |= narrow_types({node.output[0]: node.attribute[0].t})
            return
        if node.op_type == "Identity" and node.input and (narrow := self._target.narrow.get(node.input[0])):
            self._target.narrow |= dict.fromkeys(node.output, narrow)
        self._types.pending.append((node, opsets))
        # The number of Split's outputs, named or not, decides their sizes.
        outputs = [*node.output] if node.op_type == "Split" else _trimmed(node.output)
        named = NamedNode(_full_name(node), _trimmed(node.input), outputs, attrs, origin)
        try:
            if spelling := _SPELLINGS.get(_full_name(node)):
                add_spelled(named, spelling, self._target)
            else:
                add_upgraded(named, opsets[domain], self._target)
        except (LookupError, TypeError, ValueError):
            raise ModelError(f"{origin.label} is not valid in opset {opsets[domain]}.") from None

    def _body(self, node: NodeProto, schema: OpSchema, opset: int) -> FunctionProto | None:
        """What ONNX defines the op to be, if it defines it by other ops."""
        if not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            return None
        return body_of(node, schema, opset, [self._types.of(name) for name in node.input])

    def _expand(
        self,
        key: _FunctionKey,
        call: NodeProto,
        function: FunctionProto,
        defaults: Iterable[onnx.AttributeProto],
        opsets: Opsets,
        origin: Origin,
    ) -> set[str]:
        if key in self._expanding:
            raise ModelError(f"The function {quoted(call.op_type)} calls itself.")
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"{origin.label} has more inputs or outputs than {quoted(call.op_type)} takes.")
        self._expanding.append(key)
        inner = {**opsets, **opsets_of(function)}
        try:
            return set().union(*[self.add(node, inner, origin) for node in self._bound(call, function, defaults)])
        finally:
            self._expanding.pop()

    def _bound(
        self, call: NodeProto, function: FunctionProto, defaults: Iterable[onnx.AttributeProto]
    ) -> Iterator[NodeProto]:
        """The function's nodes, with the names and attributes of one call."""
        given = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
        results = {formal: actual for formal, actual in zip(function.output, call.output, strict=False) if actual}
        arguments = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input, strict=False))
        names = results | arguments
        for formal in results.keys() & arguments.keys():
            yield onnx.helper.make_node("Identity", [arguments[formal]], [results[formal]])
        for template in function.node:
            for name in (*template.input, *template.output):
                if name not in names:
                    names[name] = self._target.fresh(name)
            yield bound(template, names, self._target.fresh, given)


def add_nodes(model: onnx.ModelProto, path: Path, target: NodeList, name_nodes: bool) -> None:
    """Translate the whole graph. Errors give a node's position, and its name only with `name_nodes`."""
    opsets = opsets_of(model)
    if not OLDEST_OPSET <= opsets.get("", NEWEST_OPSET) <= NEWEST_OPSET:
        raise ModelError(f"It has opset {opsets['']}, and opserve reads opsets {OLDEST_OPSET} to {NEWEST_OPSET}.")
    translation = Translation(model, path, target)
    lacking: set[str] = set()
    faults = []
    for index, node in enumerate(model.graph.node):
        name = f", {quoted(node.name)}" if name_nodes and node.name else ""
        try:
            lacking |= translation.add(node, opsets, Origin(f"Node {index} ({node.op_type}{name})"))
        except ModelError as fault:
            faults.append(fault)
    if lacking:
        raise ModelError(lacking_message(lacking))
    if faults:
        raise faults[0]
