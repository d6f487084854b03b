"""The checks that every op gets from its declaration. The tests run them on the library, `opserve check` on any op."""

import itertools
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

from ops.core.errors import KernelError, OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, named_ports
from ops.core.seeds import Seed
from ops.core.spec import spec_of
from ops.formula.compiling import compiling
from ops.graph.program import REUSED_BYTES
from ops.inprocess import Function
from ops.runtime.budget import Budget
from ops.testing.batching import check_batch, check_lanes
from ops.testing.derivatives import check_gradient, check_hessian, check_stacked, check_tangents, compare_gradients
from ops.testing.expecting import ROUNDS, calling, differentiable, expect, expect_close, samples
from ops.testing.memory import awkward, guarded
from ops.testing.sampling import emptied, example_of, function_of, large_of, retyped, sample_of
from opserve.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, NAMES, Array, DType, cast


def _results(op: Op, sample: Sample) -> list[Array]:
    """The outputs and any gradients."""
    function = function_of(op, sample)
    if not differentiable(op, sample):
        return list(function.run(sample.inputs).values())
    result = function.gradient(sample.inputs)
    return [*result.outputs.values(), *result.gradients.values()]


def _dtypes(op: Op) -> list[DType]:
    return [dtype for dtype in NAMES if any(dtype in port.dtypes for port in op.inputs)] or [FLOAT64]


def check_example(op: Op, draw: Draw) -> None:
    """The example runs."""
    example = example_of(op)
    with calling(op, example):
        expect(_results(op, example), "it gives no output.")


