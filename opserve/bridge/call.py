"""One call of a target with its inputs numbered, and the requests that it and its derivatives make."""

import contextlib
import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.client.errors import ArgumentError
from opserve.client.requests import Spec
from opserve.client.targets import Target
from opserve.dtypes import Array, DType

AnyTarget = Target[Any, Any, Any, Any]
Group = Mapping[int, Array]
"""Arrays by the number of an input or an output."""


class Call:
    """It keeps the constant inputs. Each request is given the others."""

    def __init__(
        self, target: AnyTarget, names: Sequence[str], constants: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._target = target
        self._names = names
        self._constants = constants
        self._keywords = keywords
        self._planned: list[Spec] | None = None
        self._dtypes: list[DType] = []
        """The outputs', as the service has them. JAX may hold one in fewer bits."""
        self._turn: contextlib.AbstractContextManager[Any] = threading.Lock()
        """Requests go one at a time until the seed is known, or that there is none. JAX makes them from threads."""

    def __repr__(self) -> str:
        return repr(self._target)

    def _ask(self, verb: str, inputs: Mapping[int, Any], **fields: Any) -> Any:
        given = [inputs.get(k, constant) for k, constant in enumerate(self._constants)]
        arguments = [dict(zip(self._names, given, strict=True))] if self._names else given
        with self._turn:
            reply = getattr(self._target, verb)(*arguments, **self._keywords, **fields)
            if inspect.iscoroutine(reply):
                reply.close()
                raise ArgumentError("A framework cannot await a call. Wrap a target of Client, not of AsyncClient.")
            if (seed := getattr(reply, "seed", None)) is not None:  # Its derivatives are those of this draw.
                self._target = self._target.seeded(seed)
            if seed is not None or verb == "run":
                self._turn = contextlib.nullcontext()
        if outputs := reply if verb == "run" else reply.outputs:
            self._dtypes = [y.dtype for y in outputs.values()]
        return reply

    def _by_input(self, arrays: Group) -> Any:
        return {self._names[k]: x for k, x in arrays.items()} if self._names else _in_order(arrays)

    def planned(self, inputs: Mapping[int, Spec]) -> list[Spec]:
        """The outputs' dtypes and shapes."""
        if self._planned is None:
            self._planned = list(self._ask("plan", inputs).outputs.values())
        return self._planned

    def value(self, inputs: Group) -> list[Array]:
        return list(self._ask("run", inputs).values())

    def tangents(self, outputs: Sequence[int], groups: Sequence[Group], stacked: bool) -> list[Array]:
        inputs, direction = groups
        result = self._ask("jvp", inputs, tangents=self._by_input(direction), stacked=stacked)
        names = list(result.outputs)
        return [result.tangents[names[k]] for k in outputs]

    def gradients(self, wrt: Sequence[int], groups: Sequence[Group], stacked: bool) -> list[Array]:
        """The gradients or, if a direction follows the inputs and the weights, their tangents."""
        inputs, weights, *direction = groups
        weights = {k: x.astype(self._dtypes[k], copy=False) for k, x in weights.items()}
        result = self._ask(
            "gradient",
            inputs,
            wrt=[self._names[k] if self._names else k for k in wrt],
            output_grads=_in_order(weights),
            tangents=self._by_input(direction[0]) if direction else None,
            stacked=stacked,
            gradients_only=True,
        )
        return list((result.gradient_tangents if direction else result.gradients).values())


def _in_order(arrays: Group) -> list[Array | None]:
    return [arrays.get(k) for k in range(max(arrays) + 1)]
