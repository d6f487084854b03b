"""The three verbs on the three targets, free of any transport: an envelope becomes a job to plan and run."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from app import envelope
from app.engine.graphs import check_node_count, known_graph, models_of, op_graph, written_graph
from app.envelope import MAX_NAMES, validated
from ops.core.errors import OpError, Place, quoted, suggestion
from ops.core.schema import Op, named_ports
from ops.core.seeds import Seed
from ops.core.spec import Spec
from ops.graph.graph import Graph
from ops.graph.model import Model
from ops.graph.plan import Plan, get_plan, known_plan, plan_key
from ops.graph.trace import Given
from ops.graph.wanted import Key, Wanted
from ops.runtime.budget import Budget
from opserve.dtypes import Array
from opserve.numbers import WireError
from opserve.wire import Base64, read_header, read_tensor

Verb = Literal["run", "gradient", "plan"]
VERBS: tuple[Verb, ...] = ("run", "gradient", "plan")

_PLAINLY_WANTED = {"run": Wanted(), "gradient": Wanted(differentiate=True)}
_NO_BEARING_ON_WANTED = frozenset({"inputs", "output_grads", "attrs", "num_outputs", "encoding", "tangents", "seed"})
_TEXT = frozenset({str})
_MAY_NAME_INTERNALS = [("inputs",), ("wrt",), ("outputs",), ("tangents",), ("stop_gradients",)]
_WRAP_HINT = "The outer list of inputs holds the arguments: for one tensor write [[1, 2, 3]], not [1, 2, 3]."


@dataclass(slots=True)
class Job:
    verb: Verb
    graph: Graph
    wanted: Wanted
    inputs: dict[str, Given]
    seeds: dict[Key, Given]
    tangents: dict[Key, Given]
    sent: list[Any]
    """The inputs, the output gradients and then the tangents, in their wire form."""
    encoding: str | None
    """What the caller asked for."""
    positional: bool
    """Whether the inputs came as a list."""
    undecoded: dict[int, Place]
    """The inputs whose long base64 is decoded only once it is needed, so that a refusal does not wait for it."""
    seed: Seed

    repeatable: bool = True
    """False if no later body will differ from this one only in its tensors' data."""
    models: Mapping[str, Model] | None = None
    """Those that are nodes of the graph."""

    @property
    def runs_model(self) -> bool:
        return bool(self.models or self.graph.declared)

    def feeds(self) -> list[Given]:
        return [*self.inputs.values(), *self.seeds.values(), *self.tangents.values()]

    def plan_key(self) -> Hashable:
        return plan_key(self.graph, self.wanted, self.inputs, self.seeds, self.tangents)

    def known_plan(self, key: Hashable) -> Plan | None:
        return known_plan(self.graph, self.wanted, self.inputs, self.seeds, self.tangents, key)

    def plan(self, budget: Budget) -> Plan:
        try:
            return get_plan(self.graph, self.wanted, self.inputs, self.seeds, budget, self.tangents, self.seed)
        except OpError as error:
            if error.code != "data_needed" or not self.undecoded:
                raise
        # A shape turns out to depend on data.
        self.decoded()
        return self.plan(budget)

    def run(self, plan: Plan) -> list[Array]:
        """The results, field by field. The job owns its inputs, and may overwrite them."""
        if self.verb == "plan":
            return []
        return plan.run(self.decoded() if self.undecoded else self.feeds(), True, self.seed)

    def decoded(self) -> list[Given]:
        """The feeds, each with its data."""
        for index, loc in self.undecoded.items():
            self.inputs[list(self.inputs)[index]] = read_tensor(self.sent[index], loc)
        self.undecoded = {}
        return self.feeds()

    def drawn(self, plan: Plan) -> dict[str, int]:
        """What the reply says of the seed: nothing, unless something is drawn."""
        return {"seed": self.seed.number} if plan.drew or (plan.draws and self.verb != "plan") else {}

    def locate(self, error: OpError) -> None:
        """Make the error point at an input the way that the caller wrote it: by position or by name."""
        if error.code == "unknown_name" and self.graph.hides_internals and error.loc[:1] in _MAY_NAME_INTERNALS:
            # Whether or not the name is a hidden one, which the caller may not learn.
            error.detail += " A model's weights and inner values can be named only with --expose-internals."
        if len(error.loc) > 1 and error.loc[0] == "inputs":
            names = self.graph.inputs
            keys: Mapping[Any, Key] = names if self.positional else {value: name for name, value in names.items()}
            error.loc = ("inputs", keys.get(error.loc[1], error.loc[1]), *error.loc[2:])


