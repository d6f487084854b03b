"""An op, a graph or a model on a server, and the verbs that they share.

The type parameters are what each verb returns: a value from `Client`, and a coroutine from `AsyncClient`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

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


class Target(Generic[Values, Outputs, Gradients, Planned]):
    """Inputs are given by position, or as one dict by name. Other keywords are as each kind of target says."""

    def __init__(self, ask: Ask, path: str, fields: Message) -> None:
        self._ask = ask
        self._path = path
        self._fields = fields

    def __repr__(self) -> str:
        return f"<opserve target {self._path}>"

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Values:
        """The output as an array, or a tuple of them if there are several."""
        return cast(Values, self._ask(self._path, self._message(inputs, keywords, {}), read_values))

    def run(self, /, *inputs: Any, **keywords: Any) -> Outputs:
        """The outputs by name."""
        return cast(Outputs, self._ask(self._path, self._message(inputs, keywords, {}), read_outputs))

    def gradient(
        self,
        /,
        *inputs: Any,
        output_grads: Any = None,
        wrt: Wrt = None,
        jacobian: bool = False,
        gradients_only: bool = False,
        **keywords: Any,
    ) -> Gradients:
        """The outputs, and the gradients of `wrt`: by default, of every differentiable input.

        `output_grads` is one array, a list or a dict by name. Without it the gradient is that of the outputs' sum.
        With `jacobian`, each gradient is a whole Jacobian: the output's shape followed by the input's.
        `gradients_only` leaves the outputs out, which saves computing and sending them.
        """
        message = self._message(inputs, keywords, _question(output_grads, wrt, jacobian, gradients_only))
        return cast(Gradients, self._ask(f"{self._path}/gradient", message, read_result))

    def plan(
        self,
        /,
        *inputs: Any,
        output_grads: Any = None,
        wrt: Wrt = None,
        jacobian: bool = False,
        gradients_only: bool = False,
        **keywords: Any,
    ) -> Planned:
        """Shapes and cost, with nothing computed. A `Spec` can stand for an input. `wrt` adds the backward pass."""
        message = self._message(inputs, keywords, _question(output_grads, wrt, jacobian, gradients_only))
        return cast(Planned, self._ask(f"{self._path}/plan", message, read_plan))

    def _message(self, inputs: tuple[Any, ...], keywords: dict[str, Any], question: Message) -> Message:
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], dict) else inputs
        # The inputs come last, since the server aligns the end of a body.
        return {**self._fields, **question, **self._arguments(given, keywords)}

    def _arguments(self, inputs: Any, keywords: dict[str, Any]) -> Message:
        """Keywords are inputs by name, but for `outputs`, which chooses the outputs."""
        chosen = {} if (outputs := keywords.pop("outputs", None)) is None else {"outputs": listed(outputs)}
        if type(inputs) is not tuple or not inputs:
            return {**chosen, "inputs": dict(inputs) | keywords}
        if keywords:
            raise ArgumentError(f"Give the inputs all by position or all by name. {next(iter(keywords))!r} is a name.")
        return {**chosen, "inputs": inputs}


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


def _question(output_grads: Any, wrt: Wrt, jacobian: bool, gradients_only: bool) -> Message:
    return {"wrt": listed(wrt), "jacobian": jacobian, "gradients_only": gradients_only, "output_grads": output_grads}
