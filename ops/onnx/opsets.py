"""Nodes of older opsets, rewritten as nodes of the newest with the same meaning.

`onnx.version_converter` would not do: it changes the meaning of opset 10's Resize, breaks a float64 Pad, and takes
only whole models, while each function body has an opset of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ops.core.registry import find_serving
from ops.graph.graph import NamedNode
from ops.onnx.estimators import ESTIMATORS
from opserve.dtypes import FLOAT32, INT64, Array

OLDEST_OPSET, NEWEST_OPSET = 7, 29


class NodeList:
    """The nodes and stored values of a graph that is being put together."""

    def __init__(self, weights: dict[str, Array], taken: set[str]) -> None:
        self.nodes: list[NamedNode] = []
        self.outermost = self.nodes
        """The model's own nodes, even while `nodes` are those of an inner graph."""
        self.derived: set[str | None] = set()
        """Names among those that are known to follow from weights alone."""
        self.weights = weights
        self.narrow: dict[str, int] = {}
        """ONNX's number for the type of each weight that is held in a wider dtype."""
        self._taken = taken

    def fresh(self, stem: str) -> str:
        name = f"{stem}#{len(self._taken)}"
        while name in self._taken:
            name += "#"
        self._taken.add(name)
        return name

    def constant(self, array: Array) -> str:
        name = self.fresh("constant")
        self.weights[name] = array
        return name


class Rewrite:
    """One node to change, with the means to put others before and after it."""

    def __init__(self, node: NamedNode, target: NodeList) -> None:
        self.op = serving.name if (serving := find_serving(str(node.op))) else str(node.op)
        self.inputs = list(node.inputs)
        self.outputs = list(node.outputs)
        self.attrs = dict(node.attrs)
        self._origin = node.origin
        self._target = target
        self._after: list[NamedNode] = []

    def constant(self, numbers: Any, dtype: Any = INT64) -> str:
        return self._target.constant(np.array(numbers, dtype))

    def is_empty(self, name: str | None) -> bool:
        return name in self._target.weights and not self._target.weights[name].size

    def before(self, op: str, *inputs: str | None, **attrs: Any) -> str:
        """Add a node ahead of this one, and give the name of its result."""
        name = self._target.fresh(op)
        self._target.nodes.append(NamedNode(op, inputs, [name], attrs, self._origin))
        return name

    def after(self, output: int, op: str, *others: str | None, **attrs: Any) -> None:
        """Pass one of the outputs through a further node."""
        name = self._target.fresh(self.op)
        self._after.append(NamedNode(op, [name, *others], [self.outputs[output]], attrs, self._origin))
        self.outputs[output] = name

    def become(self, *results: str) -> None:
        """Give the results of other nodes as the outputs."""
        (self.op, self.inputs, self.attrs), others = ("Identity", [results[0]], {}), self.outputs[1:]
        for result, output in zip(results[1 : len(self.outputs)], others, strict=True):
            self._after.append(NamedNode("Identity", [result], [output], {}, self._origin))
        del self.outputs[1:]

    def finish(self) -> None:
        self._target.nodes += [NamedNode(self.op, self.inputs, self.outputs, self.attrs, self._origin), *self._after]


Upgrade = Callable[[Rewrite], None]


def _became_inputs(integers: Sequence[str] = (), floats: Sequence[str] = ()) -> Upgrade:
    def upgrade(node: Rewrite) -> None:
        for name in (*integers, *floats):
            if name not in node.attrs:
                node.inputs.append(None)
            elif name in integers:
                node.inputs.append(node.constant(np.ravel(node.attrs.pop(name))))
            else:
                number = node.constant(node.attrs.pop(name), FLOAT32)
                node.inputs.append(node.before("CastLike", number, node.inputs[0]))

    return upgrade


def _over_trailing_axes(node: Rewrite) -> None:
    """Softmax and its kin took all the axes from `axis` on as one."""
    axis, node.attrs["axis"] = node.attrs.get("axis", 1), -1
    if axis != -1:
        node.after(0, "Reshape", node.before("Shape", node.inputs[0]), allowzero=1)
        node.inputs[0] = node.before("Flatten", node.inputs[0], axis=axis)


def _clip(node: Rewrite) -> None:
    """A bound that was left out was the end of float32's range."""
    largest = np.finfo(FLOAT32).max
    node.attrs = {"min": -largest, "max": largest} | node.attrs
    _became_inputs(floats=["min", "max"])(node)


def _squeeze(node: Rewrite) -> None:
    """An empty list of axes meant all that have size 1."""
    if node.attrs.get("axes") == []:
        del node.attrs["axes"]
    _AXES(node)


def _split_evenly(node: Rewrite) -> None:
    node.inputs[1:] = [name for name in node.inputs[1:] if name and not node.is_empty(name)]
    if len(node.inputs) == 1:
        node.attrs["num_outputs"] = len(node.outputs)


def _dropout_mask(node: Rewrite) -> None:
    if len(node.outputs) > 1:
        node.after(1, "CastLike", node.inputs[0])


def _dropout_ratio(node: Rewrite) -> None:
    """Without a `training_mode` input, the ratio has no effect."""
    node.attrs.pop("ratio", None)


def _spatial_normalization(node: Rewrite) -> None:
    """Without `spatial`, each element of a sample had statistics of its own."""
    if not node.attrs.pop("spatial", 1):
        node.after(0, "Reshape", node.before("Shape", node.inputs[0]), allowzero=1)
        vectors = [node.before("Reshape", name, node.constant([-1])) for name in node.inputs[1:]]
        for index in range(1, len(node.outputs)):
            node.after(index, "Reshape", node.before("Shape", node.inputs[1]), allowzero=1)
        node.inputs = [node.before("Flatten", node.inputs[0]), *vectors]


