"""onnxruntime's attention ops in a model, and FlexAttention with graphs of its own."""

from collections.abc import Callable
from typing import Any

from onnx import NodeProto, TensorProto
from onnx.helper import make_node

from ops.core.schema import Op
from ops.graph.model import ModelError
from ops.library.attention import onnxruntime
from ops.onnx.control import bound
from ops.onnx.quantized import matmul_to_float
from ops.onnx.spelling import Name, Spelling, Writer

FLEX_ATTENTION = "ai.onnx.preview.FlexAttention"


def _as(op: Op) -> Spelling:
    return lambda w, *inputs, **attrs: w.several(w.output_count, op, *inputs, **attrs)


def _attention(w: Writer, x: Name, weights: Name, bias: Name = None, *others: Name, **attrs: Any) -> list[str]:
    projected = w.plus(w("MatMul", x, weights), bias)
    return w.several(w.output_count, onnxruntime.PROJECTED_ATTENTION, projected, *others, **attrs)


def _quantized_attention(
    w: Writer,
    x: Name,
    weights: Name,
    bias: Name,
    x_scale: Name,
    scale: Name,
    mask: Name = None,
    x_zero: Name = None,
    zero: Name = None,
    past: Name = None,
    /,
    **attrs: Any,
) -> list[str]:
    projected = matmul_to_float(w, x, weights, x_scale, scale, x_zero, zero, bias)
    return w.several(w.output_count, onnxruntime.PROJECTED_ATTENTION, projected, mask, past, **attrs)


SPELLINGS: dict[str, Spelling] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.GroupQueryAttention": _as(onnxruntime.GROUP_QUERY_ATTENTION),
    "com.microsoft.MultiHeadAttention": _as(onnxruntime.MULTI_HEAD_ATTENTION),
    "com.microsoft.QAttention": _quantized_attention,
    "com.microsoft.RotaryEmbedding": _as(onnxruntime.ROTARY_EMBEDDING),
}


def flex_attention_nodes(call: NodeProto, fresh: Callable[[str], str]) -> list[NodeProto]:
    """FlexAttention in ONNX's own ops, with the nodes of its graphs among them."""
    given, nodes = {attribute.name: attribute for attribute in bound(call, {}, fresh).attribute}, list[NodeProto]()
    graphs = {name: attribute.g for name, attribute in given.items() if attribute.HasField("g")}
    if (len(call.input), len(call.output)) != (3, 1) or any(
        len(g.input) != 1 or len(g.output) != 1 for g in graphs.values()
    ):
        raise ModelError("FlexAttention takes three inputs and gives one output, and its graphs one of each.")

    def add(op: str, *inputs: str, **attrs: Any) -> str:
        nodes.append(make_node(op, inputs, [fresh(op)], **attrs))
        return str(nodes[-1].output[0])

    def modified(x: str, name: str) -> str:
        if (graph := graphs.get(name)) is None:
            return x
        nodes.extend(make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer)
        nodes.extend([make_node("Identity", [x], [graph.input[0].name]), *graph.node])
        return str(graph.output[0].name)

    declared = next(iter(graphs.values())).input[0].type.tensor_type.elem_type
    precision = given["softmax_precision"].i if "softmax_precision" in given else declared or TensorProto.FLOAT
    q, k, v = (
        add("Cast", x, to=TensorProto.DOUBLE if precision == TensorProto.DOUBLE else TensorProto.FLOAT)
        for x in call.input
    )
    scores, scale = fresh("scores"), given["scale"].f if "scale" in given else None
    nodes.append(make_node("Attention", [q, k, v], [fresh("unused"), "", "", scores], scale=scale))
    weights = modified(add("Softmax", modified(add("Cast", scores, to=precision), "score_mod")), "prob_mod")
    # Heads that share their values go through one product.
    rest = add("Constant", value_ints=[-1])
    grouped = add("Concat", add("Shape", v, end=2), rest, add("Shape", v, start=2, end=3), axis=0)
    product = add("MatMul", add("Reshape", add("CastLike", weights, v), grouped), v)
    y = add("Reshape", product, add("Concat", add("Shape", q, end=3), add("Shape", v, start=3), axis=0))
    return [*nodes, make_node("CastLike", [y, call.input[0]], call.output)]