def op_job(op: Op, verb: Verb, message: Any) -> Job:
    fields = validated(envelope.OpCall if verb == "run" else envelope.OpGradient, message)
    given, attrs, count = _collection(fields, "inputs"), fields.get("attrs"), fields.get("num_outputs")
    if type(given) is list and len(given) > 1:
        _refuse_flat_numbers(op, given)
    names = None if type(given) is list else tuple(given)
    filled = tuple([x is not None for x in (given.values() if names else given)])
    # Variadic ops may take thousands of inputs, which are not worth keeping.
    present, keys = (_op_inputs if len(filled) <= 8 else _op_inputs.__wrapped__)(op, names, filled)
    graph = op_graph(op, present, attrs, count)
    return _job(verb, graph, fields, given, zip(graph.inputs, keys))  # noqa: B905


@functools.lru_cache(maxsize=1024)
def _op_inputs(op: Op, names: tuple[str, ...] | None, filled: tuple[bool, ...]) -> tuple[tuple[bool, ...], list[Key]]:
    """Whether each of the op's inputs is present, and the caller's name or position for those that are."""
    if names is None:
        return filled, [index for index, is_filled in enumerate(filled) if is_filled]
    keys = _keys_by_position(op, dict(zip(names, filled, strict=True)))
    if None in keys:
        _refuse_missing_names(op, keys)
    return tuple([key is not None for key in keys]), [key for key in keys if key is not None]


def graph_job(verb: Verb, message: Any, max_nodes: int, models: Mapping[str, Model]) -> Job:
    known = None
    if type(message) is dict and type(nodes := message.get("nodes")) is list:
        check_node_count(len(nodes), max_nodes)
        if known := known_graph(message):  # Its nodes have been checked.
            message = message | {"nodes": []}
    fields = validated(envelope.GraphCall if verb == "run" else envelope.GraphGradient, message)
    given = _collection(fields, "inputs") or {}
    if type(given) is list:
        raise OpError("invalid_request", 'A graph\'s inputs are named: {"inputs": {"x": …}}.', ("inputs",))
    names = [name for name, tensor in given.items() if tensor is not None]
    used = models_of(fields["nodes"], models, max_nodes)
    job = _job(verb, known or written_graph(names, fields, used), fields, given, zip(names, names))  # noqa: B905
    job.models = used
    return job


def model_job(graph: Graph, verb: Verb, message: Any) -> Job:
    fields = validated(envelope.ModelCall if verb == "run" else envelope.ModelGradient, message)
    given = _collection(fields, "inputs")
    if type(given) is list and len(given) != len(graph.inputs):
        names = ", ".join(map(quoted, graph.inputs))
        detail = f"The model takes {len(graph.inputs)} input(s), {names}, but got {len(given)}."
        raise OpError("arity", f"{detail} {_WRAP_HINT}" if _are_scalars(given) else detail, ("inputs",))
    pairs = zip(graph.inputs, range(len(given)), strict=True) if type(given) is list else zip(given, given, strict=True)
    return _job(verb, graph, fields, given, [(name, key) for name, key in pairs if given[key] is not None])


def _job(verb: Verb, graph: Graph, fields: Any, given: Any, keys: Iterable[tuple[str, Any]]) -> Job:
    read = _tensor_or_spec if verb == "plan" else read_tensor
    inputs: dict[str, Given] = {}
    sent: list[Any] = []
    undecoded: dict[int, Place] = {}
    for name, key in keys:
        tensor, loc = given[key], ("inputs", key)
        if (spec := _spec_of_long_base64(tensor, loc)) and name not in graph.deciding:
            inputs[name], undecoded[len(sent)] = spec, loc
        else:
            inputs[name] = read(tensor, loc)
        sent.append(tensor)
    seeds: dict[Key, Given] = {}
    tangents: dict[Key, Given] = {}
    for field, directions in (("output_grads", seeds), ("tangents", tangents)):
        if field in fields:
            tensors = _collection(fields, field)
            for key, tensor in enumerate(tensors) if type(tensors) is list else tensors.items():
                if tensor is not None:
                    directions[key] = read(tensor, (field, key))
                    sent.append(tensor)
    wanted, positional = _wanted(verb, fields, bool(seeds)), type(given) is list
    encoding, seed = fields.get("encoding"), Seed(fields.get("seed"))
    return Job(verb, graph, wanted, inputs, seeds, tangents, sent, encoding, positional, undecoded, seed)


