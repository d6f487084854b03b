"""An op, a graph or a model on a server, and the verbs that they share.

The type parameters are what each verb returns: a value from `Client`, and a coroutine from `AsyncClient`.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, Literal, Self, TypeVar, cast

from opserve.client.errors import ArgumentError
from opserve.client.replies import read_document, read_outputs, read_plan, read_result, read_values
from opserve.client.requests import listed

Values = TypeVar("Values")
Outputs = TypeVar("Outputs")
Gradients = TypeVar("Gradients")
Planned = TypeVar("Planned")
Document = TypeVar("Document")

Message = Mapping[str, Any]
Reader = Callable[[memoryview], Any]
Ask = Callable[[str, Message | None, Reader], Any]
"""Sends the message to a path, or gets the path if there is none, and reads the reply."""
Wrt = str | int | Sequence[str | int] | None
Hessian = Literal["full", "diagonal", "trace"]

_VERBS_TAKING = {
    **dict.fromkeys(("output_grads", "wrt", "jacobian", "hessian", "per_sample", "gradients_only"), "gradient()"),
    **dict.fromkeys(("tangents", "stacked"), "jvp(), hvp() and gradient()"),
}
"""The keywords that ask for a derivative, each with the verbs that take it."""

recorder: ContextVar[Callable[..., dict[str, Any] | None] | None] = ContextVar("recorder", default=None)
"""Set while a function is traced. It gives a call's outputs by name, or None for one that is to be sent as usual."""


class Target(Generic[Values, Outputs, Gradients, Planned]):
    """Inputs are given by position, or as one dict by name. Other keywords are as each kind of target says."""

    def __init__(self, ask: Ask, path: str, fields: Message) -> None:
        self._ask = ask
        self._path = path
        self._fields = fields

    def __repr__(self) -> str:
        return f"<opserve target {self._path}>"

    def seeded(self, seed: int) -> Self:
        """The same target, with this `seed` in every request."""
        target = copy.copy(self)
        target._fields = {**self._fields, "seed": seed}
        return target

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Values:
        """The output as an array, or a tuple of them if there are several."""
        if (record := recorder.get()) and (outputs := record(self, inputs, keywords)) is not None:
            values = tuple(outputs.values())
            return cast(Values, values[0] if len(values) == 1 else values)
        return cast(Values, self._send(self._path, self._message(inputs, keywords, {}), read_values))

    def run(self, /, *inputs: Any, **keywords: Any) -> Outputs:
        """The outputs by name."""
        if (record := recorder.get()) and (outputs := record(self, inputs, keywords)) is not None:
            return cast(Outputs, outputs)
        return cast(Outputs, self._send(self._path, self._message(inputs, keywords, {}), read_outputs))

    def gradient(
        self,
        /,
        *inputs: Any,
        output_grads: Any = None,
        wrt: Wrt = None,
        tangents: Any = None,
        stacked: bool = False,
        jacobian: bool = False,
        hessian: Hessian | None = None,
        per_sample: bool = False,
        gradients_only: bool = False,
        **keywords: Any,
    ) -> Gradients:
        """The outputs, and the gradients of `wrt`: by default, of every differentiable input.

        `output_grads` is one array, a list or a dict by name. Without it the gradient is that of the outputs' sum.
        `tangents`, `jacobian` and `hessian` ask for what `hvp` and the verbs of those names give.
        With `stacked`, each tangent or, if there are none, each output gradient has an extra first axis.
        With `per_sample`, axis 0 holds independent samples, and each gets its own Jacobian or Hessian.
        `gradients_only` leaves the outputs out, which saves computing and sending them.
        """
        question = _question(
            wrt=wrt,
            stacked=stacked,
            jacobian=jacobian,
            hessian=hessian,
            per_sample=per_sample,
            gradients_only=gradients_only,
            output_grads=output_grads,
            tangents=tangents,
        )
        message = self._message(inputs, keywords, question)
        return cast(Gradients, self._send(f"{self._path}/gradient", message, read_result))

    def jvp(self, /, *inputs: Any, tangents: Any, stacked: bool = False, **keywords: Any) -> Gradients:
        """The outputs, and in `tangents` how each moves as the inputs move along theirs: Jacobian-vector products.

        `tangents` is one array, a list or a dict by name. Inputs that it leaves out stand still.
        """
        message = self._message(inputs, keywords, _question(stacked=stacked, tangents=_required(tangents)))
        return cast(Gradients, self._send(self._path, message, read_result))

    def hvp(self, /, *inputs: Any, tangents: Any, **keywords: Any) -> Gradients:
        """What `gradient` and `jvp` give, and Hessian-vector products in `gradient_tangents`."""
        return self.gradient(*inputs, tangents=_required(tangents), **keywords)

    def jacobian(self, /, *inputs: Any, **keywords: Any) -> Gradients:
        """The one output, and in `gradients` its Jacobians, each of its shape followed by the input's."""
        return self.gradient(*inputs, **{"jacobian": True, **keywords})

    def hessian(self, /, *inputs: Any, hessian: Hessian = "full", **keywords: Any) -> Gradients:
        """What `gradient` gives, and in `hessians` the second derivatives: all, their diagonal, or its sum."""
        return self.gradient(*inputs, hessian=hessian, **keywords)

    def plan(self, /, *inputs: Any, **keywords: Any) -> Planned:
        """Shapes and cost, with nothing computed. A `Spec` can stand for a tensor.

        It takes the keywords of `gradient`. `wrt`, or any other that `jvp` lacks, adds the backward pass.
        """
        question = _question(**{field: keywords.pop(field) for field in _VERBS_TAKING if field in keywords})
        return cast(Planned, self._send(f"{self._path}/plan", self._message(inputs, keywords, question), read_plan))

    def _send(self, path: str, message: Message, read: Reader) -> Any:
        return self._ask(path, message, read)

    def _message(self, inputs: tuple[Any, ...], keywords: dict[str, Any], question: Message) -> Message:
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], dict) else inputs
        # The inputs come last, since the server aligns the end of a body.
        return {**self._fields, **question, **self._arguments(given, keywords)}

    def _arguments(self, inputs: Any, keywords: dict[str, Any]) -> Message:
        """Keywords are inputs by name, but for `outputs`, which chooses the outputs, `stop_gradients` and `seed`."""
        names = {field: keywords.pop(field, None) for field in ("outputs", "stop_gradients")}
        chosen = {field: listed(value) for field, value in names.items() if value is not None}
        if (seed := keywords.pop("seed", None)) is not None:
            chosen["seed"] = seed
        for name in keywords:
            if name in _VERBS_TAKING:
                raise ArgumentError(
                    f"{name}= is a keyword of {_VERBS_TAKING[name]}, not of this verb. "
                    "An input of that name goes in a dict."
                )
        if type(inputs) is not tuple or not inputs:
            return {**chosen, "inputs": dict(inputs) | keywords}
        if keywords:
            raise ArgumentError(f"Give the inputs all by position or all by name. {next(iter(keywords))!r} is a name.")
        return {**chosen, "inputs": inputs}


