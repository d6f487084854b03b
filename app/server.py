"""The processes: the start of the supervisor, which loads everything, and the workers that it forks."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import resource
import signal
import socket
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import threadpoolctl
import uvicorn

from app.allocator import arena_bytes, heap_bytes, keep_freed_memory
from app.errors import logger
from app.http.connection import Connection, WorkerState
from app.http.crowding import shed
from app.http.handover import Handover
from app.http.log_stream import logging_without_waiting
from app.http.tracing import flush_spans
from app.main import Service
from app.settings import MIB, Settings, available_cpus
from app.supervisor import REPLACED, STOP_SIGNALS, Flag, Supervisor
from ops.formula.compiling import set_compiling
from ops.graph.packings import set_room
from ops.runtime.tape import arenas
from ops.runtime.threads import set_thread_count

if TYPE_CHECKING:
    from app.reloading import ModelFolder

_SECONDS_BETWEEN_INSPECTIONS = 0.1
_MOST_RETIRED_AT_ONCE = 8


class StartError(Exception):
    """The service cannot start. The message says why."""


class _Worker(uvicorn.Server):
    server_state: WorkerState

    def __init__(self, service: Service, supervisor: int, handover: Handover) -> None:
        settings = service.catalogue.settings
        super().__init__(
            uvicorn.Config(
                service.entry,
                http=Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                # Longer than a proxy keeps an idle connection, so that the proxy is the one to close it.
                timeout_keep_alive=0 if service.gateway.loading else settings.keep_alive_seconds,
                timeout_graceful_shutdown=int(settings.max_seconds + settings.stall_seconds) + 1,
            )
        )
        self.server_state = WorkerState()
        self._service = service
        self._handover = handover
        self._supervisor = supervisor

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.gateway.draining = True
        if sig == signal.SIGTERM and not self._service.gateway.loading:
            self.config.timeout_lame_duck = self._service.catalogue.settings.drain_seconds  # type: ignore[assignment]
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A worker that was replaced while it started takes no connection at all.
        await super().startup([] if REPLACED in signal.sigpending() else sockets)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._handover.inlet, self._adopt_connections)
        loop.add_signal_handler(REPLACED, self._make_way)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {REPLACED})
        self._inspect()

    def _adopt_connections(self) -> None:
        loop = asyncio.get_running_loop()
        for caller, used in self._handover.take():
            connection = functools.partial(Connection, self.config, self.server_state, used=used)
            task: asyncio.Task[Any] = loop.create_task(loop.connect_accepted_socket(connection, caller))
            self.server_state.tasks.add(task)
            task.add_done_callback(self.server_state.tasks.discard)

    def _make_way(self) -> None:
        """Take nothing new, and end once every connection has closed or gone to the successor."""
        asyncio.get_running_loop().remove_reader(self._handover.inlet)
        for server in self.servers:
            server.close()
        self.server_state.successor = self._handover
        for connection in list(cast(set[Connection], self.server_state.connections)):
            connection.pass_on()

    def _inspect(self) -> None:
        """Runs on its own timer, since uvicorn's ticks end when draining begins."""
        asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_INSPECTIONS, self._inspect)
        settings = self._service.catalogue.settings
        connections = list(cast(set[Connection], self.server_state.connections))
        self._spread([each for each in connections if each.is_active])
        for connection in connections:
            connection.inspect(_SECONDS_BETWEEN_INSPECTIONS, settings.stall_seconds)
        if len(connections) > settings.max_connections:
            shed(connections, settings.max_connections, "OPSERVE_MAX_CONNECTIONS")
        if os.getppid() != self._supervisor or (self.server_state.successor and not self.server_state.tasks):
            self.should_exit = True

    def _spread(self, active: list[Connection]) -> None:
        """The first worker to wake often accepts a whole pool. A caller told to reconnect tends to get an idle one."""
        surplus = self._service.gateway.metrics.compare_connections(len(active))
        for connection in active[: min(surplus // 2, _MOST_RETIRED_AT_ONCE)]:
            connection.retire()


def _fork_worker(listener: socket.socket, service: Service, row: int, handovers: list[Handover]) -> int:
    supervisor = os.getpid()
    # A signal waits until each process has its own handler for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, REPLACED})
    try:
        if pid := os.fork():
            return pid
    finally:
        if os.getpid() == supervisor:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        handover = handovers.pop(row % len(handovers))
        for other in handovers:
            other.close()
        settings = service.catalogue.settings
        set_thread_count(settings.threads or available_cpus())
        set_compiling("when it pays" if settings.compile else "never")
        set_room(service.gateway.admission.packed_bytes)
        arenas.set_room(arena_bytes(settings))
        keep_freed_memory(heap_bytes(settings))
        # A full collection holds the GIL while it visits every cached plan, and planning would start several.
        gc.set_threshold(*gc.get_threshold()[:2], 500)
        sys.setswitchinterval(0.001)  # The event loop waits this long for the GIL whenever a job holds it.
        service.gateway.metrics.take_row(row)
        worker = _Worker(service, supervisor, handover)
        for number in STOP_SIGNALS:
            signal.signal(number, worker.handle_exit)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with logging_without_waiting():
            worker.run([listener])
            flush_spans()
    except BaseException:
        logger.exception("A worker failed.")
        os._exit(1)
    os._exit(0)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # Docker forwards a published port over IPv4, so `::` must take both kinds.
    both = family == socket.AF_INET6 and not settings.host.strip(":0") and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        raise StartError(f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}.") from None


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))


def _load(settings: Settings, listener: socket.socket) -> "ModelFolder | None":
    """While the models load, a stand-in worker answers the health checks."""
    if settings.models is None:
        return None
    stand_in = Service(settings)
    stand_in.gateway.loading = True
    with contextlib.closing(Handover()) as unused:
        pid = _fork_worker(listener, stand_in, 0, [unused])
    try:
        from app.reloading import ModelFolder

        return ModelFolder(settings.models, settings.expose_internals)
    finally:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Plug-ins must be loaded already. Raises StartError or ModelError."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
    # As the first process of a container we would otherwise ignore this signal until the workers run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    reload_asked = Flag()
    signal.signal(signal.SIGHUP, reload_asked.set)
    _allow_open_files(2 * settings.max_connections + 2 * settings.workers + 256)
    # Threads do not survive a fork, so the supervisor starts none of ours.
    set_thread_count(1)
    set_compiling("never")
    blas_threads = settings.threads or max(1, available_cpus() // settings.workers)
    os.environ["OPENBLAS_NUM_THREADS"] = str(blas_threads)  # SciPy's own BLAS may be loaded later.
    threadpoolctl.threadpool_limits(blas_threads)
    listener = _listen(settings)
    fork = functools.partial(_fork_worker, listener)
    supervisor = Supervisor(settings, _load(settings, listener), fork)
    _announce(supervisor.service, listener)
    supervisor.run(reload_asked, listener.close)


def _announce(service: Service, listener: socket.socket) -> None:
    settings = service.catalogue.settings
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    logger.info(
        "opserve is serving on http://%s:%d (workers: %d, models: %d)",
        *(host, listener.getsockname()[1], settings.workers, len(service.catalogue.models)),
    )
    admission = service.gateway.admission
    logger.info(
        "Each worker has %d MiB for bodies and %d MiB for work, of %d MiB in all.",
        *(admission.bodies.capacity // MIB, admission.work.capacity // MIB, settings.memory // MIB),
    )
