"""Every command's arguments and help. Each imports what does its work only when it runs, so that --help is quick."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from app.cli.failure import CommandError

cli = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


@cli.callback()
def _opserve() -> None:
    """Tensor operators and their gradients, over HTTP or right here."""


@cli.command()
def serve(
    host: Annotated[str | None, Option(metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(metavar="N", help="The port; 0 takes a free one.  [default: 8000]")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Worker processes.  [default: one for each CPU]")] = None,
    models: Annotated[Path | None, Option(metavar="DIR", help="A folder of ONNX models to load.")] = None,
    plugin: Annotated[list[Path] | None, Option(metavar="FILE", help="A file of your own ops. Repeatable.")] = None,
    expose_internals: Annotated[
        bool | None, Option("--expose-internals", help="Let callers name a model's weights and inner values.")
    ] = None,
    no_auth: Annotated[bool | None, Option("--no-auth", help="Serve anyone on any address without a key.")] = None,
    access_log: Annotated[bool | None, Option("--access-log", help="Write a line of JSON for each request.")] = None,
) -> None:
    """Start the HTTP service.

    Each option is also a variable, OPSERVE_<NAME>, as are the limits. OPSERVE_API_KEY sets the key that callers send.
    """
    from app.cli.serving import start

    start(
        host=host,
        port=port,
        workers=workers,
        models=models,
        plugin=plugin or None,
        expose_internals=expose_internals,
        no_auth=no_auth,
        access_log=access_log,
    )


def main() -> None:
    try:
        cli(prog_name="opserve")
    except CommandError as error:
        print(f"opserve: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