class Graph(Target[Values, Outputs, Gradients, Planned]):
    def _arguments(self, inputs: Any, keywords: dict[str, Any]) -> Message:
        """By position, the inputs are the names that no other node writes, in the order of their first use."""
        message = super()._arguments(inputs, keywords)
        if type(message["inputs"]) is not tuple:
            return message
        nodes = self._fields["nodes"]
        writers = {name: node for node in reversed(nodes) for name in node.get("outputs", ())}
        read = [name for node in nodes for name in node.get("inputs") or () if name and writers.get(name, node) is node]
        if len(names := list(dict.fromkeys(read))) != len(inputs):
            raise ArgumentError(f"The graph takes the inputs {names}, but got {len(inputs)} by position.")
        return {**message, "inputs": dict(zip(names, inputs, strict=True))}


class Named(Target[Values, Outputs, Gradients, Planned], Generic[Values, Outputs, Gradients, Planned, Document]):
    """A target that the server knows by name."""

    def describe(self) -> Document:
        return cast(Document, self._ask(self._path, None, read_document))


class Op(Named[Values, Outputs, Gradients, Planned, Document]):
    def _arguments(self, inputs: Any, keywords: dict[str, Any]) -> Message:
        """Keywords are attributes, but for `num_outputs`, which asks for optional or variadic outputs."""
        if not keywords:
            return {"inputs": inputs}
        return {"num_outputs": keywords.pop("num_outputs", None), "attrs": keywords, "inputs": inputs}


def _question(wrt: Wrt = None, **fields: Any) -> Message:
    fields = {"wrt": listed(wrt), **fields}
    return {field: value for field, value in fields.items() if value is not None and value is not False}


def _required(tangents: Any) -> Any:
    given = (
        tangents.values() if isinstance(tangents, dict) else tangents if type(tangents) in (list, tuple) else [tangents]
    )
    if all(tangent is None for tangent in given):
        raise ArgumentError("tangents holds no direction. Give one for at least one input.")
    return tangents
