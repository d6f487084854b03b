"""Forward mode, from the rules of reverse mode.

An elementwise step's Jacobian is diagonal, so its gradient maker serves as it stands. Any other step's gradient is
linear in the gradient that arrives, and reverse mode transposes it.
"""

from collections.abc import Iterable, Mapping

from ops.core.errors import OpError
from ops.transforms.reverse import adjoints, pulled
from ops.transforms.rules import Link, Rules, wide
from opserve.dtypes import FLOATS


def pushed(rules: Rules, tangents: Mapping[int, int], results: Iterable[int]) -> dict[int, int]:
    """The tangent of every value that moves, between those that are given one and `results`."""
    trace = rules.trace
    found = {value: trace.widened(tangent) for value, tangent in tangents.items()}
    for step, varying in rules.path(tangents, list(results)):
        if moving := {k: value for k, value in varying.items() if value in found}:
            for value, tangent in _through(rules, Link(step, moving), found):
                spec = wide(trace.specs[value])
                tangent = trace.expanded(trace.cast(tangent, spec.dtype), spec.shape)
                found[value] = trace.apply("Add", found[value], tangent) if value in found else tangent
    return found


def _through(rules: Rules, link: Link, found: Mapping[int, int]) -> list[tuple[int, int]]:
    """Pairs of an output of the step and a term of its tangent."""
    trace, (step, moving) = rules.trace, link
    if expansion := rules.expansion(step):
        inner = pushed(rules, {expansion.inputs[k]: found[value] for k, value in moving.items()}, expansion.outputs)
        return [(y, inner[own]) for y, own in zip(step.outputs, expansion.outputs, strict=True) if own in inner]
    terms, others = [], {}
    for k, value in moving.items():
        if rules.is_diagonal(step, k):
            spec = wide(step.call.outputs[0])
            tangent = trace.expanded(trace.cast(found[value], spec.dtype), spec.shape)
            terms += [(step.outputs[0], term) for term in rules.applied(step, [tangent], [k]).values()]
        else:
            others[k] = value
    return terms + _transposed(rules, Link(step, others), found) if others else terms


def _transposed(rules: Rules, link: Link, found: Mapping[int, int]) -> list[tuple[int, int]]:
    trace, step = rules.trace, link.step
    arriving = {
        y: trace.marked(trace.filled(wide(trace.specs[y]), 0)) for y in step.outputs if trace.specs[y].dtype in FLOATS
    }
    parts = pulled(rules, link, [arriving.get(y) for y in step.outputs])
    seeds = [(part, trace.expanded(found[link.varying[k]], trace.specs[part].shape)) for k, part in parts.items()]
    try:
        transposed = adjoints(rules, seeds, list(arriving.values()))
    except OpError as error:
        if error.code == "no_gradient":
            error.detail += f" So {step.call.op.name} takes no tangents."
        raise
    return [(y, transposed[dy]) for y, dy in arriving.items() if dy in transposed]
