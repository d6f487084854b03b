"""The dtypes and shapes of a model's inner values, as far as ONNX's inference can prove them."""

import math

import onnx

from ops.graph.graph import Declared
from ops.onnx.tensors import declared_of
from opserve.dtypes import BY_ONNX_NUMBER, MAX_RANK


def _decides_no_shape(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) > 2 * MAX_RANK or onnx.external_data_helper.uses_external_data(tensor)


def inner_types(model: onnx.ModelProto) -> dict[str, Declared]:
    """A dimension has a name only if the file gives it one."""
    source = model.graph
    # Inference copies the model, so it is given the weights' types alone.
    large = {x.name: x for x in source.initializer if _decides_no_shape(x)}
    inputs = [value for value in source.input if value.name not in large]
    inputs += [onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large.values()]
    small = [x for x in source.initializer if x.name not in large]
    graph = onnx.helper.make_graph(source.node, "", inputs, source.output, small, value_info=source.value_info)
    light = onnx.helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    try:
        values = onnx.shape_inference.infer_shapes(light, data_prop=True).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        values = source.value_info
    written = (*source.input, *source.output, *source.value_info)
    names = {dim.dim_param for value in written for dim in value.type.tensor_type.shape.dim}
    types = {}
    for value in values:
        if value.type.tensor_type.elem_type in BY_ONNX_NUMBER:
            dtype, shape = declared_of(value.name, value.type)
            sizes = shape and tuple(None if isinstance(size, str) and size not in names else size for size in shape)
            types[value.name] = Declared(dtype, sizes)
    return types
