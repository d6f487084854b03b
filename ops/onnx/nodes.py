"""A model's nodes as nodes of our ops: functions expanded, and older opsets upgraded."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from onnx import FunctionProto, NodeProto

from ops.core.errors import quoted
from ops.core.registry import find_serving
from ops.graph.graph import NamedNode, Origin
from ops.graph.model import ModelError
from ops.onnx import attention, fused, quantized
from ops.onnx.control import CONTROL_OPS, ControlNode, bound
from ops.onnx.lacking import lacking_message
from ops.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET, UPGRADES, NodeList, add_upgraded
from ops.onnx.spelling import add_spelled
from ops.onnx.tensors import attribute_of, narrow_types

Opsets = Mapping[str, int]
_FunctionKey = tuple[str, str, str]
_SPELLINGS = attention.SPELLINGS | quantized.SPELLINGS | fused.SPELLINGS


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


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


class Translation:
    """Walks a model's nodes into `target`."""

    def __init__(self, model: onnx.ModelProto, path: Path, target: NodeList) -> None:
        self._path = path
        self._target = target
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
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
            return control.add(opsets.get("", NEWEST_OPSET), lambda inner, at: self.add(inner, opsets, at))
        if key in self._functions:
            return self._expand(key, node, opsets, origin)
        lacking = {_full_name(node)}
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

    def _expand(self, key: _FunctionKey, call: NodeProto, opsets: Opsets, origin: Origin) -> set[str]:
        function = self._functions[key]
        if key in self._expanding:
            raise ModelError(f"The function {quoted(call.op_type)} calls itself.")
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"{origin.label} has more inputs or outputs than {quoted(call.op_type)} takes.")
        self._expanding.append(key)
        inner = {**opsets, **opsets_of(function)}
        try:
            return set().union(*[self.add(node, inner, origin) for node in self._bound(call, function)])
        finally:
            self._expanding.pop()

    def _bound(self, call: NodeProto, function: FunctionProto) -> Iterator[NodeProto]:
        """The function's nodes, with the names and attributes of one call."""
        given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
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


def _is_unchanged_since(opset: int, model: onnx.ModelProto) -> bool:
    """Whether each op means in our oldest opset what it did then. skl2onnx names the lowest opset that will do."""
    names = {node.op_type for node in model.graph.node if not _domain(node.domain)}
    nested = model.functions or any(x.HasField("g") for node in model.graph.node for x in node.attribute)
    return not nested and all(
        onnx.defs.has(name, OLDEST_OPSET, "") and onnx.defs.get_schema(name, OLDEST_OPSET).since_version <= opset
        for name in names
    )


def add_nodes(model: onnx.ModelProto, path: Path, target: NodeList, name_nodes: bool) -> None:
    """Translate the whole graph. Errors give a node's position, and its name only with `name_nodes`."""
    opsets = opsets_of(model)
    if (opset := opsets.get("", NEWEST_OPSET)) < OLDEST_OPSET and _is_unchanged_since(opset, model):
        opsets[""] = OLDEST_OPSET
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
