"""Where a command's work is done: in this process, or by a server."""

from typing import Any, Literal, Protocol

from opserve.dtypes import Array

Verb = Literal["run", "gradient"]
Arrays = dict[str, Array]
Results = dict[str, Arrays]
"""By the fields of a reply."""
Description = dict[str, Any]


class Backend(Protocol):
    def ops(self, q: str, family: str | None) -> list[Description]: ...

    def describe(self, target: str) -> Description: ...

    def answer(self, target: str, verb: Verb, message: dict[str, Any]) -> tuple[Results, int | None]:
        """The results, and the seed if anything was drawn. A graph's nodes are in the message."""


def is_graph_file(target: str) -> bool:
    return target.lower().endswith(".json")


def is_model_file(target: str) -> bool:
    return target.lower().endswith(".onnx")
