"""`opserve serve`."""

from typing import Any

from pydantic import ValidationError

from app.cli.failure import MISUSED, CommandError
from app.forking import before_fork
from app.server import StartError, serve
from app.settings import Settings
from ops.graph.model import ModelError
from ops.plugins import PluginError, check_plugins, register_plugins


def start(**options: Any) -> None:
    """Serve with these settings. Those that are None come from their variables."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as failure:
        raise CommandError("\n".join(_complaint(error, given) for error in failure.errors()), MISUSED) from None
    try:
        if added := register_plugins(settings.plugin):
            before_fork(check_plugins, added)
        serve(settings)
    except (PluginError, StartError, ModelError) as error:
        raise CommandError(str(error)) from error


def _complaint(error: Any, given: dict[str, Any]) -> str:
    cause: str = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return cause
    name = error["loc"][0]
    source = f"--{name.replace('_', '-')}" if name in given else f"OPSERVE_{name.upper()}"
    return f"{source} cannot be {str(error['input'])!r}: {cause[0].lower()}{cause[1:]}."
