"""One run's comparisons, as a table and a chart."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    section: str
    work: str
    cores: int
    unit: str
    """More is better for "req/s", and less for anything else."""
    ours: float
    peer: str = ""
    theirs: float | None = None
    ceiling: float | None = None

    @property
    def ratio(self) -> float | None:
        """Above 1 where opserve is better."""
        if self.theirs is None:
            return None
        return self.ours / self.theirs if self.unit == "req/s" else self.theirs / self.ours


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(result: Result) -> str:
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}×"
    cells = [result.work, result.cores, result.unit, _figure(result.ours), result.peer, _figure(result.theirs), ratio]
    return f"| {' | '.join(map(str, cells))} | {_figure(result.ceiling)} |"


def table(results: Sequence[Result]) -> str:
    lines = []
    for section in dict.fromkeys(result.section for result in results):
        lines += [f"## {section}", "", "| work | cores | unit | opserve | peer | peer's | ratio | echo |"]
        lines += ["| --- | --: | --- | --: | --- | --: | --: | --: |"]
        lines += [*(row(result) for result in results if result.section == section), ""]
    return "\n".join(lines)


def chart(results: Sequence[Result], path: Path) -> None:
    """Every ratio as a dot, one line for each section and peer."""
    from matplotlib.figure import Figure

    def line(result: Result) -> str:
        return f"{result.section} · {result.peer}"

    compared = [result for result in results if result.ratio]
    lines = list(dict.fromkeys(map(line, compared)))
    figure = Figure((9, 1.2 + 0.32 * len(lines)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for cores, group in itertools.groupby(
        sorted(compared, key=lambda result: result.cores), lambda result: result.cores
    ):
        dots = [(result.ratio, lines.index(line(result)) + 0.25 * (cores - 1.5)) for result in group]
        axes.scatter(*zip(*dots, strict=True), s=22, alpha=0.7, label=f"{cores} core{'s' * (cores > 1)}")
    axes.axvline(1, color="black", linewidth=0.8)
    ticks = [0.25, 0.5, 1, 2, 3, 5, 10, 20]
    axes.set(xscale="log", xlabel="opserve against the peer (to the right of 1× is better)")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(lines)), lines)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(path)
