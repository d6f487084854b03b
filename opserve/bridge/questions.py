"""Each derivative of a served function as one kind of question, whose own derivatives are questions again.

A derivative is linear in each of its directions among the inputs, and in the weights on the outputs. A question fills
all of those places but one, and asks for that one:

| left open | given besides the inputs | the answer |
| --- | --- | --- |
| the weights | nothing | the value |
| the weights | a direction | a Jacobian-vector product |
| the weights | two directions | the second derivative along both |
| a direction | weights | a gradient |
| a direction | weights and a direction | a Hessian-vector product |

The directions are interchangeable, so either mode only fills the open place and opens another.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from opserve.bridge.call import AnyTarget, Call
from opserve.client.errors import ArgumentError, OrderError

Tensor = TypeVar("Tensor")
Item = TypeVar("Item")

HIGHEST_ORDER = 2


def past_the_highest_order() -> OrderError:
    return OrderError(
        f"A served function has derivatives up to order {HIGHEST_ORDER}, and this needs a higher one. "
        "A graph that holds gradient ops is such a function too, and starts at a higher order."
    )


class Form(NamedTuple):
    """A question without its tensors."""

    call: Call
    groups: tuple[tuple[int, ...], ...]
    """The inputs that have a tensor; then, if `weighted`, the outputs with a weight; then each direction's inputs."""
    weighted: bool = False
    results: tuple[int, ...] = ()
    """The inputs, if `weighted`, or else the outputs, that a derivative has results for."""
    mapped: int = 0
    """How many axes `vmap` has put before each tensor's own. Where it does not map a tensor, that axis has size 1."""

    @property
    def order(self) -> int:
        return len(self.groups) - 1

    def grouped(self, items: Iterable[Item]) -> list[dict[int, Item]]:
        """One item for each tensor, in its group."""
        remaining = iter(items)
        return [dict(zip(group, remaining, strict=False)) for group in self.groups]

    def numbered(self, results: Sequence[Item]) -> dict[int, Item]:
        """One item for each result, under the input or output that it is for."""
        return dict(zip(self.results, results, strict=True) if self.order else enumerate(results))

    def asking(
        self, groups: Sequence[Mapping[int, Tensor]], weighted: bool, results: Iterable[int]
    ) -> "Question[Tensor]":
        form = Form(self.call, tuple(map(tuple, groups)), weighted, tuple(results), self.mapped)
        if form.order > HIGHEST_ORDER:
            raise past_the_highest_order()
        return Question(form, [tensor for group in groups for tensor in group.values()])


class Question(NamedTuple, Generic[Tensor]):
    form: Form
    tensors: Sequence[Tensor]

    def forward(self, tangents: Sequence[Tensor | None], results: Sequence[int]) -> list["Question[Tensor]"]:
        """Questions whose answers add up to the tangents of these results. A tensor without a tangent stands still."""
        form, groups, terms = self.form, self.form.grouped(self.tensors), []
        for index, group in enumerate(form.grouped(tangents)):
            if results and (moving := _present(group)):
                changed = [*groups[:index], moving, *groups[index + 1 :]] if index else [*groups, moving]
                terms.append(form.asking(changed, form.weighted, results))
        return terms

    def backward(
        self, gradients: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> list[tuple[list[int], "Question[Tensor]"]]:
        """Given each result's gradient: the places of some `needed` tensors, with the question that gives theirs."""
        form, groups, parts = self.form, self.form.grouped(self.tensors), []
        arriving = _present(form.numbered(gradients))
        for index, places in enumerate(form.grouped(range(len(self.tensors)))):
            if arriving and (opened := {k: place for k, place in places.items() if needed[place]}):
                others = [group for other, group in enumerate(groups) if other not in (0, index)]
                filled = [*others, arriving] if form.weighted else [arriving, *others]
                opens_weights = form.weighted and index == 1
                parts.append((list(opened.values()), form.asking([groups[0], *filled], not opens_weights, opened)))
        return parts


def _present(group: Mapping[int, Tensor | None]) -> dict[int, Tensor]:
    return {k: tensor for k, tensor in group.items() if tensor is not None}


def value_question(
    target: AnyTarget, arguments: Sequence[Any], keywords: Mapping[str, Any], is_tensor: Callable[[Any], bool]
) -> Question[Any]:
    """A call as the user wrote it. Whatever is not the framework's tensor is a constant, or the target's keyword."""
    named = {name: value for name, value in keywords.items() if is_tensor(value)}
    others = {name: value for name, value in keywords.items() if name not in named}
    if len(arguments) == 1 and isinstance(arguments[0], dict):
        named, arguments = arguments[0] | named, ()
    if arguments and named:
        raise ArgumentError(f"Give the inputs all by position or all by name. {next(iter(named))!r} is a name.")
    inputs = [*arguments, *named.values()]
    tensors = {k: x for k, x in enumerate(inputs) if is_tensor(x)}
    call = Call(target, list(named), [None if k in tensors else x for k, x in enumerate(inputs)], others)
    return Question(Form(call, (tuple(tensors),)), list(tensors.values()))
