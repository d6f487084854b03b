"""The commands' work, done by a server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from app.cli.backend import Description, Results, Verb, is_graph_file, is_model_file
from app.cli.failure import MISUSED, UNREACHABLE, CommandError
from opserve import AccessError, ArgumentError, Client, StatusError, TransportError


class Remote:
    def __init__(self, client: Client) -> None:
        self._client = client

    def _is_model(self, target: str) -> bool:
        if is_model_file(target):
            hint = f"name the model as the server does, perhaps {Path(target).stem!r}"
            raise CommandError(f"A server takes no model file. Leave out --url, or {hint}.", MISUSED)
        return any(model["name"] == target for model in self._client.models())

    def ops(self, q: str, family: str | None) -> list[Description]:
        return self._client.ops(q, family)

    def describe(self, target: str) -> Description:
        return (self._client.model(target) if self._is_model(target) else self._client.op(target)).describe()

    def answer(self, target: str, verb: Verb, message: dict[str, Any]) -> tuple[Results, int | None]:
        path = "/v1/graph"
        if not is_graph_file(target):
            path = f"/v1/{'models' if self._is_model(target) else 'ops'}/{quote(target, safe='', errors='replace')}"
        result = self._client.post(path if verb == "run" else f"{path}/{verb}", message)
        return result.fields(), result.seed


@contextmanager
def connected(url: str) -> Iterator[Remote]:
    try:
        with Client(url, api_key=os.environ.get("OPSERVE_API_KEY"), retries=2) as client:
            yield Remote(client)
    except ArgumentError as error:
        raise CommandError(str(error), MISUSED) from error
    except TransportError as error:
        raise CommandError(str(error), UNREACHABLE) from error
    except AccessError as error:
        raise CommandError(f"{error} This command sends the key in OPSERVE_API_KEY.") from error
    except StatusError as error:
        raise CommandError.at(error.code, error.detail, error.loc) from error