def check_plan(op: Op, draw: Draw) -> None:
    """In every dtype, the plan made without data equals what runs, and the inputs are untouched."""
    dtypes = _dtypes(op)
    for dtype in dtypes * max(2, ROUNDS // len(dtypes)):
        sample = sample_of(op, draw, dtype)
        before = [None if x is None else x.tobytes() for x in sample.inputs]
        ports = named_ports(op.inputs, len(sample.inputs))
        specs = [
            x if x is None or port.decides_shape else spec_of(x)
            for (_, port), x in zip(ports, sample.inputs, strict=True)
        ]
        with calling(op, sample):
            try:
                planned = function_of(op, sample).plan(specs, differentiate=bool(differentiable(op, sample))).results
                results = _results(op, sample)
            except OpError as error:
                # Rounding a sample of floats to another dtype can make it invalid, as a divisor of 0.
                if dtype == FLOAT64 or isinstance(error, KernelError):
                    raise
                continue
            expect(planned == tuple(map(spec_of, results)), "the plan differs from the result.")
            expect(before == [None if x is None else x.tobytes() for x in sample.inputs], "it changed an input.")


def check_precision(op: Op, draw: Draw) -> None:
    """float32 and half precision agree with float64 on the same inputs."""
    for dtype in (FLOAT32, *sorted(HALVES, key=NAMES.__getitem__)) * 3:
        narrow = sample_of(op, draw, dtype)
        ports = named_ports(op.inputs, len(narrow.inputs))
        if not any(
            x is not None and x.dtype == dtype and not ports[k][1].decides_shape for k, x in enumerate(narrow.inputs)
        ):
            continue
        with calling(op, narrow):
            wide = function_of(op, narrow).run(retyped(op, narrow, FLOAT64).inputs)
            for name, result in function_of(op, narrow).run(narrow.inputs).items():
                with np.errstate(all="ignore"):
                    expected = cast(wide[name], result.dtype)
                expect_close(result, expected, 1e-4 if dtype == FLOAT32 else 1e-2, f"{name} differs from float64.")


def _strided(array: Array | None, draw: Draw) -> Array | None:
    """The same values, read-only, in another layout."""
    if array is None or array.ndim == 0:
        return array
    order = draw.rng.permutation(array.ndim)
    moved = array.transpose(order)
    step = draw.choice(1, 2, -1)
    holder = np.zeros((*moved.shape[:-1], moved.shape[-1] * abs(step)), array.dtype)[..., ::step]
    holder[...] = moved
    holder.flags.writeable = False
    return holder.transpose(np.argsort(order))


def check_layout(op: Op, draw: Draw) -> None:
    """Inputs that are not contiguous give the same result."""
    for sample in samples(op, draw):
        strided = sample.with_inputs([_strided(x, draw) for x in sample.inputs])
        with calling(op, sample):
            for actual, expected in zip(_results(op, strided), _results(op, sample), strict=True):
                expect(np.allclose(actual, expected, 1e-6, 1e-9, equal_nan=True), "strided inputs change the result.")


def check_inplace(op: Op, draw: Draw) -> None:
    """Each in-place pair gives the same result."""
    example = example_of(op)
    for position, _ in op.inplace if op.elementwise else ():
        inputs = [x if x is None or x.ndim == 0 else np.resize(x, REUSED_BYTES + 7) for x in example.inputs]
        function = function_of(op, example)
        with calling(op, example):
            (expected,) = function.run(inputs).values()
            for index, x in enumerate(inputs):
                if x is not None and index != position:
                    x.flags.writeable = False
            (actual,) = function.run(inputs, overwrite=True).values()
            expect(actual.tobytes() == expected.tobytes(), f"overwriting input {position} changes the result.")


def check_empty(op: Op, draw: Draw) -> None:
    """A call with an empty axis is refused in our words, or it runs in every dtype and has the right gradient."""
    dtypes = itertools.cycle(_dtypes(op))
    for sample in (empty for valid in samples(op, draw, 3 if op.elementwise else ROUNDS) for empty in emptied(valid)):
        with calling(op, sample):
            try:
                function_of(op, sample).run(sample.inputs)
            except KernelError:
                raise
            except OpError:
                continue
            compare_gradients(op, sample, draw)
        _expect_no_failure(op, retyped(op, sample, next(dtypes)))


def spoiled(op: Op, sample: Sample, draw: Draw) -> Sample:
    """The sample with one input or attribute changed, most often into something invalid."""
    inputs, attrs = list(sample.inputs), dict(sample.attrs)
    wild = draw.choice(0, -1, 1, 2, 7, -7, 99, -99, 2**31, 2**63 - 1, -(2**63))
    target = draw.choice(*range(len(inputs)), *op.attrs)
    if isinstance(target, str):
        usual = attrs.get(target) if op.attrs[target].kind == "ints" else None
        listed = list(usual or [1] * draw.integer(1, 4))
        attrs[target] = {
            "ints": draw.choice([], listed[1:], [*listed, 1], [wild, *listed[1:]], [*listed[1:], wild]),
            "float": draw.choice(float(wild), np.nan, np.inf, 1e300),
            "string": draw.choice("", "?", "ab,b->c", "...->", "aa"),
        }.get(op.attrs[target].kind, wild)
    elif (x := inputs[target]) is None or draw.flag():
        shape = list(x.shape) if x is not None else []
        if shape and draw.flag():
            shape[draw.axis(len(shape))] = draw.integer(0, 6)
        else:
            shape = draw.choice(shape[1:], [*shape, 1], [2, *shape], [], [0])
        dtype = named_ports(op.inputs, len(inputs))[target][1].default_dtype(False) if x is None else x.dtype
        inputs[target] = np.resize(x, shape) if x is not None and x.size else np.ones(shape, dtype)
    elif x.size and x.dtype != BOOL:
        inputs[target] = changed = x.copy()
        extreme = draw.choice(float(wild), np.nan, np.inf) if x.dtype in FLOATS else wild
        changed.flat[draw.integer(0, x.size - 1)] = np.array(extreme).astype(x.dtype)
    return Sample(*inputs, output_count=sample.output_count, **attrs)


def check_bad_calls(op: Op, draw: Draw) -> None:
    """A spoiled call runs or is refused in our words. It never fails inside NumPy."""
    for valid in samples(op, draw, 4 * ROUNDS) if op.inputs or op.attrs else ():
        _expect_no_failure(op, spoiled(op, valid, draw))


def _expect_no_failure(op: Op, sample: Sample) -> None:
    with calling(op, sample):
        try:
            function = Function(function_of(op, sample).graph, Budget(max_memory=1 << 26, max_work=10**9))
            function.run(sample.inputs)
            if differentiable(op, sample):
                function.gradient(sample.inputs)
        except KernelError:
            raise
        except OpError:
            pass


def _awkward_calls(op: Op, draw: Draw) -> Iterator[Sample]:
    """Special values between guard pages. An elementwise op gets a tail of every length, and strides."""
    dtypes = _dtypes(op)
    others = [dtype for dtype in dtypes if dtype != FLOAT32]
    for dtype in dict.fromkeys([FLOAT32 if FLOAT32 in dtypes else dtypes[0], draw.choice(*others or dtypes)]):
        if not op.elementwise:
            for sample in (sample_of(op, draw, dtype) for _ in range(2)):
                ports = [port for _, port in named_ports(op.inputs, len(sample.inputs))]
                pairs = list(zip(ports, sample.inputs, strict=True))
                spoilt = [
                    x if x is None or x.dtype not in FLOATS or port.decides_shape else awkward(x.shape, x.dtype, draw)
                    for port, x in pairs
                ]
                for inputs in (sample.inputs, spoilt):
                    yield sample.with_inputs([x if x is None else guarded(x, draw) for x in inputs])
            continue
        sample = retyped(op, example_of(op), dtype)
        tails = range(64, 128) if dtype == FLOAT32 else (3, 64 + draw.integer(1, 63))
        for length, step in [*((length, 1) for length in (*tails, 4099)), (83, draw.choice(2, 3, -1))]:
            shapes = [None if x is None else (length,) * min(x.ndim, 1) for x in sample.inputs]
            yield sample.with_inputs(
                [
                    x if shape is None else guarded(awkward(shape, x.dtype, draw), draw, step)
                    for x, shape in zip(sample.inputs, shapes, strict=True)
                ]
            )


def check_compiled(op: Op, draw: Draw) -> None:
    """Compiled loops give the same bits as NumPy, and touch nothing outside their arrays."""
    compared = 0
    for sample in _awkward_calls(op, draw):
        with calling(op, sample):
            try:
                with compiling("never"):
                    expected = _results(op, sample)
            except KernelError:
                raise
            except OpError:
                continue
            with compiling("at once"):
                actual = _results(op, sample)
            expect([x.tobytes() for x in actual] == [x.tobytes() for x in expected], "compiling changes the result.")
            compared += 1
    expect(compared, f"{op.name} refused every call, so nothing was compared.")


@compiling("at once")
def check_replay(op: Op, draw: Draw) -> None:
    """A run that was recorded on some numbers gives the same bits as a plain run on others."""
    for sample in (sample_of(op, draw, FLOAT32) for _ in range(1 if op.is_formula else 3)):
        ports = [port for _, port in named_ports(op.inputs, len(sample.inputs))]
        given = [(port, x) for port, x in zip(ports, sample.inputs, strict=True) if x is not None]
        first = [np.array(x, order="C") for _, x in given]
        second = [
            awkward(x.shape, x.dtype, draw) if x.dtype in FLOATS and not port.decides_shape else x.copy()
            for port, x in given
        ]
        with calling(op, sample), np.errstate(all="ignore"):
            plan = function_of(op, sample).plan(sample.inputs, bool(differentiable(op, sample)))
            key = [Seed(0).key()] if plan.draws else []
            recorder, copies, results = plan.program.recorded([*first, *key])
            try:
                expected = plan.program.run([*second, *key])
            except OpError:  # It refuses special values.
                second, expected = first, results
            if tape := recorder.tape(copies, results):
                actual = tape.play([*second, *key], on_rubbish=True) or []
                expect([x.tobytes() for x in actual] == [x.tobytes() for x in expected], "a replay changes the result.")


@compiling("never")
def check_memory(op: Op, draw: Draw) -> None:
    """A large call and its gradient stay within the memory that their plans claim."""
    if (sample := large_of(op, draw)) is None:
        return
    with calling(op, sample):
        function = function_of(op, sample)
        for differentiate in {False, bool(differentiable(op, sample))}:
            plan = function.plan(sample.inputs, differentiate)
            tracemalloc.start()
            try:
                plan.run([x for x in sample.inputs if x is not None])
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            expect(peak <= plan.memory + (1 << 20), f"it took {peak:,} bytes, but its plan claims {plan.memory:,}.")


CHECKS: dict[str, Callable[[Op, Draw], None]] = {
    "example": check_example,
    "plan": check_plan,
    "precision": check_precision,
    "layout": check_layout,
    "inplace": check_inplace,
    "gradient": check_gradient,
    "tangents": check_tangents,
    "hessian": check_hessian,
    "stacked": check_stacked,
    "batch": check_batch,
    "lanes": check_lanes,
    "empty": check_empty,
    "bad_calls": check_bad_calls,
    "compiled": check_compiled,
    "replay": check_replay,
    "memory": check_memory,
}
