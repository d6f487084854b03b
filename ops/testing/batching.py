"""The generic checks of a declared batching rule."""

import numpy as np

from ops.core.batching import Lane, Site
from ops.core.call import Call, input_ports
from ops.core.errors import KernelError, OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op
from ops.core.spec import spec_of
from ops.graph.graph import Origin
from ops.graph.lowering import lowered
from ops.graph.program import Optimisations
from ops.graph.trace import Trace
from ops.runtime.budget import Budget
from ops.testing.expecting import calling, expect, expect_close, samples
from ops.testing.sampling import function_of
from ops.transforms.batch import Batcher
from opserve.dtypes import FLOAT64, FLOATS, Array, cast


def _free(op: Op, sample: Sample) -> list[int]:
    """The positions of the inputs that may change while every shape stays."""
    ports = input_ports(op, len(sample.inputs))
    return [
        k for k, x in enumerate(sample.inputs) if x is not None and not (ports[k].decides_shape or ports[k].shape_only)
    ]


def _varied(x: Array, draw: Draw) -> Array:
    """Other values that are likely to be as valid."""
    if x.dtype in FLOATS:
        return cast(np.asarray(x * draw.floats(x.shape, 0.5, 1)), x.dtype)
    return draw.rng.permuted(x) if x.ndim else x


def _outputs(op: Op, sample: Sample, changed: dict[int, Array]) -> list[Array] | None:
    """None if the changes make the call invalid."""
    try:
        return list(function_of(op, sample).run([changed.get(k, x) for k, x in enumerate(sample.inputs)]).values())
    except OpError as error:
        if isinstance(error, KernelError) or not changed:
            raise
        return None


def _expect_same(actual: Array, expected: Array, failure: str) -> None:
    expect(spec_of(actual) == spec_of(expected), failure)
    expect_close(actual, expected, 1e-9 if actual.dtype == FLOAT64 else 1e-4, failure, floor=1)


@np.errstate(all="ignore")
def _together(op: Op, sample: Sample, stacks: dict[int, Array]) -> list[Array]:
    graph = function_of(op, sample).graph
    trace = Trace(graph, Budget())
    values = [None if x is None else trace.constant(x) for x in sample.inputs]
    whole = {}
    for k, stack in stacks.items():
        values[k] = one = trace.placeholder(spec_of(sample.inputs[k]), chained=False)
        whole[one] = trace.placeholder(spec_of(stack), chained=False)
    outputs = trace.add(op, values, op.read_attrs(sample.attrs), Origin(), sample.output_count)
    results = Batcher(trace, Optimisations()).mapped(whole, outputs)
    return lowered(graph, trace, list(whole.values()), results, Optimisations()).run(list(stacks.values()))


def check_batch(op: Op, draw: Draw) -> None:
    """The batching rule gives what single calls give, whichever inputs are stacked."""
    if op.batch is None or op.batch.stack is None:
        return
    compared = 0
    for sample in samples(op, draw):
        free, count = _free(op, sample), draw.integer(2, 3)
        chosen = [k for k in free if draw.flag()] or free[:1]
        calls = [{k: _varied(sample.inputs[k], draw) for k in chosen} for _ in range(count)]
        with calling(op, sample):
            alone = [outputs for changed in calls if (outputs := _outputs(op, sample, changed)) is not None]
            if not chosen or len(alone) < count:
                continue
            together = _together(op, sample, {k: np.stack([changed[k] for changed in calls]) for k in chosen})
            for actual, expected in zip(together, zip(*alone, strict=True), strict=True):
                _expect_same(
                    actual, np.stack(expected), f"a stack of the inputs at {chosen} differs from single calls."
                )
                compared += actual.size
    expect(compared, f"{op.name}: no sample gave a stack to compare.")


def check_lanes(op: Op, draw: Draw) -> None:
    """Changing one slice along a lane leaves the other slices of the outputs as they were."""
    for sample in samples(op, draw) if op.batch else ():
        with calling(op, sample):
            before = _outputs(op, sample, {}) or []
            if op.batching.keeps_order:
                _expect_same(before[0].ravel(), sample.inputs[0].ravel(), "it does not keep its input's order.")
            if op.batching.lanes is None or not any(y.size for y in before):
                continue
            free = _free(op, sample)
            inputs = [spec_of(x) if k in free else x for k, x in enumerate(sample.inputs)]
            call = Call(op, inputs, op.read_attrs(sample.attrs), sample.output_count)
            for lane in op.batching.lanes(
                Site(op, call.inputs, call.outputs, call.attrs, data=sample.inputs.__getitem__)
            ):
                _expect_apart(op, sample, lane, before, draw)


def _expect_apart(op: Op, sample: Sample, lane: Lane, before: list[Array], draw: Draw) -> None:
    for k in _free(op, sample):
        if (axis := lane.inputs[k] if k < len(lane.inputs) else None) is None or not (x := sample.inputs[k]).size:
            continue
        index, changed = draw.integer(0, x.shape[axis] - 1), x.copy()
        np.moveaxis(changed, axis, 0)[index] = np.moveaxis(_varied(x, draw), axis, 0)[index]
        for old, new, along in zip(before, _outputs(op, sample, {k: changed}) or (), lane.outputs, strict=False):
            if along is not None and old.shape[along] == x.shape[axis]:
                failure = f"the slices of input {k} along axis {axis} are not independent."
                _expect_same(np.delete(new, index, along), np.delete(old, index, along), failure)
