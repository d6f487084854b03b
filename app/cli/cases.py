"""`opserve cases`: seeded calls with their values and gradients, for other projects to test against."""

import contextlib
import sys
import zlib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from app.cli.failure import MISUSED, CommandError
from app.cli.results import named_tensor
from app.cli.terminal import with_progress
from app.examples.values import json_value
from ops.core.errors import KernelError, OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, named_ports
from ops.inprocess import Result
from ops.testing.biting import KINDS, Kind, candidates
from ops.testing.sampling import function_of, sample_of
from ops.testing.tolerances import nudged, tolerance
from opserve import __version__
from opserve.dtypes import FLOATS, Array, DType, cast, parse_dtype
from opserve.packing import pack_json

_NUDGES = 4


def write_cases(
    ops: list[Op], count: int, dtype_name: str, seed: int, order: int, as_lists: bool, save: Path | None
) -> None:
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
                case = _valid_case(op, KINDS[index % len(KINDS)], draw, dtype, order)
                file.writelines([*pack_json(header | case, as_lists), b"\n"])
        file.flush()


def _valid_case(op: Op, kind: Kind, draw: Draw, dtype: DType, order: int) -> dict[str, Any]:
    """An ordinary one, if the op has none of this kind. Rounding to the dtype can spoil even that, as a divisor's."""
    own_seed = draw.integer(0, 2**62)  # So that the order changes nothing that is drawn later.
    kinds: tuple[Kind, ...] = (kind, "ordinary")
    for tried in kinds:
        for sample in candidates(op, tried, draw, dtype):
            try:
                return {"kind": tried} | _case(op, sample, tried, Draw(own_seed), order)
            except KernelError:
                raise
            except OpError:
                continue
    return {"kind": "ordinary"} | _case(op, sample_of(op, draw), "ordinary", Draw(own_seed), order)


def _case(op: Op, sample: Sample, kind: Kind, draw: Draw, order: int) -> dict[str, Any]:
    function, ports = function_of(op, sample), named_ports(op.inputs, len(sample.inputs))
    inputs = {name: x for (name, _), x in zip(ports, sample.inputs, strict=True) if x is not None}
    outputs = function.run(inputs)
    wrt = [name for name, port in ports if name in inputs and inputs[name].dtype in FLOATS and op.differentiable(port)]
    upstream = {name: cast(draw.floats(y.shape), y.dtype) for name, y in outputs.items() if wrt and y.dtype in FLOATS}
    tangents = {
        name: cast(draw.floats(inputs[name].shape), inputs[name].dtype) for name in wrt if upstream and order > 1
    }

    def results(at: dict[str, Array], weights: dict[str, Array], along: dict[str, Array]) -> Result:
        if not weights:
            return Result(function.run(at), {}, {}, {}, {})
        return function.gradient(at, weights, wrt, tangents=along)

    def arrays(result: Result) -> list[Array]:
        return [array for field in result for array in field.values()]

    def moved(group: dict[str, Array], kept: Container[str] = ()) -> dict[str, Array]:
        return {name: x if name in kept else nudged(x, draw) for name, x in group.items()}

    exact = results(inputs, upstream, tangents)
    # These kinds are exact numbers, and a nudge would take them off a kink.
    fixed = [name for name, port in ports if kind in ("kinks", "special") or not op.differentiable(port)]
    others = [arrays(results(moved(inputs, fixed), moved(upstream), moved(tangents))) for _ in range(_NUDGES)]
    case = {
        "attrs": {name: json_value(value) for name, value in op.read_attrs(sample.attrs).items()},
        "num_outputs": len(outputs),
        "inputs": _in_order([name for name, _ in ports], inputs),
        "outputs": _in_order(outputs, outputs),
        "output_grads": _in_order(outputs, upstream),
        "gradients": _in_order(exact.gradients, exact.gradients),
    }
    if order > 1:
        case |= {
            "tangents": _in_order([name for name, _ in ports], tangents),
            "output_tangents": _in_order(exact.tangents, exact.tangents),
            "gradient_tangents": _in_order(exact.gradient_tangents, exact.gradient_tangents),
        }
    return case | {"tolerance": tolerance(arrays(exact), others, op.elementwise)}


def _in_order(names: Iterable[str], arrays: dict[str, Array]) -> list[dict[str, Any] | None]:
    return [named_tensor(name, arrays[name]) if name in arrays else None for name in names]
