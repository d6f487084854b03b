"""Every forward op's value and gradient beside PyTorch, one thread each: `python -m bench.sweep [NAME or FAMILY …]`."""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.inprocess import best_times, threads
from bench.twins import all_twins
from ops.core.registry import all_ops, find
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, named_ports
from ops.testing.sampling import LARGE_SHAPE, example_of, function_of, large_of
from opserve.dtypes import BFLOAT16, FLOATS, Array

SECONDS = {"small": 0.004, "large": 0.05}
# Large calls beside each op's own, which take other paths.
OTHER_CALLS: dict[str, dict[str, Callable[[Draw], Sample]]] = {
    "Cast": {
        f"to {name}": lambda draw, name=name: Sample(draw.floats(LARGE_SHAPE).astype(np.float32), to=name)
        for name in ("float16", "bfloat16")
    },
    "Conv": {
        "depthwise": lambda draw: Sample(
            *[draw.floats(shape).astype(np.float32) for shape in ((1, 144, 56, 56), (144, 1, 3, 3), (144,))],
            group=144,
            pads=[1] * 4,
        )
    },
}
Pair = tuple[Callable[[], list[Array]], Callable[[], list[torch.Tensor]]]


class Row(NamedTuple):
    op: str
    elementwise: bool
    size: str
    """`small` or `large`."""
    verb: str
    """`value`, or `gradient` for the value and the gradient together."""
    ours: float = 0.0
    """In seconds, as is `theirs`."""
    theirs: float = 0.0
    problem: str = ""
    """Why the row has no times."""

    @property
    def speed(self) -> float:
        """Our speed as a multiple of PyTorch's."""
        return self.theirs / self.ours


