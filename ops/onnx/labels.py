"""Classifiers without their text and their maps. Each label becomes its index in one list for the whole model."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, helper

from ops.graph.model import ModelError

_ML = "ai.onnx.ml"
_INTEGER_NAMES = {"cats_strings": "cats_int64s", "keys_strings": "keys_int64s", "values_strings": "values_int64s"}
_NAMING_CLASSES_INTS = ("LinearClassifier", "SVMClassifier")
# These read text and give numbers. Any other op that reads it moves it.
_READING_TEXT = ("Equal", "Shape", "Size", "OneHotEncoder", "LabelEncoder", "CategoryMapper")


class _Labels:
    def __init__(self) -> None:
        self.indices: dict[bytes, int] = {}
        self.values: set[str] = set()
        """The names of the values that hold labels."""

    def of(self, texts: Iterable[bytes]) -> list[int]:
        return [self.indices.setdefault(text, len(self.indices)) for text in texts]

    def renumber(self, tensor: TensorProto) -> None:
        indices = np.array(self.of(tensor.string_data), np.int64).reshape(tuple(tensor.dims))
        tensor.CopyFrom(onnx.numpy_helper.from_array(indices, tensor.name))

    def rewrite(self, node: NodeProto) -> None:
        reads_text = not self.values.isdisjoint(node.input)
        gives_text = reads_text and node.op_type not in _READING_TEXT
        if node.op_type == "CategoryMapper":
            _as_label_encoder(node, reads_text)
        for attribute in [*node.attribute]:
            name = attribute.name
            if (node.op_type, name, reads_text) == ("Cast", "to", True):
                if attribute.i != TensorProto.STRING:
                    raise ModelError("It reads a number out of text, and opserve has no strings.")
                attribute.i = TensorProto.INT64
            elif name == "default_string" or (name == "default_tensor" and _is_text(attribute.t)):
                node.attribute.remove(attribute)
            elif _is_text(attribute.t):
                self.renumber(attribute.t)
                gives_text |= name != "keys_tensor"
            elif node.domain == _ML and name in (*_INTEGER_NAMES, "classlabels_strings"):
                classes = "classlabels_ints" if node.op_type in _NAMING_CLASSES_INTS else "classlabels_int64s"
                indices = self.of(attribute.strings)
                attribute.CopyFrom(
                    helper.make_attribute(_INTEGER_NAMES.get(name, classes), indices, attr_type=AttributeProto.INTS)
                )
                gives_text |= name in ("values_strings", "classlabels_strings") and node.op_type != "ZipMap"
        if gives_text:
            self.values.update(node.output[:1] if node.domain == _ML else node.output)


def _is_text(tensor: TensorProto) -> bool:
    return tensor.data_type == TensorProto.STRING


def _as_label_encoder(node: NodeProto, reads_text: bool) -> None:
    keys = "cats_strings" if reads_text else "cats_int64s"
    node.op_type = "LabelEncoder"
    for attribute in node.attribute:
        if attribute.name.startswith("cats_"):
            attribute.name = attribute.name.replace("cats", "keys" if attribute.name == keys else "values")
        elif attribute.name == "default_int64" and not reads_text:
            attribute.i = -1


def with_numbered_labels(model: onnx.ModelProto) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """The model, or a copy whose labels are indices and whose ZipMaps are declared as matrices, and the labels."""
    if not any(node.domain == _ML for node in model.graph.node) and not any(map(_is_text, model.graph.initializer)):
        return model, ()
    changed, labels = onnx.ModelProto(), _Labels()
    changed.CopyFrom(model)
    graph = changed.graph
    for tensor in filter(_is_text, graph.initializer):
        labels.values.add(tensor.name)
        labels.renumber(tensor)
    widths = {}
    for node in graph.node:
        labels.rewrite(node)
        if node.op_type == "ZipMap" and node.output:
            widths[node.output[0]] = max((len(attribute.ints) for attribute in node.attribute), default=None)
        elif node.op_type == "Identity" and node.output and widths.keys() & node.input:
            widths[node.output[0]] = widths[node.input[0]]
    for value in (*graph.output, *graph.value_info):
        if value.name in widths:
            value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, widths[value.name]]))
        elif value.name in labels.values and value.type.tensor_type.elem_type == TensorProto.STRING:
            value.type.tensor_type.elem_type = TensorProto.INT64
    return changed, tuple(text.decode(errors="replace") for text in labels.indices)