def _wanted(verb: Verb, fields: Any, has_seeds: bool) -> Wanted:
    if verb != "plan" and _NO_BEARING_ON_WANTED.issuperset(fields):
        return _PLAINLY_WANTED[verb]
    if verb == "run" and fields.get("outputs") and not (fields.get("stacked") or fields.get("stop_gradients")):
        return Wanted(tuple(fields["outputs"]))
    outputs, wrt, hessian = fields.get("outputs"), fields.get("wrt"), fields.get("hessian")
    jacobian, gradients_only = bool(fields.get("jacobian")), bool(fields.get("gradients_only"))
    per_sample = bool(fields.get("per_sample"))
    # A plan covers the backward pass too if it is asked with any field that only a gradient has.
    differentiate = verb == "gradient" or any((has_seeds, wrt is not None, jacobian, gradients_only, hessian))
    return Wanted(
        outputs=None if outputs is None else tuple(outputs),
        differentiate=differentiate,
        wrt=None if wrt is None else tuple(wrt),
        jacobian=jacobian,
        gradients_only=gradients_only,
        stacked=bool(fields.get("stacked")),
        hessian=hessian,
        per_sample=per_sample,
        stop_gradients=tuple(fields.get("stop_gradients") or ()),
    )


def _collection(fields: Any, field: str) -> Any:
    """The tensors in `inputs`, `output_grads` or `tangents`, as a list or by name."""
    tensors = fields.get(field)
    if tensors is None:
        return []
    if type(tensors) is dict and type(tensors.get("dtype")) is str and "data" in tensors:
        raise OpError("invalid_request", f"{field} holds several tensors: put this one in a list.", (field,))
    if type(tensors) is not list and not (type(tensors) is dict and _TEXT.issuperset(map(type, tensors))):
        raise OpError("invalid_request", f"{field} must be a list of tensors, or an object of them by name.", (field,))
    if len(tensors) > MAX_NAMES:
        detail = f"{field} may hold at most {MAX_NAMES:,} tensors. To send one list of numbers, wrap it: [[1, 2, 3]]."
        raise OpError("arity", detail, (field,))
    return tensors


def _are_scalars(given: list[Any]) -> bool:
    return bool(given) and all(type(item) in (int, float, bool, str) for item in given)


def _refuse_flat_numbers(op: Op, given: list[Any]) -> None:
    """The outer list is the list of arguments, which is easily taken for the tensor itself."""
    if not _are_scalars(given):
        return
    if op.inputs and op.inputs[-1].variadic:
        detail = f"Several bare numbers are ambiguous to {op.name}. {_WRAP_HINT} For scalars, give each a dtype."
        raise OpError("ambiguous_inputs", detail, ("inputs",))
    try:
        op.check_arity([True] * len(given))
    except OpError as error:
        error.detail += f" {_WRAP_HINT}"
        raise


def _keys_by_position(op: Op, given: dict[str, bool]) -> list[Key | None]:
    keys: list[Key | None] = [None] * sum(not port.optional for port in op.inputs)
    for name, is_filled in given.items():
        position = op.input_position(name)
        if position is None or position > len(given) + len(op.inputs) or (position < len(keys) and keys[position]):
            names = [port.name + "_0" * port.variadic for port in op.inputs]
            listed = ", ".join(names) + " and so on" * any(port.variadic for port in op.inputs) or "none"
            hint = " It is an attribute: give it in attrs." if name in op.attrs else suggestion(name, names)
            detail = f"{op.name} has no input {quoted(name)}.{hint} Its inputs are {listed}."
            raise OpError("unknown_name", detail, ("inputs", name))
        if is_filled:
            keys += [None] * (position + 1 - len(keys))
            keys[position] = name
    return keys


def _refuse_missing_names(op: Op, keys: Sequence[Key | None]) -> None:
    """A caller who names the inputs is told the name of a missing one, and not its position."""
    try:
        op.check_arity([key is not None for key in keys])
    except OpError as error:
        if len(error.loc) == 2:
            error.loc = ("inputs", named_ports(op.inputs, len(keys))[int(error.loc[1])][0])
        raise


def _spec_of_long_base64(tensor: Any, loc: Place) -> Spec | None:
    """The tensor's dtype and shape, if its data is base64 that was left in the body and has the length for them."""
    if type(tensor) is not dict or type(data := tensor.get("data")) is not Base64:
        return None
    dtype, shape = read_header(tensor, loc)
    if dtype is None or shape is None:
        return None
    spec = Spec(dtype, shape)
    return spec if len(data.text) == (spec.nbytes + 2) // 3 * 4 else None


def _tensor_or_spec(tensor: Any, loc: Place) -> Given:
    if type(tensor) is not dict or tensor.get("data") is not None:
        return read_tensor(tensor, loc)
    dtype, shape = read_header(tensor, loc)
    if dtype is None or shape is None:
        raise WireError("missing_field", "A tensor without data needs a dtype and a shape.", loc)
    return Spec(dtype, shape)
