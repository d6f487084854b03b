"""Requests a second, as wrk measures them."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.interfaces import Request
from bench.servers import caller_cpus, pinned

_ONE = 'wrk.method, wrk.path, wrk.body = "POST", "%s", io.open("%s/body", "rb"):read("*a")\n'
_SEVERAL = """
local requests, turn = {}, 0
for k = 1, %d do requests[k] = io.open("%s/" .. k, "rb") requests[k] = requests[k]:read("*a"), requests[k]:close() end
function request() turn = turn %% #requests + 1 return requests[turn] end
"""


def _raw(request: Request) -> bytes:
    headers = {"Host": "127.0.0.1", "Content-Length": len(request.body), **request.headers}
    lines = [f"POST {request.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode() + request.body


def requests_per_second(url: str, requests: Sequence[Request], connections: int, seconds: int, cores: int) -> float:
    if shutil.which("wrk") is None:
        raise SystemExit("The benchmark needs wrk. Debian, Ubuntu and Homebrew have it under that name.")
    with tempfile.TemporaryDirectory() as folder:
        if len(requests) == 1:
            # wrk builds a fixed request once, while one that a script returns is copied every time.
            Path(folder, "body").write_bytes(requests[0].body)
            script = _ONE % (requests[0].path, folder)
            script += "".join(f'wrk.headers["{name}"] = "{value}"\n' for name, value in requests[0].headers.items())
        else:
            for number, request in enumerate(requests, 1):
                Path(folder, str(number)).write_bytes(_raw(request))
            script = _SEVERAL % (len(requests), folder)
        Path(folder, "load.lua").write_text(script)
        options = f"-t1 -c{connections} -d{seconds}s --timeout 30s -s {folder}/load.lua {url}"
        report = subprocess.check_output([*pinned(caller_cpus(cores)), "wrk", *options.split()], text=True)
    if "Non-2xx" in report or "Socket errors" in report or not (rate := re.search(r"Requests/sec:\s+(\S+)", report)):
        raise RuntimeError(f"Requests failed under load:\n{report}")
    return float(rate[1])
