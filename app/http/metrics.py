"""Prometheus metrics. Each worker counts in its own rows of one shared table, and any worker can add them up."""

import bisect
import mmap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from app.engine.jobs import VERBS

if TYPE_CHECKING:
    from prometheus_client import Metric

OTHER = ("other", "other")
"""The label of every request that reaches no op, graph or model, so that callers cannot make up labels."""

_STATUSES = (200, 400, 401, 403, 404, 405, 413, 415, 422, 499, 500, 503)
_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
_POOLS = ("bodies", "work")
_STATUS_COLUMN = {status: column for column, status in enumerate(_STATUSES)}
_FIRST_BUCKET = len(_STATUSES)
_SECONDS, _RECEIVED, _SENT, _COLUMNS = (_FIRST_BUCKET + len(_BUCKETS) + 1 + offset for offset in range(4))


class Metrics:
    """Made before the workers fork. A worker that replaces another takes over its slot, so counters never fall."""

    def __init__(self, targets: Sequence[str], workers: int) -> None:
        self._labels = [OTHER, *((target, verb) for target in targets for verb in VERBS)]
        self._offsets = {label: row * _COLUMNS for row, label in enumerate(self._labels)}
        self._gauges = len(self._labels) * _COLUMNS
        width = self._gauges + len(_POOLS) + 1  # The last column counts active connections.
        self._table = np.frombuffer(mmap.mmap(-1, 8 * workers * width)).reshape(workers, width)
        self.take_slot(0)

    def take_slot(self, slot: int) -> None:
        self._table[slot, self._gauges :] = 0
        self._own = self._table[slot].data.cast("B").cast("d")

    def count(self, label: tuple[str, str], status: int, seconds: float, received: int, sent: int) -> None:
        own, row = self._own, self._offsets.get(label, 0)
        own[row + _STATUS_COLUMN.get(status, status >= 400)] += 1
        own[row + _FIRST_BUCKET + bisect.bisect_left(_BUCKETS, seconds)] += 1
        own[row + _SECONDS] += seconds
        own[row + _RECEIVED] += received
        own[row + _SENT] += sent

    def set_in_flight(self, pool: str, used: int) -> None:
        self._own[self._gauges + _POOLS.index(pool)] = used

    def compare_connections(self, active: int) -> int:
        """Record this worker's active connections. Returns how many more it has than the worker with the fewest."""
        self._own[-1] = active
        return active - int(self._table[:, -1].min())

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        names = ["target", "verb"]
        requests = CounterMetricFamily("opserve_requests", "Requests answered.", labels=[*names, "status"])
        errors = CounterMetricFamily("opserve_errors", "Requests answered with a status of 400 or more.", labels=names)
        latency = HistogramMetricFamily("opserve_request_duration_seconds", "Time from headers to reply.", labels=names)
        received = CounterMetricFamily("opserve_received_bytes", "Bytes of request bodies.", labels=names)
        sent = CounterMetricFamily("opserve_sent_bytes", "Bytes of reply bodies.", labels=names)
        in_flight = GaugeMetricFamily("opserve_in_flight_bytes", "Memory lent to requests.", labels=["pool"])
        totals = self._table.sum(axis=0)
        for label, row in zip(self._labels, totals[: self._gauges].reshape(-1, _COLUMNS), strict=True):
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
        for pool, used in zip(_POOLS, totals[self._gauges : -1], strict=True):
            in_flight.add_metric([pool], used)
        connections = GaugeMetricFamily("opserve_active_connections", "Connections in use just now.", totals[-1])
        yield from (requests, errors, latency, received, sent, in_flight, connections)
