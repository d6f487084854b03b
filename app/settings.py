"""Every setting. Each is also the variable OPSERVE_<NAME>."""

import ipaddress
import operator
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    DirectoryPath,
    Field,
    FilePath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ops.runtime.threads import usable_cpus

MIB = 1 << 20
GIB = 1 << 30
CGROUPS = Path("/sys/fs/cgroup")

Size = Annotated[ByteSize, Field(gt=0)]


def _split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def _cgroup_values(*names: str) -> list[list[str]]:
    """The words of each of these control files, for this process's cgroup and those above it."""
    root, membership = CGROUPS, Path("/proc/self/cgroup")
    folders = {root, root / "memory", root / "cpu"}
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        folder = root / controller / group.lstrip("/")
        folders.update(above for above in (folder, *folder.parents) if above.is_relative_to(root))
    return [
        path.read_text().split() for folder in sorted(folders) for name in names if (path := folder / name).exists()
    ]


def available_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [int(words[0]) for words in _cgroup_values("memory.max", "memory.limit_in_bytes") if words[0] != "max"]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def available_cpus() -> int:
    """The CPUs that the process may run on, or the container's quota if that is lower."""
    older = map(operator.add, _cgroup_values("cpu.cfs_quota_us"), _cgroup_values("cpu.cfs_period_us"))
    pairs = [*_cgroup_values("cpu.max"), *older]
    return min([usable_cpus(), *(-(-int(quota) // int(period)) for quota, period in pairs if quota.isdecimal())])


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OPSERVE_", env_ignore_empty=True, hide_input_in_errors=True)

    host: str = Field("127.0.0.1", description="The address to listen on; `::` is every address, IPv4 and IPv6.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    workers: NonNegativeInt = Field(0, description="Worker processes; 0 is one for each CPU and each 2 GiB of memory.")
    threads: NonNegativeInt = Field(
        0, description="Threads for one large op; 0 is the CPUs, which BLAS divides among the workers."
    )
    compile: bool = Field(True, description="Compile formulas that run often. Without it NumPy runs them all.")
    models: DirectoryPath | None = Field(None, description="A folder of ONNX models to load.")
    watch: bool = Field(False, description="Reload the models when their folder changes.")
    batch: bool = Field(False, description="Run waiting requests for one model and question together.")
    plugin: Annotated[list[FilePath], NoDecode, BeforeValidator(_split_commas)] = Field(
        [], description="Python files that declare more ops, separated by commas."
    )
    expose_internals: bool = Field(False, description="Let callers name a model's weights and inner values.")

    api_key: SecretStr | None = Field(None, description="The bearer token that callers must send.")
    no_auth: bool = Field(False, description="Serve any caller on any address without a key.")
    cors_origins: Annotated[list[str], NoDecode, BeforeValidator(_split_commas)] = Field(
        [], description="Origins whose pages may call the service, separated by commas."
    )
    access_log: bool = Field(False, description="Write a line of JSON for each request to standard output.")

    memory: Size = Field(
        default_factory=lambda: ByteSize(available_memory()),
        description="What the whole service may use; by default the container's limit or the machine's memory.",
    )
    max_memory: Size | None = Field(None, description="Memory for one request's work; by default a worker's share.")
    max_body: Size = Field(ByteSize(256 * MIB), description="A request's body, before and after inflating.")
    max_reply: Size = Field(ByteSize(512 * MIB), lt=4 * GIB, description="An encoded reply.")
    max_items: PositiveInt = Field(5_000_000, description="Items in all the lists and objects of a request.")
    max_nodes: PositiveInt = Field(50_000, description="Nodes in a graph.")
    max_work: PositiveInt = Field(4 * 10**12, description="A request's planned work, in flops of a matrix product.")
    max_seconds: PositiveFloat = Field(120, description="Time to compute one request.")
    max_connections: PositiveInt = Field(1024, description="Open connections in each worker.")
    max_queue: NonNegativeInt = Field(1024, description="Requests that may wait for memory or a thread in each worker.")
    queue_seconds: NonNegativeFloat = Field(5, description="How long a request may wait there.")
    stall_seconds: PositiveFloat = Field(30, description="How long a caller may send or read slower than 16 KiB/s.")
    keep_alive_seconds: NonNegativeInt = Field(
        75, description="How long an idle connection stays open; set it above your load balancer's time."
    )
    drain_seconds: NonNegativeFloat = Field(1, description="How long to go on accepting, unready, after SIGTERM.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.api_key is not None:
            # A key read from a file or a secret often ends in a line break, which no header can carry.
            self.api_key = SecretStr(key) if (key := self.api_key.get_secret_value().strip()) else None
        if self.api_key and self.no_auth:
            raise ValueError("OPSERVE_API_KEY and --no-auth contradict each other: give one of them.")
        if not (self.api_key or self.no_auth or is_loopback(self.host)):
            raise ValueError(
                f"On {self.host} other machines can reach the service. Set OPSERVE_API_KEY to require a key, "
                "or pass --no-auth to serve anyone."
            )
        if self.watch and self.models is None:
            raise ValueError("--watch needs a folder to watch: give --models too.")
        self.workers = self.workers or max(1, min(available_cpus(), self.memory // (2 * GIB)))
        return self
