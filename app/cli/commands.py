"""Every command's arguments and help. Each imports what does its work only when it runs, so that --help is quick."""

import functools
import inspect
import io
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from app.cli.failure import MISUSED, CommandError, printable
from opserve import __version__

if TYPE_CHECKING:
    from app.cli.backend import Verb

cli = Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Plugins = Annotated[list[Path] | None, Option(metavar="FILE", help="A file of your own ops. Repeatable.")]
Url = Annotated[
    str | None, Option("--url", metavar="URL", help="Ask this server, with the key in OPSERVE_API_KEY if it is set.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Family = Annotated[str | None, Option(metavar="NAME", help="Only the ops of this family.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="The seed of the random calls.")]
Internals = Annotated[bool, Option("--expose-internals", help="Allow the names of an .onnx file's inner values.")]
Target = Annotated[
    str, Argument(metavar="TARGET", help="An op, a graph in a .json file, an .onnx file, or with --url a loaded model.")
]
Tensors = Annotated[
    list[str] | None,
    Argument(metavar="TENSOR", help="[NAME=][DTYPE:]VALUE, where VALUE is JSON or a .npy, .npz or .json file."),
]
Attrs = Annotated[list[str] | None, Option("--attr", "-a", metavar="NAME=VALUE", help="An op's attribute. Repeatable.")]
NumOutputs = Annotated[int | None, Option(metavar="N", help="How many outputs an op should give.")]
Select = Annotated[list[str] | None, Option(metavar="NAME", help="An output of a graph or model to give. Repeatable.")]
Tangents = Annotated[
    list[str] | None,
    Option("--tangent", metavar="TENSOR", help="A direction in which an input moves. Repeatable."),
]
Stacked = Annotated[bool, Option("--stacked", help="Each --tangent, or else each --grad, has an extra first axis.")]
Stops = Annotated[
    list[str] | None, Option("--stop-gradient", metavar="NAME", help="A value that no derivative passes. Repeatable.")
]
DrawSeed = Annotated[int | None, Option("--seed", metavar="N", help="Fix the draws of random ops.")]
Save = Annotated[Path | None, Option("--save", "-o", metavar="FILE", help="Write a .npz, .npy or .json file.")]

# Without this, -1.5 would be taken for an option.
_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opserve {__version__}")
        raise Exit