def _batch_normalization(node: Rewrite) -> None:
    node.attrs["training_mode"] = len(node.outputs) > 1


def _group_normalization(node: Rewrite) -> None:
    """The scale and bias had one element for each group, so a group is an instance."""
    grouped = node.constant([0, node.attrs.pop("num_groups"), -1])
    node.after(0, "Reshape", node.before("Shape", node.inputs[0]), allowzero=1)
    node.op, node.inputs[0] = "InstanceNormalization", node.before("Reshape", node.inputs[0], grouped)


def _one_hot(node: Rewrite) -> None:
    """A negative index was out of range, as `depth` is."""
    indices, depth = (node.before("Cast", name, to=INT64) for name in node.inputs[:2])
    negative = node.before("Less", indices, node.constant(0))
    node.inputs[0] = node.before("Where", negative, node.before("Squeeze", depth), indices)


def _scatter(node: Rewrite) -> None:
    node.op = "ScatterElements"


def _upsample_scales(node: Rewrite) -> None:
    node.inputs.append(node.constant(node.attrs.pop("scales"), FLOAT32))


def _upsample(node: Rewrite) -> None:
    node.op = "Resize"
    node.inputs.insert(1, None)
    node.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _first_resize(node: Rewrite) -> None:
    """As Upsample, except that the nearest element is rounded up along the axes that shrink."""
    _upsample(node)
    if node.attrs.get("mode", "nearest") == "nearest":
        x, _, scales = node.inputs
        one = node.constant(1, FLOAT32)
        upwards = node.attrs | {"nearest_mode": "ceil"}
        shrunk = node.before("Resize", x, None, node.before("Min", scales, one), **upwards)
        node.inputs = [shrunk, None, node.before("Max", scales, one)]


def _second_resize(node: Rewrite) -> None:
    """An empty tensor stood for an input that is left out, and one mode has since been dropped."""
    node.inputs[1:] = [None if node.is_empty(name) else name for name in node.inputs[1:]]
    dropped = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "mode": "nearest"}
    # Its coordinates lie half a pixel beyond those of half_pixel, which another rounding makes up for.
    roundings = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
    rounding = roundings.get(node.attrs.get("nearest_mode", "round_prefer_floor"))
    if rounding and dropped.items() <= ({"mode": "nearest"} | node.attrs).items():
        node.attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


def _first_attention(node: Rewrite) -> None:
    """A mask broadcast along the keys, where now it ends early."""
    _, keys, _, mask, past, *_ = (*node.inputs, None, None)
    if mask:
        lengths = [node.before("Shape", name, start=-2, end=-1) for name in (keys, past) if name]
        node.inputs[3] = node.before("Expand", mask, node.before("Add", *lengths) if past else lengths[0])


def _dft(node: Rewrite) -> None:
    node.inputs = [*[*node.inputs, None][:2], node.constant(node.attrs.pop("axis", 1))]


def _grid_sample(node: Rewrite) -> None:
    """The modes were named for two axes."""
    node.attrs["mode"] = node.attrs.get("mode", "bilinear").removeprefix("bi")


def _defaults(**attrs: Any) -> Upgrade:
    """What an op did before it had these attributes."""

    def upgrade(node: Rewrite) -> None:
        node.attrs = attrs | node.attrs

    return upgrade


_AXES = _became_inputs(["axes"])
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

UPGRADES: dict[str, dict[int, Upgrade]] = {
    "Attention": {24: _first_attention},
    "BatchNormalization": {9: _spatial_normalization, 14: _batch_normalization},
    "Clip": {11: _clip},
    "DFT": {20: _dft},
    "Dropout": {10: _dropout_mask, 12: _dropout_ratio},
    "GridSample": {20: _grid_sample},
    "GroupNormalization": {21: _group_normalization},
    "HammingWindow": {29: _defaults(alpha=25 / 46, beta=21 / 46)},
    "OneHot": {11: _one_hot},
    "Pad": {11: _became_inputs(["pads"], ["value"])},
    "ReduceSum": {13: _AXES},
    "Resize": {11: _first_resize, 13: _second_resize},
    "RoiAlign": {16: _defaults(coordinate_transformation_mode="output_half_pixel")},
    "Scatter": {NEWEST_OPSET + 1: _scatter},
    "Slice": {10: _became_inputs(["starts", "ends", "axes"])},
    "Split": {13: _became_inputs(["split"]), 18: _split_evenly},
    "Squeeze": {13: _squeeze},
    "TopK": {10: _became_inputs(["k"])},
    "Unsqueeze": {13: _AXES},
    "Upsample": {9: _upsample_scales, NEWEST_OPSET + 1: _upsample},
    **{name: {13: _over_trailing_axes} for name in ("Softmax", "LogSoftmax", "Hardmax")},
    **{f"Reduce{name}": {18: _AXES} for name in _REDUCTIONS},
    **{f"ai.onnx.ml.{name}": {NEWEST_OPSET + 1: upgrade} for name, upgrade in ESTIMATORS.items()},
}
"""For each op, the opsets in which it changed, in order. A retired op is rewritten whatever the opset.

An op of another domain is listed as "domain.Name", with the opsets of that domain.
"""


def add_upgraded(node: NamedNode, opset: int, target: NodeList) -> None:
    rewrite = Rewrite(node, target)
    for changed, upgrade in UPGRADES.get(str(node.op), {}).items():
        if opset < changed:
            upgrade(rewrite)
    rewrite.finish()
