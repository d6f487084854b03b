"""Replicas behind the proxy are added, killed and restarted while callers that never retry keep calling."""

import contextlib
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from app.settings import GIB
from bench.stress import traffic
from bench.stress.capped import Capped, capped
from bench.stress.outcome import Effort, Outcome
from bench.stress.proxy import proxy
from bench.stress.traffic import Caller, Tally
from tests.calling import metric
from tests.serving import free_port, wait_until

ADDRESSES = ("127.0.0.2", "127.0.0.3")
CALLERS = 8
_KEY = "stress"
_AUTHORIZATION = {"authorization": f"Bearer {_KEY}"}


def _is_ready(port: int) -> bool:
    caller = Caller(port)
    caller.call(traffic.Case("/readyz", None, {}, []))
    return not caller.finish().faults


def _calls(port: int, finished: threading.Event, seed: int) -> Tally:
    rng, caller = np.random.default_rng(seed), Caller(port, _AUTHORIZATION)
    while not finished.is_set():
        caller.call(traffic.tanh(rng, int(rng.choice([16, 1024, 65_536]))))
    return caller.finish()


def replicas(effort: Effort) -> Outcome:
    rounds, pause = (1, 0.2) if effort.short else (3, 1.0)
    given = f"{CALLERS} callers of up to 256 KiB through HAProxy; {rounds} × (one replica killed, each restarted)"
    if shutil.which("haproxy") is None:
        return Outcome(given, "not run", ["This scenario needs the program haproxy."])
    replica_port, finished = free_port(), threading.Event()
    named: list[str] = []
    running: dict[str, Capped] = {}
    faults: list[str] = []
    with contextlib.ExitStack() as stack:

        def start(address: str) -> None:
            settings = {"host": address, "port": replica_port, "api_key": _KEY, "drain_seconds": 2}
            running[address] = stack.enter_context(capped(2 * GIB, **settings))

        def await_traffic(address: str) -> None:
            with httpx.Client(base_url=f"http://{address}:{replica_port}", headers=_AUTHORIZATION) as client:
                wait_until(lambda: metric(client, "requests_total", target="op:Tanh") > 0)
            time.sleep(pause)

        def restart(address: str, stop: signal.Signals) -> None:
            process = running[address].server.process
            faults.extend(running[address].faults())
            (os.killpg if stop == signal.SIGKILL else os.kill)(process.pid, stop)
            process.wait()
            start(address)
            await_traffic(address)

        start(ADDRESSES[0])
        named.append(ADDRESSES[0])
        port = stack.enter_context(proxy(named, replica_port))
        wait_until(lambda: _is_ready(port))
        with ThreadPoolExecutor(CALLERS) as pool:
            calls = [pool.submit(_calls, port, finished, effort.seed + k) for k in range(CALLERS)]
            try:
                # The second replica appears in DNS under load, as it does with `docker compose up --scale`.
                start(ADDRESSES[1])
                named.append(ADDRESSES[1])
                await_traffic(ADDRESSES[1])
                for round in range(rounds):
                    restart(ADDRESSES[round % 2], signal.SIGKILL)
                    for address in ADDRESSES:
                        restart(address, signal.SIGTERM)
            finally:
                finished.set()
        tally = sum((call.result() for call in calls), Tally())
    return Outcome(given, str(tally), tally.faults + faults)
