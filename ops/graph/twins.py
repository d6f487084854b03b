"""Derivatives through quantization.

A quantized tensor has a twin: the same numbers as floats, which can carry a derivative. What is done to the integers is
done to the twin, and a cast to floats reads the twin. Whichever of the two no result needs is never computed.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ops.core.call import input_ports
from ops.core.declare import unlisted, unlisted_pointwise
from ops.core.errors import OpError
from ops.core.gradient import GO, Forward, Gradients
from ops.core.registry import find
from ops.core.schema import Op, named_ports
from ops.formula import Values
from ops.graph.graph import Origin
from ops.graph.marks import MARK
from opserve.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS, Array

if TYPE_CHECKING:
    from ops.graph.trace import Step, Trace


def _paired(codes: Array, twin: Array) -> Array:
    return codes


def _first(value: Values, smooth: Values) -> Values:
    return value


def _nothing(twin: Array, *, reader: str) -> Array:
    return np.array(-0.0, FLOAT32)


def _refuse(call: Forward) -> Gradients:
    raise OpError("no_gradient", f"{call.attrs['reader']} reads quantized integers, and no derivative can pass it.")


PAIR = unlisted("Pair(codes: Q, twin) -> Y: Q", _paired, types={"Q": INTEGERS})
"""The integers, which from now on have this twin. It adds no step."""
_WITH_SLOPE_OF = unlisted_pointwise("WithSlopeOf(value, smooth) -> Y", _first, gradient=[None, GO(0)])
_BARRIER = unlisted("Barrier(twin) -> Y: float32", _nothing, shape=lambda twin: (), gradient=_refuse)


def add_with_twins(
    trace: "Trace",
    op: Op,
    inputs: Sequence[int | None],
    attrs: Mapping[str, Any],
    origin: Origin,
    output_count: int | None,
    outputs: tuple[int, ...],
) -> tuple[int, ...]:
    """`Trace.add` for `PAIR`, and for a call that reads an integer with a twin."""
    if op is PAIR:
        codes, twin = inputs
        assert codes is not None
        assert twin is not None
        trace.twins.setdefault(codes, twin)
        return (codes,)
    ports = input_ports(op, len(inputs))
    read = {k: x for k, x in enumerate(inputs) if x is not None and x in trace.twins and not ports[k].shape_only}
    if not read or op is MARK:
        results = trace.append(op, inputs, attrs, origin, output_count, outputs)
        if read:
            trace.twins[results[0]] = trace.marked(trace.twins[read[0]])
        return results
    results = trace.append(op, inputs, attrs, origin, output_count)
    if op is find("Cast"):
        results = (_cast(trace, read[0], results[0]),)
    elif len({ports[k].variable for k in read}) == 1 and FLOAT32 in (port := ports[min(read)]).dtypes:
        _repeat_in_floats(trace, trace.steps[trace.maker[results[0]]], port.variable)
    else:
        results = tuple([_barred(trace, y, read.values(), op, origin) for y in results])
    return tuple([trace.marked(x, own) for x, own in zip(results, outputs, strict=False)]) or results


def _cast(trace: "Trace", codes: int, result: int) -> int:
    twin, dtype = trace.twins[codes], trace.specs[result].dtype
    if dtype in FLOATS:
        return trace.cast(twin, dtype)
    if dtype in INTEGERS:
        _give_twin(trace, result, twin, is_exact=np.can_cast(trace.specs[codes].dtype, dtype))
    return result


def _give_twin(trace: "Trace", codes: int, smooth: int, is_exact: bool) -> None:
    """Integers may wrap or round where floats do not. Then the twin takes only its derivative from the floats."""
    if codes not in trace.twins:
        value = smooth if is_exact else trace.cast(codes, trace.specs[smooth].dtype)
        trace.twins[codes] = value if is_exact else trace.add(_WITH_SLOPE_OF, [value, smooth], {}, Origin())[0]


def _repeat_in_floats(trace: "Trace", step: "Step", variable: str) -> None:
    """The call again, with floats wherever it has this type variable. A comparison or an index gets no twin."""
    call = step.call
    kept = [port.variable == variable for _, port in named_ports(call.op.outputs, len(step.outputs))]
    if any(kept):
        floats = [
            trace.cast(x, FLOAT32) if x is not None and port.variable == variable else x
            for port, x in zip(input_ports(call.op, len(step.inputs)), step.inputs, strict=True)
        ]
        twins = trace.append(call.op, floats, call.attrs, step.origin, call.output_count)
        for codes, twin in itertools.compress(zip(step.outputs, twins, strict=True), kept):
            _give_twin(trace, codes, twin, is_exact=call.op.moves_data or call.op.breaks_ties)


def _barred(trace: "Trace", result: int, read: Iterable[int], op: Op, origin: Origin) -> int:
    """The result of an op that has no meaning for floats. A derivative that needs to pass it is refused."""
    if (dtype := trace.specs[result].dtype) == BOOL or result in trace.twins:
        return result
    floats = result if dtype in FLOATS else trace.cast(result, FLOAT32)
    for codes in read:
        (barrier,) = trace.add(_BARRIER, [trace.twins[codes]], {"reader": op.name}, origin)
        floats = trace.apply("Add", floats, trace.cast(barrier, trace.specs[floats].dtype))
    if dtype in FLOATS:
        return floats
    trace.twins[result] = floats
    return result
