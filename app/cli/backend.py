"""Where a command's work is done: in this process, or by a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol

from app.cli.failure import MISUSED, CommandError
from opserve.dtypes import Array

Verb = Literal["run", "gradient"]
Arrays = dict[str, Array]
Description = dict[str, Any]


class Backend(Protocol):
    def ops(self, q: str, family: str | None) -> list[Description]: ...

    def describe(self, target: str) -> Description: ...

    def answer(self, target: str, verb: Verb, message: dict[str, Any]) -> tuple[Arrays, Arrays]:
        """The outputs and the gradients. A graph's nodes are in the message."""


def is_graph_file(target: str) -> bool:
    return target.lower().endswith(".json")


def is_model_file(target: str) -> bool:
    return target.lower().endswith(".onnx")


@contextmanager
def backend_of(url: str | None, plugins: list[Path] | None, expose_internals: bool = False) -> Iterator[Backend]:
    """The backend's own errors leave the block as CommandError."""
    if url is None:
        from app.cli.inprocess import Local, explained, load

        with explained():
            load(plugins)
            yield Local(expose_internals)
    elif plugins or expose_internals:
        raise CommandError("With --url, give --plugin and --expose-internals to that server instead.", MISUSED)
    else:
        from app.cli.remote import connected

        with connected(url) as remote:
            yield remote
