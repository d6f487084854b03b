"""A server under a memory cap. A cgroup enforces it where we may make one, and a watcher does in any case."""

import contextlib
import os
import resource
import signal
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from app.settings import CGROUPS, MIB
from tests.serving import Server, serving, wait_until

_JOIN_AND_RUN = ("sh", "-c", 'echo $$ > "$0" && exec "$@"')


@contextlib.contextmanager
def _cgroup(cap: int) -> Iterator[Path | None]:
    """A new memory cgroup inside our own, or None if that is not allowed."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    folder = CGROUPS / controller / own[controller].lstrip("/") / f"opserve-stress-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        made = None
        with contextlib.suppress(OSError):
            folder.mkdir()
            stack.callback(folder.rmdir)
            stack.callback(wait_until, lambda: not (folder / "cgroup.procs").read_text())
            (folder / limit).write_text(str(cap))
            made = folder
        yield made


@dataclass
class Capped:
    server: Server
    cap: int
    cgroup: Path | None
    peak: int = 0

    def resident(self) -> int:
        """Over all the processes, so that shared pages count more than once."""
        pages = 0
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            for pid in (self.server.process.pid, *self.server.workers):
                pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize()

    def watch(self, finished: threading.Event) -> None:
        while not finished.wait(0.02):
            self.peak = max(self.peak, self.resident())
            if self.peak > self.cap and self.cgroup is None:
                os.killpg(self.server.process.pid, signal.SIGKILL)
                return

    def memory_note(self) -> str:
        kind = "a cgroup" if self.cgroup else "sampling"
        return f"peak {self.peak // MIB:,} MiB of {self.cap // MIB:,}, capped by {kind}"

    def faults(self) -> list[str]:
        faults = [line for line in self.server.log.splitlines() if " ERROR " in line or " WARNING " in line]
        return faults + ["The server has ended."] * (self.server.process.poll() is not None)


@contextlib.contextmanager
def capped(cap: int, **settings: Any) -> Iterator[Capped]:
    with _cgroup(cap) as cgroup:
        # In a cgroup the service must find the limit by itself.
        how = {"prefix": (*_JOIN_AND_RUN, cgroup / "cgroup.procs")} if cgroup else {"memory": cap}
        with serving(**{"workers": 0} | how | settings) as server:
            running, finished = Capped(server, cap, cgroup), threading.Event()
            watcher = threading.Thread(target=running.watch, args=[finished])
            watcher.start()
            try:
                yield running
            finally:
                finished.set()
                watcher.join()
