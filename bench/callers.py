"""What one caller waits for: the Python client, the command line and the start; and one request's peak memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http

from bench import memory, servers
from bench.inprocess import best_times
from bench.interfaces import INTERFACES, check
from bench.results import Result
from bench.works import CHAIN, SIZES, Work, chain, dense, normal, save_dense_model, tanh, tanh_gradient
from opserve import Client
from opserve.dtypes import Array

Call = Callable[[], list[Array]]
COMMAND = [sys.executable, "-m", "app"]


def _works(size: int) -> list[Work]:
    return [tanh(f"Tanh {size:,}", normal(size)), tanh_gradient(size), chain(size), dense(size)]


def _our_call(client: Client, work: Work) -> Call:
    first, *upstream = work.calls[0].values()
    if upstream:
        op = client.op("Tanh")
        return lambda: [x for part in op.gradient(first, output_grads=upstream) for x in part.values()]
    if work.model is None:
        graph = client.graph(CHAIN, ["x"])
        return lambda: [graph(x=first)]
    target = client.model("dense") if work.model == "dense" else client.op("Tanh")
    return lambda: [target(first)]


def _triton_call(client: tritonclient.http.InferenceServerClient, work: Work) -> Call:
    def call() -> list[Array]:
        inputs = [
            tritonclient.http.InferInput(name, x.shape, "FP32").set_data_from_numpy(x)
            for name, x in work.calls[0].items()
        ]
        result = client.infer(work.triton_model, inputs)
        return [result.as_numpy(name) for name in work.outputs]

    return call


def python_client(cores: int) -> Iterator[Result]:
    """Our client against our server, and tritonclient against Triton, one call at a time."""
    works = [work for size in SIZES for work in _works(size)]
    with contextlib.ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_dense_model(models)
        client = stack.enter_context(Client(stack.enter_context(servers.opserve(cores, models)).url))
        if url := servers.started(stack, lambda: servers.triton(cores, works)):
            theirs = stack.enter_context(tritonclient.http.InferenceServerClient(url.removeprefix("http://")))
        os.sched_setaffinity(0, servers.caller_cpus(cores))
        stack.callback(os.sched_setaffinity, 0, servers.CPUS)
        for work in works:
            calls = [_our_call(client, work), *([_triton_call(theirs, work)] if url else [])]
            for call in calls:
                check(work, work.calls[0], call())
            ours, *others = (1e3 * seconds for seconds in best_times(calls, 2.0 if work.elements > 10**6 else 0.6))
            yield Result("Python client", work.name, cores, "ms", ours, "tritonclient and Triton", *others)


def _milliseconds(action: Callable[[], object], rounds: int = 3) -> float:
    return 1e3 * best_times([action], 1e-3, rounds)[0]


def command_line() -> Iterator[Result]:
    """Whole commands, beside a script that does the same with PyTorch."""
    cores = len(servers.CPUS)
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    yield Result("Command line", "opserve --help", cores, "ms", _milliseconds(partial(run, [*COMMAND, "--help"]), 5))
    scripts = {"run": "y = x.tanh()", "gradient": "x.requires_grad_().tanh().sum().backward(); y = x.grad"}
    with tempfile.TemporaryDirectory() as folder:
        given, saved = f"{folder}/x.npy", f"{folder}/y.npz"
        for size in SIZES:
            np.save(given, x := normal(size))
            for verb, script in scripts.items():
                ours = _milliseconds(partial(run, [*COMMAND, verb, "Tanh", given, "--save", saved]))
                with np.load(saved) as results:
                    np.testing.assert_allclose(results["output"], np.tanh(x), 1e-5)
                program = (
                    f"import numpy, torch; x = torch.tensor(numpy.load({given!r})); {script}; numpy.savez({saved!r}, y)"
                )
                theirs = _milliseconds(partial(run, [sys.executable, "-c", program]), 2)
                yield Result(
                    "Command line", f"opserve {verb} Tanh {size:,}", cores, "ms", ours, "PyTorch script", theirs
                )


def _answer(url: str, work: Work, interface: str) -> None:
    request = INTERFACES[interface].write(work, work.calls[0])
    reply = httpx.post(url + request.path, content=request.body, headers=request.headers, timeout=60, verify=False)
    check(work, work.calls[0], INTERFACES[interface].read(reply.raise_for_status()))


def start(cores: int) -> Iterator[Result]:
    """From starting the process to the first right answer."""
    work = tanh("Tanh", normal(16))

    def until_answer(server: Callable[[], contextlib.AbstractContextManager], model: str) -> float:
        started = time.perf_counter()
        with server() as running:
            _answer(getattr(running, "url", running), work._replace(model=model), "/v2 binary")
            return 1e3 * (time.perf_counter() - started)

    ours, theirs = min(until_answer(partial(servers.opserve, cores), "Tanh") for _ in range(5)), None
    with contextlib.suppress(servers.PeerError, FileNotFoundError):
        theirs = min(until_answer(partial(servers.triton, cores, [work]), work.triton_model) for _ in range(2))
    yield Result("Start", "to the first answer", cores, "ms", ours, "Triton with one model", theirs)


def request_memory() -> Iterator[Result]:
    """How far one msgpack request raises a fresh worker's peak."""
    for mebibytes in (16, 64, 200):
        x = normal(mebibytes << 18)
        # Tanh works in place, and Cos does not.
        cosine = Work("Cos", "ops/Cos", "Cos", lambda x: [np.cos(x)], [{"input": x}], ["output"])
        for work in (tanh("Tanh", x), cosine):
            with servers.opserve(1) as server:
                _answer(server.url, work._replace(calls=[{"input": x[:16]}]), "msgpack")
                (worker,) = server.workers
                memory.reset_peak(worker)
                before = memory.resident(worker)
                _answer(server.url, work, "msgpack")
                growth = (memory.peak(worker) - before) / (2 * x.nbytes)
            yield Result("Peak memory", f"{work.name} of {mebibytes} MiB in msgpack", 1, "× in + out", growth)
