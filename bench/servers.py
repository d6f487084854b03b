"""opserve and its peers, started on loopback and pinned to the cores that a comparison gives them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from bench.works import Work, save_dense_model
from opserve.dtypes import PROTOCOL_NAMES
from tests.serving import ROOT, Server, serving, wait_until

CPUS = sorted(os.sched_getaffinity(0))
PEERS = Path(__file__).parent / "peers"
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "1",
}
_REQUIREMENTS = {
    # With NumPy 2 this Triton answers 200 with empty outputs.
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2", "onnxruntime==1.32.0"],
    "tesseract": ["tesseract-core[runtime]==1.15.0", "uvloop", "httptools"],
}


class PeerError(Exception):
    """A peer cannot run on this machine."""


def pinned(cpus: Sequence[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))]


def caller_cpus(cores: int) -> list[int]:
    """Where the load comes from: the cores that the server does not have, or all if it has them all."""
    return CPUS[cores : cores + 2] or CPUS


def opserve(cores: int, models: Path | None = None) -> contextlib.AbstractContextManager[Server]:
    """With its default settings."""
    return serving(prefix=pinned(CPUS[:cores]), workers="", models=models or "")


def _environment(peer: str) -> Path:
    folder = ROOT / ".peers" / peer
    if not (folder / ".installed").exists():
        try:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([folder / "bin/pip", "install", "--quiet", *_REQUIREMENTS[peer]], check=True)
        except subprocess.CalledProcessError:
            raise PeerError(f"{peer} cannot be installed here.") from None
        (folder / ".installed").touch()
    return folder.resolve()


@contextlib.contextmanager
def _running(command: Sequence[str | Path], variables: Mapping[str, str], cores: int, ready: str) -> Iterator[str]:
    """`{port}` in the command stands for a free port. Yields the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        process = subprocess.Popen(
            [*pinned(CPUS[:cores]), *(str(part).replace("{port}", str(port)) for part in command)],
            env={**os.environ, **TUNED_ALLOCATOR, "OPENBLAS_NUM_THREADS": "1", **variables},
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def answers() -> bool:
            if process.poll() is not None:
                raise PeerError(f"{command[0]} stopped: {Path(log.name).read_text()[-4000:]}")
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url + ready).is_success
            return False

        try:
            wait_until(answers)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                process.terminate()  # Triton removes its shared memory only on an orderly stop.
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _uvicorn(python: str | Path, app: str, cores: int) -> list[str | Path]:
    options = f"--port {{port}} --workers {cores} --no-access-log --no-proxy-headers --no-server-header"
    return [python, "-m", "uvicorn", app, *options.split()]


def echo(cores: int) -> contextlib.AbstractContextManager[str]:
    command = [*_uvicorn(sys.executable, "echo:app", cores), "--lifespan", "off"]
    return _running(command, {"PYTHONPATH": str(PEERS)}, cores, "/")


def tesseract(cores: int) -> contextlib.AbstractContextManager[str]:
    command = _uvicorn(_environment("tesseract") / "bin/python", "tesseract_core.runtime.app_http:app", cores)
    return _running(command, {"TESSERACT_API_PATH": str(PEERS / "tesseract_api.py")}, cores, "/health")


def _triton_config(work: Work, cores: int) -> str:
    inputs = work.calls[0]
    outputs = dict(zip(work.outputs, work.function(*inputs.values()), strict=True))
    lines = [
        'backend: "python"',
        f"instance_group [{{count: {cores} kind: KIND_CPU}}]",
        f'parameters {{key: "function" value: {{string_value: "{work.function.__name__}"}}}}',
    ]
    for side, tensors in (("input", inputs), ("output", outputs)):
        for name, x in tensors.items():
            lines.append(f'{side} {{name: "{name}" data_type: TYPE_{PROTOCOL_NAMES[x.dtype]} dims: {[-1] * x.ndim}}}')
    return "\n".join(lines)


@contextlib.contextmanager
def triton(cores: int, works: Sequence[Work]) -> Iterator[str]:
    """Triton's Python backend with one model instance for each core."""
    folder, version = _environment("triton"), sysconfig.get_python_version()
    packages = folder / f"lib/python{version}/site-packages"
    home = packages / "pytriton/tritonserver"
    stub = home / "backends/python/triton_python_backend_stub"
    stub.unlink(missing_ok=True)  # The last Triton's stub may still be running, and then cannot be overwritten.
    shutil.copy(home / "python_backend_stubs" / version / stub.name, stub)
    variables = {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{packages}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
    }
    with tempfile.TemporaryDirectory() as repository:
        for work in works:
            model = Path(repository, work.triton_model)
            (model / "1").mkdir(parents=True, exist_ok=True)
            shutil.copy(PEERS / "triton_model.py", model / "1/model.py")
            shutil.copy(PEERS / "functions.py", model / "1")
            if work.onnxruntime:
                save_dense_model(model / "1")
            (model / "config.pbtxt").write_text(_triton_config(work, cores))
        options = (
            "--http-address=127.0.0.1 --http-port={port} --allow-grpc=false --allow-metrics=false "
            "--disable-auto-complete-config --exit-timeout-secs=0"
        )
        command = [
            home / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={home}/backends",
        ]
        with _running([*command, *options.split()], variables, cores, "/v2/health/ready") as url:
            yield url


def started(stack: contextlib.ExitStack, start: Callable[[], contextlib.AbstractContextManager[str]]) -> str | None:
    """The peer's URL, or None, with the reason printed, if it cannot run here."""
    try:
        return stack.enter_context(start())
    except (PeerError, FileNotFoundError) as error:
        print(f"A peer is left out: {error}")
        return None
