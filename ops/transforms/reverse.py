"""Reverse mode: each step's gradient maker, appended to the trace as ordinary steps."""

from collections.abc import Iterable, Mapping, Sequence

from ops.core.errors import KernelError
from ops.core.registry import find
from ops.core.schema import named_ports
from ops.core.spec import Spec
from ops.graph.graph import Origin
from ops.graph.trace import Trace
from ops.transforms.rules import Link, Rules
from opserve.dtypes import widened


def adjoints(rules: Rules, seeds: Sequence[tuple[int, int]], wrt: Sequence[int]) -> dict[int, int]:
    """The gradient of every value between `wrt` and the seeded values at which one arrives."""
    found: dict[int, int] = {}
    _accumulate(rules.trace, found, seeds, Origin())
    for link in reversed(rules.path(wrt, [value for value, _ in seeds])):
        arriving = [found.get(value) for value in link.step.outputs]
        if any(gradient is not None for gradient in arriving):
            parts = [(link.varying[k], part) for k, part in pulled(rules, link, arriving).items()]
            _accumulate(rules.trace, found, parts, link.step.origin)
    return found


def pulled(rules: Rules, link: Link, arriving: Sequence[int | None]) -> Mapping[int, int]:
    """By position, what one step passes back to its varying inputs, before any sum over broadcast axes."""
    if (expansion := rules.expansion(link.step)) is None:
        parts = rules.applied(link.step, arriving, link.varying)
        for position, part in parts.items():
            _check_shape(rules.trace, link, position, part)
        return parts
    seeds = [(y, dy) for y, dy in zip(expansion.outputs, arriving, strict=True) if dy is not None]
    marks = {k: expansion.inputs[k] for k in link.varying}
    found = adjoints(rules, seeds, list(marks.values()))
    return {k: found[mark] for k, mark in marks.items() if mark in found}


def _check_shape(trace: Trace, link: Link, position: int, part: int) -> None:
    """A gradient has its input's shape, or one that the input broadcasts to."""
    own, made = trace.specs[link.varying[position]].shape, trace.specs[part].shape
    if len(own) > len(made) or any(size not in (1, other) for size, other in zip(own[::-1], made[::-1], strict=False)):
        op = link.step.call.op
        name = named_ports(op.inputs, len(link.step.inputs))[position][0]
        detail = f"The gradient maker of {op.name} gives the shape {list(made)} for {name}, which has {list(own)}."
        raise link.step.origin.blame(KernelError("op_failed", detail))


def summed_to(trace: Trace, gradient: int, spec: Spec, origin: Origin = Origin()) -> int:  # noqa: B008
    """The gradient of a value that was broadcast or cast."""
    if trace.specs[gradient].shape != spec.shape:
        (gradient,) = trace.add(find("BroadcastGradient"), [gradient], {"shape": spec.shape}, origin)
    return trace.cast(gradient, widened(spec.dtype))


def _accumulate(trace: Trace, found: dict[int, int], parts: Iterable[tuple[int, int]], origin: Origin) -> None:
    for value, part in parts:
        gradient = summed_to(trace, part, trace.specs[value], origin)
        found[value] = trace.apply("Add", found[value], gradient) if value in found else gradient
