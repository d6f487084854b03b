"""`opserve cases`: seeded calls with their values and gradients, for other projects to test against."""

import contextlib
import sys
import zlib
from pathlib import Path
from typing import Any

from app.cli.failure import MISUSED, CommandError
from app.cli.results import named_tensor
from app.cli.terminal import with_progress
from app.examples.values import json_value
from ops.core.errors import KernelError, OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, named_ports
from ops.testing.sampling import function_of, sample_of
from opserve import __version__
from opserve.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, Array, DType, cast, parse_dtype
from opserve.packing import pack_json

# Room for another implementation's order of summation, which matters more than its last digit.
TOLERANCES = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
_TRIES = 200


def write_cases(ops: list[Op], count: int, dtype_name: str, seed: int, as_lists: bool, save: Path | None) -> None:
    try:
        dtype = parse_dtype(dtype_name)
    except ValueError as error:
        raise CommandError(str(error), MISUSED) from None
    with save.open("wb") if save else contextlib.nullcontext(sys.stdout.buffer) as file:
        # Lines and a bar on one terminal would overwrite each other.
        for op in ops if file.isatty() else with_progress(ops):
            # Each op has a stream of its own, so its cases do not depend on which others are asked for.
            draw = Draw(seed << 32 | zlib.crc32(op.name.encode()))
            for index in range(count):
                header = {"version": __version__, "op": op.name, "seed": seed, "index": index}
                file.writelines([*pack_json(header | _valid_case(op, draw, dtype), as_lists), b"\n"])
        file.flush()


def _valid_case(op: Op, draw: Draw, dtype: DType) -> dict[str, Any]:
    """Rounding a sample to the dtype can spoil it, as when a divisor becomes 0."""
    for _ in range(_TRIES):
        try:
            return _case(op, sample_of(op, draw, dtype), draw)
        except KernelError:
            raise
        except OpError:
            continue
    return _case(op, sample_of(op, draw), draw)


def _case(op: Op, sample: Sample, draw: Draw) -> dict[str, Any]:
    function = function_of(op, sample)
    given = list(zip(named_ports(op.inputs, len(sample.inputs)), sample.inputs, strict=True))
    outputs = function.run(sample.inputs)
    wrt = [name for (name, port), x in given if x is not None and x.dtype in FLOATS and op.differentiable(port)]
    upstream = {name: cast(draw.floats(y.shape), y.dtype) for name, y in outputs.items() if wrt and y.dtype in FLOATS}
    gradients = function.gradient(sample.inputs, upstream, wrt).gradients if upstream else {}
    results = [*outputs.values(), *gradients.values()]
    return {
        "attrs": {name: json_value(value) for name, value in op.read_attrs(sample.attrs).items()},
        "num_outputs": len(outputs),
        "inputs": [None if x is None else named_tensor(name, x) for (name, _), x in given],
        "outputs": [named_tensor(*item) for item in outputs.items()],
        "output_grads": [named_tensor(name, upstream[name]) if name in upstream else None for name in outputs],
        "gradients": [named_tensor(*item) for item in gradients.items()],
        "tolerance": dict.fromkeys(("rtol", "atol"), _tolerance(results)),
    }


def _tolerance(results: list[Array]) -> float:
    return max(TOLERANCES.get(result.dtype, 0.0) for result in results)
