"""The fields of each /v1 request, which JSON and msgpack share. `opserve.wire` reads the tensors in them."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired, Required, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from ops.core.errors import OpError, quoted, suggestion
from ops.core.seeds import MAX_SEED
from ops.graph import wanted

_STRICT = ConfigDict(extra="forbid", strict=True)
_MAX_LISTED_ERRORS = 1000
MAX_NAMES = 10_000
SUFFIXES: dict[wanted.Field, str] = {
    "outputs": "",
    "gradients": "_grad",
    "tangents": "_tangent",
    "gradient_tangents": "_grad_tangent",
    "hessians": "_hessian",
}
"""What tells a reply's fields apart where all tensors share one list of names, as under /v2 and in a .npz file."""
PARAMETER_FIELDS = ("stacked", "jacobian", "hessian", "per_sample", "stop_gradients", "seed")
"""The fields that /v2 takes as parameters."""


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _name_or_position(value: Any) -> Any:
    if type(value := _whole(value)) not in (str, int):
        raise ValueError("it must be a name or a position")
    return value


Name = Annotated[str, Field(max_length=1000)]
Names = Annotated[list[Name], Field(max_length=MAX_NAMES, fail_fast=True)]
Slots = Annotated[list[Name | None], Field(max_length=MAX_NAMES, fail_fast=True)]


@with_config(_STRICT)
class Node(TypedDict):
    op: NotRequired[Name]
    model: NotRequired[Name]
    inputs: NotRequired[Slots | None]
    outputs: Annotated[Slots, Field(min_length=1)]
    attrs: NotRequired[dict[str, Any] | None]
    name: NotRequired[Name | None]


@with_config(_STRICT)
class Common(TypedDict, total=False):
    inputs: Any
    encoding: Literal["list", "base64"] | None
    tangents: Any
    stacked: bool | None
    seed: Annotated[int, Field(ge=0, le=MAX_SEED), BeforeValidator(_whole)] | None


class OpCall(Common, total=False):
    attrs: dict[str, Any] | None
    num_outputs: Annotated[int, Field(ge=1), BeforeValidator(_whole)] | None


class GraphCall(Common, total=False):
    nodes: Required[Annotated[list[Node], Field(fail_fast=True)]]
    outputs: Required[Annotated[Names, Field(min_length=1)]]
    stop_gradients: Names | None


class ModelCall(Common, total=False):
    outputs: Names | None
    stop_gradients: Names | None


@with_config(_STRICT)
class Differentiation(TypedDict, total=False):
    wrt: (
        Annotated[list[Annotated[Any, BeforeValidator(_name_or_position)]], Field(max_length=MAX_NAMES, fail_fast=True)]
        | None
    )
    output_grads: Any
    jacobian: bool | None
    gradients_only: bool | None
    hessian: wanted.Hessian | None
    per_sample: bool | None


class OpGradient(OpCall, Differentiation): ...


class GraphGradient(GraphCall, Differentiation): ...


class ModelGradient(ModelCall, Differentiation): ...


@functools.cache
def _validator(envelope: type) -> Callable[[Any], Any]:
    return TypeAdapter(envelope).validator.validate_python


def validated(envelope: type, message: Any) -> Any:
    """The message, checked against a TypedDict. Raises an error about the first field that does not fit."""
    try:
        return _validator(envelope)(message)
    except ValidationError as failure:
        if failure.error_count() > _MAX_LISTED_ERRORS:  # Only unknown fields are not cut short, and listing is slow.
            raise OpError("unknown_field", f"An object has more than {_MAX_LISTED_ERRORS} unknown fields.") from None
        errors = failure.errors(include_url=False, include_input=False)
    # A misspelt field is also a missing one, and the misspelling is the cause.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    loc = error["loc"]
    if not loc:
        raise OpError("invalid_request", 'The body must be an object, such as {"inputs": […]}.')
    if error["type"] == "extra_forbidden":
        fields = get_type_hints(envelope) if len(loc) == 1 else get_type_hints(Node) if loc[0] == "nodes" else {}
        hint = where_it_belongs(str(loc[-1])) or suggestion(str(loc[-1]), fields)
        known = f"{hint} The fields here are {', '.join(fields)}." if fields else ""
        raise OpError("unknown_field", f"There is no field {quoted(loc[-1])}.{known}", loc)
    if error["type"] == "missing":
        raise OpError("missing_field", f"The field {quoted(loc[-1])} is missing.", loc)
    cause = error["msg"].removeprefix("Value error, ")
    detail = f"{quoted('.'.join(map(str, loc)))} is invalid: {cause[0].lower()}{cause[1:]}."
    if error["type"] == "string_type" and loc[::2] == ("nodes", "inputs"):
        detail += (
            " A node's inputs are names. Give a constant a name among the graph's inputs, such as"
            ' "inputs": {"two": 2}, or make it with a Constant node.'
        )
    raise OpError("invalid_request", detail, loc)


def where_it_belongs(name: str) -> str:
    """A sentence, led by a space, if `name` is a field that asks for a derivative. It stands in the wrong place."""
    if name == "stop_gradients":
        return " stop_gradients is a field of graphs and models. For one op, choose the inputs with wrt."
    if name in Differentiation.__annotations__:
        return f" {name} is a field at the top of a request to /gradient or /plan."
    return f" {name} is a field at the top of a request." if name in ("tangents", "stacked", "seed") else ""
