"""`python -m bench [PART …]` times opserve beside its peers, and writes the tables and the chart to build/bench."""

import compileall
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.servers import CPUS, TUNED_ALLOCATOR

if sys.argv[1:2] != ["--prepared"]:
    # Every side of an in-process comparison gets the tuned allocator, and BLAS its own choice of kernels.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    os.execve(sys.executable, [sys.executable, "-m", "bench", "--prepared", *sys.argv[1:]], variables | TUNED_ALLOCATOR)

# The allocator has read these by now, and opserve's servers must run with their own defaults.
for variable in TUNED_ALLOCATOR:
    del os.environ[variable]

from bench import (  # noqa: E402
    batching,
    callers,
    chain,
    compilers,
    derivatives,
    features,
    models,
    results,
    scaling,
    sweep,
    throughput,
    weights,
)
from bench.results import Result  # noqa: E402

OUTPUT = Path("build/bench")
CORES = range(1, min(len(CPUS), 2) + 1)


def _in_process() -> Iterator[Result]:
    figures, work = chain.chain(), f"16 activations on {chain.ELEMENTS:,}, value and gradient"
    yield Result("Elementwise chain", work, 1, "ms", 1e3 * figures.ours, "PyTorch", 1e3 * figures.theirs)
    yield Result("Elementwise chain", work, 1, "ms", 1e3 * figures.ours, "jitted JAX", 1e3 * figures.jitted)
    yield Result(
        "Elementwise chain", "its peak memory", 1, "× in + out", figures.our_memory, "PyTorch", figures.their_memory
    )
    if len(CORES) > 1:
        one, two = chain.cores()
        yield Result("Two cores", f"Tanh {chain.ELEMENTS:,} in process", 2, "ms", 1e3 * two, "one core", 1e3 * one)


def _sweep() -> Iterator[Result]:
    rows, untwinned = sweep.sweep()
    (OUTPUT / "sweep.txt").write_text(report := sweep.report(rows, untwinned))
    print(*(line for line in report.splitlines() if line.startswith(("Geometric", "No twin"))), sep="\n")
    for row in rows:
        if row.problem:
            print(f"Not timed: {row.op} {row.verb}, {row.size}: {row.problem}")
        elif row.size == "large":
            section = "Elementwise ops" if row.elementwise else "Other ops"
            yield Result(section, f"{row.op} {row.verb}", 1, "ms", 1e3 * row.ours, "PyTorch", 1e3 * row.theirs)


def _on_each(measure: Callable[[int], Iterator[Result]]) -> Callable[[], Iterator[Result]]:
    return lambda: (result for cores in CORES for result in measure(cores))


PARTS = {
    "http": _on_each(throughput.measure),
    "batching": batching.measure,
    "client": _on_each(callers.python_client),
    "command": callers.command_line,
    "start": _on_each(callers.start),
    "memory": callers.request_memory,
    "weights": weights.measure,
    "models": _on_each(models.measure),
    "compilers": compilers.measure,
    "derivatives": derivatives.measure,
    "features": features.measure,
    "chain": _in_process,
    "scaling": scaling.measure,
    "sweep": _sweep,
}

if __name__ == "__main__":
    chosen = sys.argv[2:] or PARTS
    if unknown := set(chosen) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()!r}. The parts are {', '.join(PARTS)}.")
    for package in ("app", "ops", "opserve"):
        compileall.compile_dir(package, quiet=1)  # As installing does, so that no start pays for it.
    OUTPUT.mkdir(parents=True, exist_ok=True)
    measured = []
    for part in chosen:
        for result in PARTS[part]():
            measured.append(result)
            print(f"{result.section} {results.row(result)}", flush=True)
        (OUTPUT / "results.md").write_text(results.table(measured))
    results.chart(measured, OUTPUT / "chart.png")
    print(f"The tables and the chart are in {OUTPUT}.")
