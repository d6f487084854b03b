"""A real `opserve serve` on a free loopback port."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @property
    def log(self):
        """Everything written to standard output and standard error so far."""
        return self.log_path.read_text()

    @property
    def workers(self):
        return [child.pid for child in psutil.Process(self.process.pid).children()]


def environment(**settings):
    """This process's environment, with just these OPSERVE_ variables."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OPSERVE_")}
    return inherited | {f"OPSERVE_{name.upper()}": str(value) for name, value in settings.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def serving(*arguments, prefix=(), **settings):
    """`arguments` go to `opserve serve`, `settings` become variables, and `prefix` is a command to run it under."""
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "app", "serve", *map(str, arguments)],
            cwd=ROOT,
            env=environment(**{"port": 0, "workers": 1} | settings),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        path = Path(log.name)

        def announced():
            assert process.poll() is None, path.read_text()
            return re.search(r"serving on http://\S+:(\d+) ", path.read_text())

        try:
            yield Server(f"http://127.0.0.1:{wait_until(announced)[1]}", process, path)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
