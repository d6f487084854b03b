"""If. The plan holds the branch that is taken. Only in a loop, where that may change, does it hold both."""

from collections.abc import Sequence

from ops.control.rounds import appended
from ops.control.scan import Rounds
from ops.control.unfolding import Place, inlined, is_callers_fault, unfolding
from ops.core.errors import OpError
from ops.core.schema import Op
from ops.graph.graph import Graph
from ops.graph.trace import UnsettledError


def if_op(then: Graph, otherwise: Graph) -> Op:
    """Its inputs are the condition, and then the outer values that both branches take."""

    def unfold(at: Place, condition: int, *outer: int) -> Sequence[int]:
        trace, condition = at.trace, at.scalar(condition, "cond", "b")
        if trace.is_settled(condition):
            return inlined(trace, then if trace.value(condition) else otherwise, outer)
        first = _guarded(at, then, outer, condition, None)
        return _guarded(at, otherwise, outer, trace.apply("Not", condition), first)

    return unfolding("If(inputs...) -> outputs...", unfold)


def _guarded(at: Place, branch: Graph, outer: Sequence[int], guard: int, others: Sequence[int] | None) -> list[int]:
    """The branch's outputs if the guard holds, and else `others`. It is a loop of one round or none."""
    trace = at.trace
    rounds = Rounds[int](trace, 1, guard=guard)
    inner = [x if x in trace.containers or x in trace.foldable else trace.marked(x) for x in outer]
    rounds.shared = {mark: x for mark, x in zip(inner, outer, strict=True) if mark != x}
    try:
        results = inlined(trace, branch, inner)
    except OpError as error:
        raise UnsettledError if is_callers_fault(error) else error  # noqa: B904
    if not trace.containers.keys().isdisjoint(results):
        raise UnsettledError
    for k, result in enumerate(results):
        spec = trace.specs[result]
        other = trace.filled(spec, 0) if others is None else others[k]
        if trace.specs[other] != spec:
            raise UnsettledError
        state = trace.placeholder(spec, chained=False)
        rounds.initial[state], rounds.following[state] = other, result
    return appended(at, rounds, [])
