"""The three verbs in process, on NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from ops.core.errors import OpError
from ops.core.registry import find
from ops.core.seeds import Seed
from ops.core.spec import Tensor
from ops.graph.graph import Graph, graph_of_op
from ops.graph.plan import Plan, get_plan
from ops.graph.wanted import Field, Hessian, Key, Wanted
from ops.runtime.budget import Budget
from opserve.dtypes import Array

_VALUE = Wanted()
_FIELDS = get_args(Field)


class Result(NamedTuple):
    """Each field is empty unless it was asked for."""

    outputs: dict[str, Array]
    gradients: dict[str, Array]
    tangents: dict[str, Array]
    gradient_tangents: dict[str, Array]
    hessians: dict[str, Array]


class Function:
    """A graph, or one op with its attributes, ready to be called again and again. `seed` fixes its draws."""

    def __init__(self, graph: Graph, budget: Budget | None = None, seed: int | None = None) -> None:
        self.graph = graph
        self._budget = budget or Budget()
        self._seed = None if seed is None else Seed(seed)

    def _named(self, inputs: Sequence[Any] | Mapping[str, Any]) -> Mapping[str, Any]:
        # Asking whether a list is a Mapping would take a tenth of a small call.
        if not isinstance(inputs, (list, tuple)) and isinstance(inputs, Mapping):
            return inputs
        names = self.graph.inputs
        if len(inputs) != len(names):
            inputs = [x for x in inputs if x is not None]
            if len(inputs) != len(names):
                raise OpError("arity", f"There are {len(inputs)} inputs for {len(names)} names.", ("inputs",))
        return dict(zip(names, inputs))  # noqa: B905

    def _checked_plan(
        self, wanted: Wanted, inputs: Mapping[str, Array], seeds: Mapping[Key, Array], tangents: Mapping[Key, Array]
    ) -> Plan:
        plan = get_plan(self.graph, wanted, inputs, seeds, self._budget, tangents, self._seed)
        self._budget.check(plan.memory, plan.work)
        return plan

    def run(self, inputs: Sequence[Array | None] | Mapping[str, Array], overwrite: bool = False) -> dict[str, Array]:
        """The outputs, which may be views of the inputs. `overwrite` gives up the inputs, which must not overlap."""
        named = self._named(inputs)
        plan = self._checked_plan(_VALUE, named, {}, {})
        return dict(zip(plan.outputs, plan.run([*named.values()], overwrite, self._seed)))  # noqa: B905

    def gradient(
        self,
        inputs: Sequence[Array | None] | Mapping[str, Array],
        output_grads: Mapping[Any, Array] | None = None,
        wrt: Sequence[Key] | None = None,
        jacobian: bool = False,
        *,
        tangents: Mapping[Any, Array] | None = None,
        stacked: bool = False,
        hessian: Hessian | None = None,
        per_sample: bool = False,
        stop_gradients: Sequence[str] = (),
    ) -> Result:
        by = None if wrt is None else tuple(wrt)
        wanted = Wanted(None, True, by, jacobian, False, stacked, hessian, per_sample, tuple(stop_gradients))
        return self.answer(wanted, inputs, output_grads, tangents)

    def jvp(
        self,
        inputs: Sequence[Array | None] | Mapping[str, Array],
        tangents: Mapping[Any, Array],
        *,
        stacked: bool = False,
        stop_gradients: Sequence[str] = (),
    ) -> Result:
        """The outputs and their tangents, with no backward pass."""
        return self.answer(Wanted(stacked=stacked, stop_gradients=tuple(stop_gradients)), inputs, None, tangents)

    def answer(
        self,
        wanted: Wanted,
        inputs: Sequence[Array | None] | Mapping[str, Array],
        output_grads: Mapping[Any, Array] | None = None,
        tangents: Mapping[Any, Array] | None = None,
    ) -> Result:
        named, seeds, tangents = self._named(inputs), output_grads or {}, tangents or {}
        plan = self._checked_plan(wanted, named, seeds, tangents)
        feeds = [*named.values(), *seeds.values(), *tangents.values()]
        results, names = iter(plan.run(feeds, seed=self._seed)), plan.names
        return Result._make([dict(zip(names[field], results)) if field in names else {} for field in _FIELDS])  # noqa: B905

    def plan(self, inputs: Sequence[Tensor | None] | Mapping[str, Tensor], differentiate: bool = False) -> Plan:
        wanted = Wanted(differentiate=differentiate)
        return get_plan(self.graph, wanted, self._named(inputs), {}, self._budget, seed=self._seed)


def bind(
    name: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any], output_count: int | None = None
) -> Function:
    """The op as a function of inputs like these."""
    return Function(graph_of_op(find(name), [x is not None for x in inputs], attrs, output_count))


def run(name: str, /, *inputs: Array | None, output_count: int | None = None, **attrs: Any) -> list[Array]:
    """The outputs of one op."""
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    return list(bind(name, arrays, attrs, output_count).run(arrays).values())


def gradient(
    name: str,
    /,
    *inputs: Array | None,
    output_grads: Mapping[Any, Array] | None = None,
    wrt: Sequence[Key] | None = None,
    output_count: int | None = None,
    **attrs: Any,
) -> Result:
    """The outputs of one op, and the gradients of its inputs."""
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    return bind(name, arrays, attrs, output_count).gradient(arrays, output_grads, wrt)
