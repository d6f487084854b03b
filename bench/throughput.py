"""Requests a second through each HTTP interface, beside Triton, Tesseract and uvicorn's echo."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

from bench import servers
from bench.interfaces import INTERFACES, TESSERACT, Interface, check
from bench.results import Result
from bench.works import Work, all_works, save_dense_model
from bench.wrk import requests_per_second

LONGEST_LIST = 1_000_003


def _rate(url: str, work: Work, interface: Interface, cores: int, checked: bool = True) -> float:
    requests = [interface.write(work, call) for call in work.calls]
    # This also waits for whatever the server still had to do from the last load.
    for _ in range(2):
        request = requests[-1]
        reply = httpx.post(
            url + request.path,
            content=request.body,
            headers={**request.headers, "Accept-Encoding": "identity"},
            timeout=60,
        )
    reply.raise_for_status()
    if checked:
        check(work, work.calls[-1], interface.read(reply))
    seconds = min(8, max(2, round(reply.elapsed.total_seconds() * 30)))
    return requests_per_second(url, requests, 16 if work.elements < 1000 else 4, seconds, cores)


def _interfaces(work: Work) -> list[str]:
    if "gradients_only" in work.fields:
        return ["base64"]
    names = list(INTERFACES) if work.headline else ["msgpack", "/v2 binary"]
    return [
        name
        for name in names
        if (work.model or "/v2" not in name) and (work.elements <= LONGEST_LIST or "JSON" not in name)
    ]


def measure(cores: int, only: str = "") -> Iterator[Result]:
    chosen = {
        work.name: (work, names)
        for work in all_works()
        if (names := [name for name in _interfaces(work) if re.search(only, f"{name}: {work.name}")])
    }
    with contextlib.ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_dense_model(models)
        ours = stack.enter_context(servers.opserve(cores, models)).url
        echo = stack.enter_context(servers.echo(cores))
        works = [work for work, _ in chosen.values()]
        with_runtime = {work.name: work._replace(onnxruntime=True) for work in works if work.model == "dense"}
        triton = servers.started(stack, lambda: servers.triton(cores, [*works, *with_runtime.values()]))
        gradients = any("gradient" in name for name in chosen)
        tesseract = servers.started(stack, lambda: servers.tesseract(cores)) if gradients else None
        for work, names in chosen.values():
            peer_rates: dict[str, float] = {}
            for name in names:
                peer, url, interface = "Triton binary", triton, INTERFACES["/v2 binary"]
                if "JSON" in name:
                    peer, interface = "Triton JSON", INTERFACES["/v2 JSON"]
                elif name == "base64" and "gradient" in work.name:
                    peer, url, interface = "Tesseract", tesseract, TESSERACT
                if url and peer not in peer_rates:
                    peer_rates[peer] = _rate(url, work._replace(model=work.triton_model), interface, cores)
                rate = _rate(ours, work, INTERFACES[name], cores)
                ceiling = _rate(echo, work, INTERFACES[name], cores, checked=False)
                yield Result(name, work.name, cores, "req/s", rate, peer, peer_rates.get(peer), ceiling)
                if triton and name == "/v2 binary" and (twin := with_runtime.get(work.name)):
                    theirs = _rate(triton, twin._replace(model=twin.triton_model), interface, cores)
                    yield Result(name, work.name, cores, "req/s", rate, "Triton with onnxruntime", theirs, ceiling)
