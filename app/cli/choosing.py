"""Choosing a command's backend. Each is imported only when chosen, since a remote one needs none of the ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.cli.backend import Backend
from app.cli.failure import MISUSED, CommandError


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
