"""ONNX's Loop and Scan. The inputs of each end with the outer values that its body reads."""

from collections.abc import Sequence

import numpy as np

from ops.control.rounds import ENDLESS, Loop, Round
from ops.control.scan import stacked
from ops.control.sequences import as_run, item_of, joined, sliced
from ops.control.unfolding import Place, inlined, unfolding
from ops.control.windows import moved_axis
from ops.core.attributes import Ints
from ops.core.errors import require
from ops.core.schema import Op
from ops.core.spec import Spec, checked_axis
from ops.graph.graph import Graph
from ops.graph.trace import Trace
from opserve.dtypes import INT64


def loop_op(body: Graph, states: int, declared: Sequence[Spec]) -> Op:
    def unfold(at: Place, most: int | None, condition: int | None, *given: int) -> Sequence[int]:
        trace = at.trace
        count = ENDLESS if most is None else max(int(trace.value(at.scalar(most, "M", "i"))), 0)
        if condition is not None and not trace.value(at.scalar(condition, "cond", "b")):
            count = 0
        true = trace.constant(np.ones(() if condition is None else trace.specs[condition].shape, bool))

        def round_(number: int, now: Sequence[int], _: Sequence[int]) -> Round:
            goes_on, *results = inlined(trace, body, [number, true, *now, *given[states:]])
            collected = [at.tensor(x, "each scan output") for x in results[states:]]
            return Round(at.scalar(goes_on, "the body's condition", "b"), results[:states], collected)

        return Loop(at, round_, (), count, declared).unfolded(given[:states])

    return unfolding("Loop(inputs...) -> outputs...", unfold)


def _reversed(trace: Trace, stack: int) -> int:
    return trace.apply("Slice", stack, *[trace.constant(np.array([x], INT64)) for x in (-1, -ENDLESS, 0, -1)])


def _each(given: Ints, count: int, name: str) -> Ints:
    require(len(given) in (0, count), name, f"needs {count} {name}, but there are {len(given)}.")
    return given or (0,) * count


def scan_op(body: Graph, states: int, stacks: int, declared: Sequence[Spec]) -> Op:
    def unfold(
        at: Place,
        *given: int,
        scan_input_axes: Ints = (),
        scan_input_directions: Ints = (),
        scan_output_axes: Ints = (),
        scan_output_directions: Ints = (),
    ) -> Sequence[int]:
        trace, wholes = at.trace, []
        axes = _each(scan_input_axes, stacks, "scan_input_axes")
        directions = _each(scan_input_directions, stacks, "scan_input_directions")
        for value, axis, backwards in zip(given[states:], axes, directions, strict=False):
            rank = trace.specs[at.tensor(value, "each scan input")].ndim
            whole = moved_axis(trace, value, checked_axis(axis, rank, "scan_input_axes"), 0)
            wholes.append(_reversed(trace, whole) if backwards else whole)
        results = _scanned(at, body, given[:states], wholes, given[states + stacks :], declared)
        axes = _each(scan_output_axes, len(declared), "scan_output_axes")
        directions = _each(scan_output_directions, len(declared), "scan_output_directions")
        for k, (axis, backwards) in enumerate(zip(axes, directions, strict=True), states):
            whole = _reversed(trace, results[k]) if backwards else results[k]
            results[k] = moved_axis(trace, whole, 0, checked_axis(axis, trace.specs[whole].ndim, "scan_output_axes"))
        return results

    return unfolding("Scan(inputs...) -> outputs...", unfold)


def _scanned(
    at: Place,
    body: Graph,
    initial: Sequence[int],
    stacks: Sequence[int],
    outer: Sequence[int],
    declared: Sequence[Spec],
) -> list[int]:
    trace, true = at.trace, at.trace.constant(np.array(True))
    lengths = sorted({trace.specs[x].shape[0] for x in stacks})
    require(len(lengths) == 1, "inputs", f"needs scan inputs of one length, but they have {lengths}.")

    def round_(_: int, now: Sequence[int], slices: Sequence[int]) -> Round:
        results = inlined(trace, body, [*now, *slices, *outer])
        return Round(true, results[: len(now)], [at.tensor(x, "each scan output") for x in results[len(now) :]])

    return Loop(at, round_, stacks, lengths[0], declared).unfolded(initial)


def batched_scan_op(body: Graph, states: int, stacks: int, declared: Sequence[Spec]) -> Op:
    """Scan as opset 8 had it: over axis 1, for each sample along axis 0, and with a length for each."""

    def unfold(at: Place, lengths: int | None, *given: int, directions: Ints = ()) -> Sequence[int]:
        trace = at.trace
        shapes = [trace.specs[at.tensor(x, "each input")].shape for x in given[: states + stacks]]
        lead = shapes[-1][:2]
        fits = len(lead) == 2 and lead[0] and all(x[:1] == lead[:1] for x in shapes)
        fits = fits and all(x[:2] == lead for x in shapes[states:])
        require(fits, "inputs", "needs inputs with the same samples, and scan inputs of one length.")
        counts = np.full(lead[0], lead[1]) if lengths is None else trace.value(at.tensor(lengths, "sequence_lens"))
        valid = counts.shape == lead[:1] and counts.dtype.kind == "i" and ((counts >= 0) & (counts <= lead[1])).all()
        require(valid, "sequence_lens", f"needs a length from 0 to {lead[1]} for each sample.", "invalid_value")
        samples = []
        for index, count in enumerate(counts.tolist()):
            own = [sliced(trace, x, index, index + 1) for x in given[: states + stacks]]
            own = [trace.reshaped(x, item_of(trace, x).shape) for x in own]
            wholes = [
                _reversed(trace, sliced(trace, x, 0, count)) if backwards else sliced(trace, x, 0, count)
                for x, backwards in zip(own[states:], _each(directions, stacks, "directions"), strict=True)
            ]
            results = _scanned(at, body, own[:states], wholes, given[states + stacks :], declared)
            for k, whole in enumerate(results[states:], states):
                results[k] = joined(at, [whole, trace.filled(stacked(item_of(trace, whole), lead[1] - count), 0)])
            samples.append([as_run(trace, x) for x in results])
        return [joined(at, runs) for runs in zip(*samples, strict=True)]

    return unfolding("Scan(inputs...) -> outputs...", unfold)
