"""Prometheus metrics. Each worker counts in its own row of one shared table, and any worker can add them up."""

import bisect
import itertools
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from app.engine.jobs import VERBS
from ops.graph.model import Model
from opserve.dtypes import Array

if TYPE_CHECKING:
    from prometheus_client import Metric

OTHER = ("other", "other")
"""The label of every request that reaches no op, graph or model, so that callers cannot make up labels."""
GENERATIONS = 4
"""How many sets of workers may be alive at once: the current one, and those that finish requests after reloads."""

_LATER_TARGETS = 1024
_OUTCOMES = ("ok", "failed")
_STATUSES = (200, 400, 401, 403, 404, 405, 413, 415, 422, 499, 500, 503)
_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
_POOLS = ("bodies", "work")
# A row holds a gauge for each pool, these four, and then the columns of each label.
_CONNECTIONS, _TAKEN, _BATCHES, _BATCHED, _FIRST_LABEL = (len(_POOLS) + offset for offset in range(5))
_STATUS_COLUMN = {status: column for column, status in enumerate(_STATUSES)}
_FIRST_BUCKET = len(_STATUSES)
_SECONDS, _RECEIVED, _SENT, _COLUMNS = (_FIRST_BUCKET + len(_BUCKETS) + 1 + offset for offset in range(4))


class Metrics:
    """Made once, before the workers fork. A worker that replaces another takes over a row, so counters never fall."""

    def __init__(self, targets: Sequence[str], workers: int) -> None:
        self._workers = workers
        self._most_labels = 1 + (len(targets) + _LATER_TARGETS) * len(VERBS)
        self._offsets = {OTHER: _FIRST_LABEL}
        self._models: list[tuple[str, str, str]] = []
        self._add_targets(targets)
        # Pages that are never touched take no memory.
        self._table = _shared(GENERATIONS * workers, _FIRST_LABEL + self._most_labels * _COLUMNS)
        # The supervisor writes these, since a reload that fails starts no workers that could be told of it.
        (self._reloads,) = _shared(1, len(_OUTCOMES) + 1)
        (self._stale,) = _shared(1, self._most_labels)
        self.take_row(0)

    def _add_targets(self, targets: Iterable[str]) -> None:
        for label in itertools.product(targets, VERBS):
            if len(self._offsets) < self._most_labels:
                self._offsets.setdefault(label, _FIRST_LABEL + len(self._offsets) * _COLUMNS)

    def set_models(self, models: Mapping[str, Model]) -> None:
        """For the workers that are forked from now on."""
        self._add_targets(f"model:{name}" for name in models)
        served = [each for model in models.values() for each in (model, *model.older)]
        self._models = [(each.name, each.version, each.revision) for each in served]

    def count_reload(self, failed: bool, broken: Collection[str]) -> None:
        """`broken` names every model whose files cannot be loaded just now."""
        stale = np.zeros_like(self._stale)
        stale[[self._place_of(name) for name in broken]] = 1
        stale[0] = 0
        self._stale[:] = stale
        self._reloads[-1] = len(broken)
        self._reloads[int(failed)] += 1

    def _place_of(self, model: str) -> int:
        return (self._offsets.get((f"model:{model}", VERBS[0]), _FIRST_LABEL) - _FIRST_LABEL) // _COLUMNS

    def take_row(self, row: int) -> None:
        """Each generation of workers has as many rows as there are workers, one after another."""
        self._table[row, _TAKEN] = 1
        self._own = self._table[row].data.cast("B").cast("d")
        self._generation = self._table[row - row % self._workers :][: self._workers]

    def clear_gauges(self, row: int) -> None:
        self._table[row, :_TAKEN] = 0

    def count(self, label: tuple[str, str], status: int, seconds: float, received: int, sent: int) -> None:
        own, row = self._own, self._offsets.get(label, _FIRST_LABEL)
        own[row + _STATUS_COLUMN.get(status, status >= 400)] += 1
        own[row + _FIRST_BUCKET + bisect.bisect_left(_BUCKETS, seconds)] += 1
        own[row + _SECONDS] += seconds
        own[row + _RECEIVED] += received
        own[row + _SENT] += sent

    def count_batch(self, requests: int) -> None:
        self._own[_BATCHES] += 1
        self._own[_BATCHED] += requests

    def set_in_flight(self, pool: str, used: int) -> None:
        self._own[_POOLS.index(pool)] = used

    def compare_connections(self, active: int) -> int:
        """Record this worker's active connections. Returns how many more it has than the worker with the fewest."""
        self._own[_CONNECTIONS] = active
        return active - int(self._generation[:, _CONNECTIONS].min())

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        names = ["target", "verb"]
        requests = CounterMetricFamily("opserve_requests", "Requests answered.", labels=[*names, "status"])
        errors = CounterMetricFamily("opserve_errors", "Requests answered with a status of 400 or more.", labels=names)
        latency = HistogramMetricFamily("opserve_request_duration_seconds", "Time from headers to reply.", labels=names)
        received = CounterMetricFamily("opserve_received_bytes", "Bytes of request bodies.", labels=names)
        sent = CounterMetricFamily("opserve_sent_bytes", "Bytes of reply bodies.", labels=names)
        in_flight = GaugeMetricFamily("opserve_in_flight_bytes", "Memory lent to requests.", labels=["pool"])
        width = _FIRST_LABEL + len(self._offsets) * _COLUMNS
        totals = self._table[self._table[:, _TAKEN] == 1, :width].sum(axis=0)
        for label, row in zip(self._offsets, totals[_FIRST_LABEL:].reshape(-1, _COLUMNS), strict=True):
            if not row.any():
                continue
            for status, count in zip(_STATUSES, row, strict=False):
                if count:
                    requests.add_metric([*label, str(status)], count)
            errors.add_metric(label, row[1:_FIRST_BUCKET].sum())
            buckets = zip([*map(str, _BUCKETS), "+Inf"], row[_FIRST_BUCKET:_SECONDS].cumsum(), strict=True)
            latency.add_metric(label, list(buckets), row[_SECONDS])
            received.add_metric(label, row[_RECEIVED])
            sent.add_metric(label, row[_SENT])
        for pool, used in zip(_POOLS, totals[:_CONNECTIONS], strict=True):
            in_flight.add_metric([pool], used)
        connections = GaugeMetricFamily(
            "opserve_active_connections", "Connections in use just now.", totals[_CONNECTIONS]
        )
        yield from (requests, errors, latency, received, sent, in_flight, connections, *self._collect_models())
        yield CounterMetricFamily("opserve_batches", "Batches that have run.", totals[_BATCHES])
        yield CounterMetricFamily("opserve_batched_requests", "Requests answered from a batch.", totals[_BATCHED])

    def _collect_models(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        info = GaugeMetricFamily("opserve_model_info", "What is served.", labels=["model", "version", "revision"])
        stale = GaugeMetricFamily("opserve_model_stale", "1 if its newer files cannot be loaded.", labels=["model"])
        reloads = CounterMetricFamily("opserve_reloads", "Reloads of the models.", labels=["outcome"])
        broken = GaugeMetricFamily("opserve_broken_models", "Models that cannot be loaded.", self._reloads[-1])
        for labels in self._models:
            info.add_metric(labels, 1)
        for name in dict.fromkeys(name for name, _, _ in self._models):
            stale.add_metric([name], self._stale[self._place_of(name)])
        for outcome, count in zip(_OUTCOMES, self._reloads, strict=False):
            reloads.add_metric([outcome], count)
        yield from (info, stale, reloads, broken)


def _shared(rows: int, columns: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, 8 * rows * columns)).reshape(rows, columns)
