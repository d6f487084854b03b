"""The phase of a spectrum, which exporters spell with Atan(imaginary / real).

A bin of a constant frame is exactly 0 here, so that would be NaN, where onnxruntime divides its rounding errors. One
NaN silences a whole speech synthesizer. So an empty bin has the phase 0, as it had before the model was exported.
"""

from ops.graph.graph import NamedNode
from ops.onnx.opsets import NodeList, Rewrite

_TRANSFORMS = ("DFT", "STFT")
_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def guard_phases(target: NodeList) -> None:
    angles = {name for node in target.nodes if node.op == "Atan" for name in node.inputs}
    spectra: set[str | None] = set()
    nodes, target.nodes = target.nodes, []
    for node in nodes:
        if node.op in _TRANSFORMS or (node.op in _MOVES and spectra.intersection(node.inputs[:1])):
            spectra.update(node.outputs)
        is_ratio = node.op == "Div" and len(node.inputs) == 2 and spectra.issuperset(node.inputs)
        if is_ratio and angles.intersection(node.outputs):
            _add_guarded(node, target)
        else:
            target.nodes.append(node)


def _add_guarded(node: NamedNode, target: NodeList) -> None:
    ratio, (imaginary, real) = Rewrite(node, target), node.inputs
    zero, one = (ratio.before("CastLike", ratio.constant(number), real) for number in (0, 1))
    is_empty = ratio.before("And", *[ratio.before("Equal", part, zero) for part in (imaginary, real)])
    ratio.inputs[1] = ratio.before("Where", is_empty, one, real)
    ratio.finish()