def _tensor(x: Array) -> torch.Tensor:
    if x.dtype == BFLOAT16:
        return torch.from_numpy(x.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(x.copy())


def _pairs(op: Op, sample: Sample, twin: Callable[..., Any]) -> dict[str, Pair]:
    """Our call and PyTorch's, for each verb that the sample has. Views are copied out, as a reply needs them."""
    function, inputs = function_of(op, sample), sample.inputs
    ports = [port for _, port in named_ports(op.inputs, len(inputs))]
    wrt = [k for k, x in enumerate(inputs) if x is not None and x.dtype in FLOATS and op.differentiable(ports[k])]
    tensors = [None if x is None else torch.from_numpy(x.copy()) for x in inputs]
    leaves = [x.detach().requires_grad_() if x is not None and k in wrt else x for k, x in enumerate(tensors)]
    varied = [leaves[k] for k in wrt]
    outputs = function.run(inputs)
    draw = Draw(1)
    seeds = {k: draw.floats(y.shape).astype(y.dtype) for k, y in enumerate(outputs.values()) if y.dtype in FLOATS}
    their_seeds = {k: _tensor(seed) for k, seed in seeds.items()}

    def our_results(arrays: Sequence[Array]) -> list[Array]:
        return [np.asarray(x, order="C") for x in arrays] if op.view else list(arrays)

    def their_results(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [x.contiguous() for x in results] if op.view else list(results)

    def their_outputs(arguments: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor]:
        returned = twin(*arguments, **sample.attrs)
        return returned[: len(outputs)] if isinstance(returned, tuple | list) else [returned]

    def our_gradient() -> list[Array]:
        result = function.gradient(inputs, seeds, wrt)
        return our_results([*result.outputs.values(), *result.gradients.values()])

    def their_gradient() -> list[torch.Tensor]:
        results = their_outputs(leaves)
        flowing = [k for k in seeds if results[k].requires_grad]
        if not flowing:
            return their_results([*results, *map(torch.zeros_like, varied)])
        gradients = torch.autograd.grad(
            [results[k] for k in flowing], varied, [their_seeds[k] for k in flowing], materialize_grads=True
        )
        return their_results([*results, *gradients])

    pairs: dict[str, Pair] = {
        "value": (
            lambda: our_results(list(function.run(inputs).values())),
            lambda: their_results(their_outputs(tensors)),
        )
    }
    if wrt and seeds:
        pairs["gradient"] = (our_gradient, their_gradient)
    return pairs


def _check(ours: Sequence[Array], theirs: Sequence[torch.Tensor]) -> None:
    """A few elements may differ: the two round differently at kinks and near poles."""
    for index, (actual, tensor) in enumerate(zip(ours, theirs, strict=True)):
        expected = tensor.detach().double().numpy()
        if actual.shape != expected.shape:
            raise ValueError(f"result {index} has the shape {actual.shape} here and {expected.shape} in PyTorch")
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.abs(expected[np.isfinite(expected)])
        typical = finite.mean() if finite.size else 0
        differing = np.count_nonzero(~np.isclose(actual, expected, 1e-3, 1e-3 * typical, equal_nan=True))
        if differing > actual.size // 10_000:
            raise ValueError(f"result {index} differs from PyTorch's in {differing} of {actual.size} elements")


def _rows(op: Op, twin: Callable[..., Any]) -> list[Row]:
    rows = []
    calls = [(op.name, "small", example_of(op)), (op.name, "large", large_of(op, Draw(0)))]
    calls += [(f"{op.name} {how}", "large", call(Draw(0))) for how, call in OTHER_CALLS.get(op.name, {}).items()]
    for name, size, sample in calls:
        for verb, (ours, theirs) in _pairs(op, sample, twin).items() if sample else ():
            row = Row(name, op.elementwise, size, verb)
            try:
                _check(ours(), theirs())
            except Exception as error:
                rows.append(row._replace(problem=f"{type(error).__name__}: {error}".splitlines()[0][:160]))
            else:
                our_time, their_time = best_times([ours, theirs], SECONDS[size])
                rows.append(row._replace(ours=our_time, theirs=their_time))
    return rows


def sweep(names: Sequence[str] = ()) -> tuple[list[Row], list[str]]:
    """The rows of the ops and families named, or of all, worst first; and the ops that have no twin."""
    forward = [op for op in all_ops() if not op.is_gradient]
    families = {op.family for op in forward}
    named = {find(name) for name in names if name not in families}
    chosen = [op for op in forward if not names or op.family in names or op in named]
    twins = all_twins()
    with threads(1):
        rows = [row for op in chosen if op.name in twins for row in _rows(op, twins[op.name])]
    rows.sort(key=lambda row: 0 if row.problem else row.speed)
    return rows, [op.name for op in chosen if op.name not in twins]


def mean_speed(rows: Sequence[Row], size: str, elementwise: bool) -> float | None:
    """The geometric mean of our speed as a multiple of PyTorch's."""
    speeds = [row.speed for row in rows if (row.size, row.elementwise, row.problem) == (size, elementwise, "")]
    return statistics.geometric_mean(speeds) if speeds else None


def report(rows: Sequence[Row], untwinned: Sequence[str]) -> str:
    lines = []
    for size in SECONDS:
        lines.append(f"{size + ' inputs':<39}{'opserve µs':>12}{'PyTorch µs':>12}{'speed':>8}")
        for row in (row for row in rows if row.size == size):
            figures = row.problem or f"{row.ours * 1e6:12.1f}{row.theirs * 1e6:12.1f}{row.speed:7.2f}×"
            lines.append(f"{row.op:<30}{row.verb:<9}{figures}")
        for elementwise, kind in ((True, "elementwise"), (False, "other")):
            if mean := mean_speed(rows, size, elementwise):
                lines.append(f"Geometric mean, {kind} ops, {size}: {mean:.2f}× PyTorch's speed")
        lines.append("")
    if untwinned:
        lines.append(f"No twin: {', '.join(untwinned)}")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report(*sweep(sys.argv[1:])))