@cli.callback()
def _opserve(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tensor operators and their gradients, over HTTP or right here.

    The exit code is 0 for success, 1 for a refused call or a failed check, 2 for a wrong command line or file,
    and 3 if the server cannot be reached.
    """


@cli.command()
def serve(
    host: Annotated[str | None, Option(metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(metavar="N", help="The port; 0 takes a free one.  [default: 8000]")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Worker processes.  [default: by CPUs and memory]")] = None,
    models: Annotated[Path | None, Option(metavar="DIR", help="A folder of ONNX models to load.")] = None,
    watch: Annotated[bool | None, Option("--watch", help="Reload the models when their folder changes.")] = None,
    batch: Annotated[bool | None, Option("--batch", help="Run waiting requests for a model together.")] = None,
    plugin: Plugins = None,
    expose_internals: Annotated[
        bool | None, Option("--expose-internals", help="Let callers name a model's weights and inner values.")
    ] = None,
    no_auth: Annotated[bool | None, Option("--no-auth", help="Serve anyone on any address without a key.")] = None,
    access_log: Annotated[bool | None, Option("--access-log", help="Write a line of JSON for each request.")] = None,
) -> None:
    """Start the HTTP service.

    Each option is also a variable, OPSERVE_<NAME>, as are the limits. OPSERVE_API_KEY sets the key that callers send.
    SIGHUP reloads the models.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the supervisor handles it, nothing has been loaded.
    from app.cli.serving import start

    start(
        host=host,
        port=port,
        workers=workers,
        models=models,
        watch=watch,
        batch=batch,
        plugin=plugin or None,
        expose_internals=expose_internals,
        no_auth=no_auth,
        access_log=access_log,
    )


@cli.command()
def ops(
    words: Annotated[list[str] | None, Argument(metavar="WORD", help="Words to find in names and docs.")] = None,
    family: Family = None,
    as_json: AsJson = False,
    url: Url = None,
    plugin: Plugins = None,
) -> None:
    """List or search the ops."""
    from app.cli.choosing import backend_of
    from app.cli.describing import list_ops

    with backend_of(url, plugin) as backend:
        list_ops(backend.ops(" ".join(words or ()), family), as_json)


@cli.command()
def describe(
    target: Annotated[str, Argument(metavar="TARGET", help="An op, an .onnx file, or with --url a loaded model.")],
    as_json: AsJson = False,
    url: Url = None,
    plugin: Plugins = None,
    expose_internals: Internals = False,
) -> None:
    """Show what an op or a model takes and gives."""
    from app.cli.choosing import backend_of
    from app.cli.describing import show_description

    with backend_of(url, plugin, expose_internals) as backend:
        show_description(backend.describe(target), as_json)


def _compute(
    verb: "Verb",
    target: Target,
    tensors: Tensors = None,
    attr: Attrs = None,
    grad: Annotated[
        list[str] | None,
        Option("--grad", "-g", metavar="TENSOR", help="The gradient at an output; by default ones. Repeatable."),
    ] = None,
    wrt: Annotated[
        list[str] | None, Option(metavar="NAME", help="An input to differentiate by; by default all. Repeatable.")
    ] = None,
    jacobian: Annotated[bool, Option("--jacobian", help="Give whole Jacobians of the one output.")] = False,
    hessian: Annotated[
        str | None, Option(metavar="full|diagonal|trace", help="Give second derivatives too; trace is the Laplacian.")
    ] = None,
    per_sample: Annotated[
        bool, Option("--per-sample", help="Give a Jacobian or Hessian for each sample along axis 0.")
    ] = False,
    tangent: Tangents = None,
    stacked: Stacked = False,
    stop_gradient: Stops = None,
    seed: DrawSeed = None,
    num_outputs: NumOutputs = None,
    select: Select = None,
    save: Save = None,
    as_json: AsJson = False,
    url: Url = None,
    plugin: Plugins = None,
    expose_internals: Internals = False,
) -> None:
    from app.cli.choosing import backend_of
    from app.cli.computing import Call, compute

    with backend_of(url, plugin, expose_internals) as backend:
        call = Call(verb, target, tensors, attr, num_outputs, select, tangent, stacked, stop_gradient, seed)
        call = call._replace(output_grads=grad, wrt=wrt, jacobian=jacobian, hessian=hessian, per_sample=per_sample)
        compute(backend, call, save, as_json)


def _add_verb(verb: "Verb", text: str, without: Collection[str] = ()) -> None:
    """Make `_compute` a command, without some of its options."""
    command = functools.wraps(_compute)(lambda **arguments: _compute(verb, **arguments))
    kept = [x for x in inspect.signature(_compute).parameters.values() if x.name not in ("verb", *without)]
    vars(command)["__signature__"] = inspect.Signature(kept)
    command.__annotations__ = {x.name: x.annotation for x in kept}
    cli.command(verb, help=text, context_settings=_NEGATIVE_NUMBERS)(command)


_add_verb(
    "run",
    """Run an op, a graph or a model.

    \b
    opserve run LeakyRelu "[-1, 0, 2]" -a alpha=0.1
    opserve run MatMul a.npy b.npy --save product.npy
    opserve run Sin "[0, 1]" --tangent "[1, 1]"
    opserve run resnet18.onnx image=float32:cat.npy --json
    """,
    without=("grad", "wrt", "jacobian", "hessian", "per_sample"),
)
_add_verb(
    "gradient",
    """Run it, and give the gradients of its inputs too.

    \b
    opserve gradient Tanh "[0.5, -2]"
    opserve gradient Mul A=a.npy B=3 --wrt A --grad dc.npy
    opserve gradient graph.json x=x.npy --jacobian --save result.npz
    opserve gradient field.onnx points.npy --hessian trace --per-sample
    """,
)

OpNames = Annotated[
    list[str] | None,
    Argument(metavar="OP", help="Ops, or .py files of them. By default the plug-ins' ops, or else every op."),
]


@cli.command()
def check(
    names: OpNames = None, family: Family = None, seed: Seed = 0, as_json: AsJson = False, plugin: Plugins = None
) -> None:
    """Check ops against their declarations, gradients included."""
    from app.cli.checking import check_ops
    from app.cli.inprocess import chosen_ops, explained

    with explained():
        check_ops(chosen_ops(names, family, plugin), seed, as_json)


@cli.command()
def cases(
    names: OpNames = None,
    count: Annotated[int, Option("--count", "-n", min=1, metavar="N", help="Cases for each op.")] = 5,
    dtype: Annotated[str, Option(metavar="NAME", help="The inputs' dtype, wherever an op allows it.")] = "float64",
    order: Annotated[int, Option(min=1, max=2, metavar="N", help="With 2, second derivatives too.")] = 1,
    base64: Annotated[bool, Option("--base64", help="Write tensor data as base64, not as numbers.")] = False,
    family: Family = None,
    seed: Seed = 0,
    save: Annotated[Path | None, Option("--save", "-o", metavar="FILE", help="Write to this file.")] = None,
    plugin: Plugins = None,
) -> None:
    """Write seeded test cases as JSON Lines.

    Each line holds a call, its values and gradients, and a tolerance, for the test suites of other projects. An op's
    cases take turns: tails, kinks, special values, long axes, empty axes and ordinary numbers.
    """
    from app.cli.cases import write_cases
    from app.cli.inprocess import chosen_ops, explained

    with explained():
        write_cases(chosen_ops(names, family, plugin), count, dtype, seed, order, not base64, save)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)  # Docs hold signs that some terminals lack.
    try:
        cli(prog_name="opserve")
    except Exception as error:
        if os.environ.get("OPSERVE_TRACEBACK"):
            raise
        failure = _failure(error)
        print(f"opserve: {printable(str(failure))}", file=sys.stderr)
        sys.exit(failure.exit_code)


def _failure(error: Exception) -> CommandError:
    if isinstance(error, CommandError):
        return error
    if isinstance(error, MemoryError):
        return CommandError(f"This needs more memory than there is. {error}")
    if isinstance(error, OSError) and error.filename:
        return CommandError(f"{error.filename}: {error.strerror}.", MISUSED)
    if isinstance(error, OSError) and error.strerror:
        return CommandError(f"{error.strerror}.")
    return CommandError(f"Unexpected {type(error).__name__}: {error}. OPSERVE_TRACEBACK=1 shows where.")
