"""Many requests, large requests, and small ones among the large."""

import itertools
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import threadpoolctl

from app.settings import GIB, MIB, available_cpus
from bench.stress import traffic
from bench.stress.capped import capped
from bench.stress.outcome import Effort, Outcome
from bench.stress.traffic import Caller, Case, Tally

LATENCY_LIMIT = 0.1
GROWTH_LIMIT = 1.1


def _mixed_calls(port: int, count: int, seed: list[int]) -> Tally:
    rng, caller = np.random.default_rng(seed), Caller(port)
    for _ in range(count):
        caller.call(traffic.mixed(rng))
    return caller.finish()


def soak(effort: Effort) -> Outcome:
    total, stages, callers = 8_000 if effort.short else 200_000, 10, 4
    tally, resident = Tally(), []
    with capped(2 * GIB) as running, ProcessPoolExecutor(callers, get_context("spawn")) as pool:
        for stage in range(stages):
            share = total // stages // callers
            calls = [
                pool.submit(_mixed_calls, running.server.port, share, [effort.seed, stage, k]) for k in range(callers)
            ]
            tally = sum((call.result() for call in calls), tally)
            resident.append(running.resident() // MIB)
        faults = tally.faults + running.faults()
    # The caches take some 50,000 of these requests to fill, which a short run does not reach.
    warm, last = max(resident[3:5]), max(resident[-2:])
    if last > warm * GROWTH_LIMIT and not effort.short:
        faults.append(f"Memory grew after warm-up: {resident} MiB.")
    memory = f"MiB resident after each tenth: {', '.join(map(str, resident))}"
    return Outcome(f"{total:,} mixed requests from {callers} callers", f"{tally}; {memory}", faults)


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


def busy(effort: Effort) -> Outcome:
    seconds, callers = 4 if effort.short else 30, min(2 * available_cpus(), 8)
    rng = np.random.default_rng(effort.seed)
    probes = {"`/healthz`": Case("/healthz", None, {}, []), "small `Tanh`": traffic.tanh(rng, 16)}
    waits: dict[str, list[float]] = {name: [] for name in probes}
    with capped(4 * GIB) as running, ProcessPoolExecutor(callers, get_context("spawn")) as pool:
        port, tally = running.server.port, Tally()
        sum(pool.map(_large_calls, [port] * callers, [0] * callers, range(callers)), Tally())  # Starts the processes.
        until = time.monotonic() + seconds
        loads = [pool.submit(_large_calls, port, until, effort.seed + k) for k in range(callers)]
        while time.monotonic() < until:
            for name, case in probes.items():
                # A new connection each time meets every worker, and counts the wait to be accepted.
                started, caller = time.perf_counter(), Caller(port)
                caller.call(case)
                waits[name].append(time.perf_counter() - started)
                tally += caller.finish()
                time.sleep(0.005)
        large = sum((load.result() for load in loads), Tally())
        faults = tally.faults + large.faults + running.faults()
    worst = {name: float(np.percentile(times, 99)) for name, times in waits.items()}
    faults += [f"{name} took {wait * 1000:.0f} ms." for name, wait in worst.items() if wait > LATENCY_LIMIT]
    figures = ", ".join(f"{name} {wait * 1000:.0f} ms" for name, wait in worst.items())
    given = f"{tally.statuses.total():,} probes beside {large.statuses.total():,} `Tanh` and `MatMul` of 16 to 18 MiB"
    return Outcome(given, f"99th percentile: {figures}; {tally + large}", faults)
