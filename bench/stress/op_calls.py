"""Valid and spoiled calls of one op over HTTP, each held against the same call made in process."""

import tracemalloc
from typing import Any, NamedTuple

import httpx
import hypothesis
import msgspec
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from app.settings import MIB
from bench.stress.traffic import Tally, arrays_in
from ops.core.errors import KernelError, OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op
from ops.core.seeds import Seed
from ops.graph.plan import get_plan
from ops.graph.wanted import Key, Wanted
from ops.runtime.budget import Budget
from ops.testing.checks import spoiled
from ops.testing.sampling import function_of, sample_of
from opserve.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS, NAMES, Array
from tests.calling import MSGPACK, tensor

LIMITS = {"max_memory": 64 * MIB, "max_work": 10**9, "max_seconds": 20}

_WHOLE = (
    st.integers(-9, 9) | st.sampled_from([1000, 100_000, 2**31, 2**40, -(2**40)]) | st.integers(-(2**63), 2**63 - 1)
)
_ATTRIBUTES: dict[str, st.SearchStrategy[Any]] = {
    "int": _WHOLE,
    "strings": st.lists(st.sampled_from(["Tanh", "Relu", "", "?"]), max_size=6),
    "ints": st.lists(_WHOLE, max_size=6),
    "float": st.floats(),
    "floats": st.lists(st.floats(), max_size=6),
    "bool": st.booleans(),
    "string": st.text("abAB,.-> ", max_size=12),
    "dtype": st.sampled_from([*NAMES]),
}
# Shapes of high rank, and shapes that hold nothing though an axis is vast.
_SHAPES = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4) | st.sampled_from(
    [(1,) * 31, (1,) * 32, (0, 2**40), (2**40, 0), (1, 0, 2**40), (2**20, 0, 2**20, 1), (0, 1, 2**20, 2**20), (3000,)]
)


@st.composite
def _calls(draw: st.DrawFn, op: Op) -> Sample:
    source = Draw(draw(st.integers(0, 2**32)))
    dtypes = [dtype for dtype in NAMES if any(dtype in port.dtypes for port in op.inputs)] or [FLOAT64]
    sample = sample_of(op, source, draw(st.sampled_from(dtypes)))
    for _ in range(draw(st.integers(0, 2)) if op.inputs or op.attrs else 0):
        with np.errstate(all="ignore"):
            sample = spoiled(op, sample, source)
    inputs, attrs = list(sample.inputs), dict(sample.attrs)
    for name, attribute in op.attrs.items():
        if attribute.kind in _ATTRIBUTES and source.integer(0, 2 * len(op.attrs)) == 0:
            attrs[name] = draw(st.sampled_from(attribute.choices) if attribute.choices else _ATTRIBUTES[attribute.kind])
        elif attribute.kind == "tensor" and isinstance(attrs.get(name), int | float):
            attrs[name] = np.array(attrs[name], FLOAT64)  # On the wire a bare number is a tensor.
    odd_shape = draw(_SHAPES)
    for index, x in enumerate(inputs):
        change = source.integer(0, 7)
        if x is not None and change == 0:
            inputs[index] = np.ones(odd_shape, x.dtype)
        elif x is not None and change == 1 and 0 < x.size < 200 and x.dtype != BFLOAT16:
            inputs[index] = draw(arrays.arrays(x.dtype, x.shape, elements=_WHOLE if x.dtype == np.int64 else None))
    return Sample(*inputs, output_count=sample.output_count, **attrs)


def _written(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tensor(value)
    return value.name if isinstance(value, np.dtype) else value.item()


class _Question(NamedTuple):
    fields: dict[str, Any]
    differentiate: bool = True
    moves: bool = False
    """Whether the first float input has a tangent."""

    def tangents(self, sample: Sample) -> dict[Key, Array]:
        floats = [(k, x) for k, x in enumerate(sample.inputs) if x is not None and x.dtype in FLOATS and x.ndim < 32]
        return {k: np.stack([x, x]) if "stacked" in self.fields else x for k, x in floats[: self.moves]}


_QUESTIONS = [
    *[_Question({}, differentiate) for differentiate in (False, True)] * 3,
    *[_Question(fields, differentiate, True) for fields in ({}, {"stacked": True}) for differentiate in (False, True)],
    *[
        _Question(fields | {"per_sample": per_sample})
        for fields in ({"jacobian": True}, {"hessian": "full"}, {"hessian": "diagonal"}, {"hessian": "trace"})
        for per_sample in (False, True)
    ],
]
_SEED = 7


def _in_process(op: Op, sample: Sample, question: _Question) -> list[Array] | OpError:
    budget = Budget(LIMITS["max_memory"], LIMITS["max_work"])
    wanted, tangents = Wanted(differentiate=question.differentiate, **question.fields), question.tangents(sample)
    try:
        graph, given = function_of(op, sample).graph, [x for x in sample.inputs if x is not None]
        plan = get_plan(graph, wanted, dict(zip(graph.inputs, given, strict=True)), {}, budget, tangents, Seed(_SEED))
        budget.check(plan.memory, plan.work)
        given += tangents.values()
        if plan.work < 10**6:
            return plan.run(given, seed=Seed(_SEED))
        tracemalloc.start()
        try:
            results, peak = plan.run(given, seed=Seed(_SEED)), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    except KernelError:
        raise
    except OpError as error:
        return error
    assert peak <= plan.memory + 16 * MIB, f"it took {peak:,} bytes, but its plan claims {plan.memory:,}"
    return results


@np.errstate(all="ignore")
def _same(actual: Array, expected: Array) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if actual.tobytes() == expected.tobytes():
        return True
    tolerance = 1e-5 if actual.dtype in (FLOAT32, FLOAT64) else 1e-2
    wide = actual.astype(FLOAT64), expected.astype(FLOAT64)
    return actual.dtype in FLOATS and np.allclose(*wide, tolerance, tolerance, equal_nan=True)


def try_op(client: httpx.Client, op: Op, examples: int, seed: int) -> Tally:
    tally = Tally()

    @hypothesis.seed(f"{op.name} {seed}")
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_calls(op), st.sampled_from(_QUESTIONS))
    def agrees(sample: Sample, question: _Question) -> None:
        message = {"inputs": sample.inputs, "attrs": sample.attrs, "num_outputs": sample.output_count}
        message |= {**question.fields, "seed": _SEED}
        if tangents := question.tangents(sample):
            message["tangents"] = [tangents.get(k) for k in range(len(sample.inputs))]
        path = f"/v1/ops/{op.name}{'/gradient' * question.differentiate}"
        try:
            reply = client.post(path, content=msgspec.msgpack.encode(message, enc_hook=_written), headers=MSGPACK)
            tally.statuses[reply.status_code] += 1
            assert b"time_limit" not in reply.content, "its plan allowed work that ran into the deadline"
            expected = _in_process(op, sample, question)
            if reply.status_code == 200:
                assert isinstance(expected, list), f"only the service answered: {expected}"
                actual = arrays_in(reply.content)
                assert len(actual) == len(expected) and all(map(_same, actual, expected)), "the results differ"
            else:
                # The service also counts the reply's memory, so it may refuse what the library runs.
                assert reply.status_code == 413 or (reply.status_code == 422 and isinstance(expected, OpError)), (
                    reply.text
                )
        except Exception as error:
            small = [x.tolist() for x in sample.inputs if x is not None and 0 < x.size <= 8]
            tally.faults[:] = [f"{path}{sample}, {question}, with {small}: {error!r}, from {error.__cause__!r}"]

    agrees()
    return tally
