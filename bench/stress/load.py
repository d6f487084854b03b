"""Many requests, large requests, and small ones among the large."""

import contextlib
import itertools
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import threadpoolctl

from app.settings import GIB, MIB, available_cpus
from bench import small_models
from bench.stress import traffic
from bench.stress.capped import Capped, capped
from bench.stress.outcome import Effort, Outcome
from bench.stress.traffic import Caller, Case, Tally
from tests.calling import client_of, metric
from tests.serving import wait_until

LATENCY_LIMIT = 0.1
GROWTH_LIMIT = 1.1


def _mixed_calls(port: int, count: int, seed: list[int]) -> Tally:
    rng, caller = np.random.default_rng(seed), Caller(port)
    for _ in range(count):
        caller.call(traffic.mixed(rng))
    return caller.finish()


@contextlib.contextmanager
def _with_models() -> Iterator[tuple[Capped, Path]]:
    with tempfile.TemporaryDirectory() as name:
        small_models.save(folder := Path(name))
        with capped(2 * GIB, models=folder, batch=True) as running:
            yield running, folder


def _growth(resident: list[int], effort: Effort) -> list[str]:
    """Of ten stages. The caches take the first few to fill, which a short run does not reach."""
    grew = not effort.short and max(resident[-2:]) > max(resident[3:5]) * GROWTH_LIMIT
    return [f"Memory grew after warm-up: {resident} MiB."] * grew


