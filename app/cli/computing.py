"""`opserve run` and `opserve gradient`: a command line as a request."""

from pathlib import Path
from typing import Any, NamedTuple

from app.cli.backend import Backend, Verb, is_graph_file
from app.cli.failure import MISUSED, CommandError
from app.cli.reading import as_sent, read_attrs, read_json, read_tensors
from app.cli.results import check_destination, print_results, save_results
from app.cli.terminal import working
from app.envelope import Differentiation
from ops.core.errors import quoted, suggestion


class Call(NamedTuple):
    """As typed."""

    verb: Verb
    target: str
    tensors: list[str] | None
    attrs: list[str] | None
    num_outputs: int | None
    outputs: list[str] | None
    tangents: list[str] | None
    stacked: bool
    stop_gradients: list[str] | None
    seed: int | None
    output_grads: list[str] | None = None
    wrt: list[str] | None = None
    jacobian: bool = False
    hessian: str | None = None
    per_sample: bool = False


def compute(backend: Backend, call: Call, save: Path | None, as_json: bool) -> None:
    if save is not None:
        check_destination(save)
    message = _message(backend, call)
    with working(call.target):
        results, seed = backend.answer(call.target, call.verb, message)
    if save is not None:
        save_results(save, results, seed)
    if as_json or save is None:
        print_results(results, seed, as_json)


def _message(backend: Backend, call: Call) -> dict[str, Any]:
    message = _graph(call.target, call.verb) if is_graph_file(call.target) else {}
    positional, named = read_tensors(call.tensors)
    if positional and is_graph_file(call.target):
        raise CommandError("A graph's inputs are given by name, such as x=x.npy.", MISUSED)
    if positional and named:
        named = _by_name(positional, named, backend.describe(call.target)["inputs"])
    if named and isinstance(message.get("inputs"), dict):
        _refuse_unread(named, message)
        named = message["inputs"] | named
    seeds, tangents = _directions(call.output_grads, "--grad"), _directions(call.tangents, "--tangent")
    # A question that is asked here overrides those in a graph's file that do not go with it.
    overridden: list[str] = []
    if call.jacobian:
        overridden = ["output_grads", "tangents", "stacked", "hessian"]
    elif seeds or tangents or call.hessian:
        overridden = ["jacobian"] if call.hessian or message.get("hessian") else ["jacobian", "per_sample"]
    message = {field: value for field, value in message.items() if field not in overridden}
    typed = {
        "attrs": read_attrs(call.attrs),
        "outputs": call.outputs,
        "wrt": call.wrt,
        "jacobian": call.jacobian,
        "hessian": call.hessian,
        "per_sample": call.per_sample,
        "stacked": call.stacked,
        "stop_gradients": call.stop_gradients,
        "output_grads": seeds,
        "tangents": tangents,
        # In a request several bare numbers may be meant as one list. Here they cannot be.
        "inputs": named or [{"data": x} if type(x) in (int, float, bool) else x for x in positional],
    }
    numbers = {field: x for field, x in (("num_outputs", call.num_outputs), ("seed", call.seed)) if x is not None}
    return message | numbers | {field: value for field, value in typed.items() if value}


def _directions(arguments: list[str] | None, option: str) -> list[Any] | dict[str, Any]:
    positional, named = read_tensors(arguments)
    if positional and named:
        raise CommandError(f"Give every {option} by position, or every one by name.", MISUSED)
    return named or positional


def _by_name(positional: list[Any], named: dict[str, Any], ports: list[dict[str, Any]]) -> dict[str, Any]:
    first = {port["name"]: tensor for port, tensor in zip(ports, positional, strict=False)}
    if len(first) < len(positional):
        raise CommandError("Give these inputs all by position, or all by name.", MISUSED)
    if twice := [name for name in first if name in named]:
        raise CommandError(f"The input {quoted(twice[0])} is given both by position and by name.", MISUSED)
    return first | named


def _refuse_unread(named: dict[str, Any], graph: dict[str, Any]) -> None:
    """A misspelt name would leave the file's own value in force."""
    try:
        read = [*graph["inputs"], *graph["outputs"], *(x for node in graph["nodes"] for x in node.get("inputs") or ())]
        unread = named.keys() - read
    except (KeyError, TypeError, AttributeError):
        return  # The graph is malformed, and will be refused for that.
    if unread:
        hint = suggestion(min(unread), [name for name in read if isinstance(name, str)])
        raise CommandError(f"The graph has no input {quoted(min(unread))}.{hint}", MISUSED)


def _graph(file: str, verb: Verb) -> dict[str, Any]:
    """A graph's file is a request to /v1/graph or /v1/graph/gradient, whose inputs may be left to the command line."""
    request = read_json(file)
    if not isinstance(request, dict) or "nodes" not in request:
        raise CommandError(f'{file} is not a graph, which reads {{"nodes": […], "outputs": […]}}.', MISUSED)
    for field in ("inputs", "output_grads", "tangents"):
        if isinstance(tensors := request.get(field), dict):
            request[field] = {name: as_sent(tensor, f"{quoted(name)} in {file}") for name, tensor in tensors.items()}
        elif isinstance(tensors, list):
            request[field] = [as_sent(tensor, f"{field} in {file}") for tensor in tensors]
    unused = [*Differentiation.__annotations__] if verb == "run" else []
    if verb == "run" and request.get("output_grads") and not request.get("tangents"):
        unused.append("stacked")
    return {field: value for field, value in request.items() if field not in unused}
