"""The phase of a spectrum, which exporters spell as Atan(imaginary / real), plus or minus π by the signs of both.

That spelling counts on rounding errors, since it is NaN for an empty bin and −π for a negative real one. Our transforms
give exact zeros, and one NaN silences a whole speech synthesizer. So such bins get back the phases of atan2: 0 and π.
"""

from ops.graph.graph import NamedNode
from ops.onnx.opsets import NodeList, Rewrite

_TRANSFORMS = ("DFT", "STFT")
_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def guard_phases(target: NodeList) -> None:
    angles = {name for node in target.nodes if node.op == "Atan" for name in node.inputs}
    spectra: set[str | None] = set()
    imaginary: set[str | None] = set()
    nodes, target.nodes = target.nodes, []
    for node in nodes:
        if node.op in _TRANSFORMS or (node.op in _MOVES and spectra.intersection(node.inputs[:1])):
            spectra.update(node.outputs)
        is_ratio = node.op == "Div" and len(node.inputs) == 2 and spectra.issuperset(node.inputs)
        if is_ratio and angles.intersection(node.outputs):
            imaginary.add(node.inputs[0])
            _add_guarded(node, target)
        else:
            target.nodes.append(node)
    for index, node in enumerate(target.nodes):
        if node.op == "Greater" and imaginary.intersection(node.inputs[:1]):
            bound = target.weights.get(node.inputs[-1] or "")
            if bound is not None and not bound.any():
                target.nodes[index] = node._replace(op="GreaterOrEqual")


def _add_guarded(node: NamedNode, target: NodeList) -> None:
    ratio, (imaginary, real) = Rewrite(node, target), node.inputs
    zero, one = (ratio.before("CastLike", ratio.constant(number), real) for number in (0, 1))
    is_empty = ratio.before("And", *[ratio.before("Equal", part, zero) for part in (imaginary, real)])
    ratio.inputs[1] = ratio.before("Where", is_empty, one, real)
    ratio.finish()