def soak(effort: Effort) -> Outcome:
    total, stages, callers = 8_000 if effort.short else 200_000, 10, 4
    tally, resident = Tally(), []
    with _with_models() as (running, _), ProcessPoolExecutor(callers, get_context("spawn")) as pool:
        for stage in range(stages):
            share = total // stages // callers
            calls = [
                pool.submit(_mixed_calls, running.server.port, share, [effort.seed, stage, k]) for k in range(callers)
            ]
            tally = sum((call.result() for call in calls), tally)
            resident.append(running.resident() // MIB)
        faults = tally.faults + running.faults() + _growth(resident, effort)
    memory = f"MiB resident after each tenth: {', '.join(map(str, resident))}"
    return Outcome(f"{total:,} mixed requests from {callers} callers", f"{tally}; {memory}", faults)


def reloads(effort: Effort) -> Outcome:
    count, callers, tally, resident = 3 if effort.short else 30, 8, Tally(), []
    with _with_models() as (running, folder), ProcessPoolExecutor(callers, get_context("spawn")) as pool:
        server = running.server
        sum(pool.map(_mixed_calls, [server.port] * callers, [1] * callers, [[0]] * callers), Tally())
        workers = len(server.workers)
        for turn in range(count):
            calls = [pool.submit(_mixed_calls, server.port, 300, [effort.seed, turn, k]) for k in range(callers)]
            time.sleep(0.1)
            small_models.save(folder, f"revision {turn}")
            server.process.send_signal(signal.SIGHUP)
            tally = sum((call.result() for call in calls), tally)
            wait_until(lambda done=turn + 1: server.log.count("Reloaded") == done and len(server.workers) == workers)
            resident.append(running.resident() // MIB)
        with client_of(server) as client:
            batches = metric(client, "batches_total")
        faults = tally.faults + running.faults() + _growth(resident[:: max(count // 10, 1)], effort)
    result = f"{tally}; {batches:,.0f} batches; {resident[0]} MiB resident at first and {resident[-1]} at last"
    return Outcome(f"{count} reloads under mixed requests from {callers} callers", result, faults)


def flood(effort: Effort) -> Outcome:
    callers, rounds = 64, 1 if effort.short else 5
    case = traffic.tanh(np.random.default_rng(effort.seed), 16 * MIB)
    with capped(2 * GIB) as running, ThreadPoolExecutor(callers) as pool:

        def call(_: int) -> Tally:
            caller = Caller(running.server.port, may_be_refused=True)
            for _ in range(rounds):
                caller.call(case)
            return caller.finish()

        tally = sum(pool.map(call, range(callers)), Tally())
        faults = tally.faults + running.faults() + ["No request was served."] * (not tally.statuses[200])
    return Outcome(f"{callers} callers, {rounds} × 64 MiB each", f"{tally}; {running.memory_note()}", faults)


def _large_calls(port: int, until: float, seed: int) -> Tally:
    threadpoolctl.threadpool_limits(1)
    rng, caller = np.random.default_rng(seed), Caller(port)
    cases = itertools.cycle([traffic.tanh(rng, 4 * MIB), traffic.product(rng, 1536)])
    while time.monotonic() < until:
        caller.call(next(cases))
    return caller.finish()


def _new_graphs(port: int, until: float, seed: int) -> Tally:
    rng, caller = np.random.default_rng(seed), Caller(port)
    while time.monotonic() < until:
        for _ in range(10):
            for case in [traffic.new_graph(rng)] * 10 + [traffic.new_attribute(rng) for _ in range(10)]:
                caller.call(case)
        for case in [traffic.new_graph(rng, 10_000, 64)] * 2:
            caller.call(case)
    return caller.finish()


def _beside(
    load: Callable[[int, float, int], Tally], callers: int, seconds: int, what: str, effort: Effort
) -> tuple[Outcome, list[int]]:
    """Time small requests beside a load. Also gives the MiB resident at the peak of each tenth of the time."""
    rng = np.random.default_rng(effort.seed)
    probes = {"`/healthz`": Case("/healthz", None, {}, []), "small `Tanh`": traffic.tanh(rng, 16)}
    waits: dict[str, list[float]] = {name: [] for name in probes}
    resident = []
    with capped(4 * GIB) as running, ProcessPoolExecutor(callers, get_context("spawn")) as pool:
        port, tally = running.server.port, Tally()
        sum(pool.map(load, [port] * callers, [0] * callers, range(callers)), Tally())  # Starts the processes.
        until = time.monotonic() + seconds
        loads = [pool.submit(load, port, until, effort.seed + k) for k in range(callers)]
        for tenths_left in reversed(range(10)):
            running.peak = 0
            while time.monotonic() < until - seconds * tenths_left / 10:
                for name, case in probes.items():
                    # A new connection each time meets every worker, and counts the wait to be accepted.
                    started, caller = time.perf_counter(), Caller(port)
                    caller.call(case)
                    waits[name].append(time.perf_counter() - started)
                    tally += caller.finish()
                    time.sleep(0.005)
            resident.append(running.peak // MIB)
        large = sum((calls.result() for calls in loads), Tally())
        faults = tally.faults + large.faults + running.faults()
    worst = {name: float(np.percentile(times, 99)) for name, times in waits.items()}
    faults += [f"{name} took {wait * 1000:.0f} ms." for name, wait in worst.items() if wait > LATENCY_LIMIT]
    figures = ", ".join(f"{name} {wait * 1000:.0f} ms" for name, wait in worst.items())
    given = f"{tally.statuses.total():,} probes beside {large.statuses.total():,} {what}"
    return Outcome(given, f"99th percentile: {figures}; {tally + large}", faults), resident


def busy(effort: Effort) -> Outcome:
    callers, seconds = min(2 * available_cpus(), 8), 4 if effort.short else 30
    return _beside(_large_calls, callers, seconds, "`Tanh` and `MatMul` of 16 to 18 MiB", effort)[0]


def graphs(effort: Effort) -> Outcome:
    what = "calls of new graphs, some of 10,000 nodes, and with new attributes"
    (given, result, faults), resident = _beside(_new_graphs, available_cpus(), 5 if effort.short else 180, what, effort)
    memory = f"most MiB resident in each tenth: {', '.join(map(str, resident))}"
    return Outcome(given, f"{result}; {memory}", faults + _growth(resident, effort))
