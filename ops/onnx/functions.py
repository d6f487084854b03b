"""The body of an op that ONNX defines by other ops, made as precise as an op of our own.

Such an op computes in its widest input's dtype, and at least in float32, and rounds each output once. As ONNX writes
them, bodies round every step to half precision, and take float32 steps in a float64 call.
"""

from collections.abc import Iterator, Sequence

from onnx import FunctionProto, NodeProto, TensorProto, TypeProto
from onnx.defs import OpSchema
from onnx.helper import make_node


_HALVES: set[int] = {TensorProto.FLOAT16, TensorProto.BFLOAT16}


def body_of(call: NodeProto, schema: OpSchema, opset: int, types: Sequence[TypeProto]) -> FunctionProto | None:
    """The function that computes `call`, whose inputs have these types, if there is one."""
    body = _standard_body(call, schema, opset, types)
    dtypes = [type_.tensor_type.elem_type for type_ in types]
    if body is None:
        return None
    if TensorProto.DOUBLE in dtypes:
        _widen(body, call, schema, dtypes, _HALVES | {TensorProto.FLOAT}, TensorProto.DOUBLE)
    elif TensorProto.FLOAT in dtypes or _HALVES.intersection(dtypes):
        _widen(body, call, schema, dtypes, _HALVES, TensorProto.FLOAT)
    return body


def _standard_body(call: NodeProto, schema: OpSchema, opset: int, types: Sequence[TypeProto]) -> FunctionProto | None:
    fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((version for version in (*fixed, *dependent) if version <= opset), default=None)
    if version is None:
        return None
    body = FunctionProto()
    if version in fixed:
        body.ParseFromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]
        return body
    context = call.SerializeToString(), [type_.SerializeToString() for type_ in types]
    if not (encoded := schema.get_context_dependent_function_with_opset_version(version, *context)):  # type: ignore[attr-defined]
        return None
    body.ParseFromString(encoded)
    return body


def _pass_input_through(body: FunctionProto, index: int, op: str, to: int | None = None) -> None:
    inner = body.input[index]
    body.input[index] = f"{inner} before {op}"
    body.node.insert(0, make_node(op, [body.input[index]], [inner], to=to))


def _widen(
    body: FunctionProto, call: NodeProto, schema: OpSchema, dtypes: Sequence[int], narrow: set[int], wide: int
) -> None:
    """Make every value of a `narrow` dtype `wide`, except the body's inputs and outputs."""
    nodes = [new for node in body.node for new in _widened(node, narrow, wide)]
    del body.node[:]
    body.node.extend(nodes)
    narrowed: dict[str, int] = {}
    for index, (formal, dtype) in enumerate(zip(schema.inputs, dtypes, strict=False)):
        if dtype in narrow:
            narrowed[formal.type_str] = dtype
            _pass_input_through(body, index, "Cast", to=wide)
    if schema.name == "LinearAttention" and not any(dtypes[3:4]) and dtypes[0] in narrow:
        narrowed[schema.outputs[1].type_str] = dtypes[0]  # Without a past state, the new one has the query's dtype.
    for index, (formal, name) in enumerate(zip(schema.outputs, call.output, strict=False)):
        if name and formal.type_str in narrowed:
            inner = body.output[index]
            body.output[index] = f"{inner} rounded"
            body.node.append(make_node("Cast", [inner], [body.output[index]], to=narrowed[formal.type_str]))


def _widened(node: NodeProto, narrow: set[int], wide: int) -> Iterator[NodeProto]:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "Cast" and attributes["to"].i in narrow:
        attributes["to"].i = wide
    yield node
    if node.op_type in ("Constant", "ConstantOfShape"):
        dtype = attributes["value"].t.data_type if "value" in attributes else TensorProto.FLOAT
        if dtype in narrow and attributes.keys() <= {"value", "value_float", "value_floats"}:
            name, node.output[0] = node.output[0], f"{node.output[0]} as stored"
            yield make_node("Cast", [node.output[0]], [name], to=wide)
