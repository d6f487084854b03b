"""What a caller asks of a graph, and its names resolved to the graph's values."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from ops.core.errors import OpError, Place, quoted, suggestion
from ops.graph.graph import Graph
from ops.graph.trace import Given, Trace
from opserve.dtypes import FLOATS, NAMES

Key = str | int
"""A name or a position."""
Named = list[tuple[str, int]]
Field = Literal["outputs", "gradients", "tangents", "gradient_tangents", "hessians"]
"""The lists of named tensors that a reply may hold, in their order."""
Hessian = Literal["full", "diagonal", "trace"]


class Wanted(NamedTuple):
    outputs: tuple[str, ...] | None = None
    differentiate: bool = False
    wrt: tuple[Key, ...] | None = None
    jacobian: bool = False
    gradients_only: bool = False
    stacked: bool = False
    """Each tangent or, if there are none, each output gradient has an extra first axis."""
    hessian: Hessian | None = None
    per_sample: bool = False
    stop_gradients: tuple[str, ...] = ()
    callers: int = 0
    """If set, so many requests in one: each result, and each tensor that decides no shape, has an extra first axis."""


class Asked(NamedTuple):
    """The names of a request, as values of its trace."""

    outputs: Named
    wrt: Named
    seeds: list[tuple[int, int]]
    """Pairs of an output and the gradient that arrives at it."""
    tangents: list[tuple[int, int]]
    """Pairs of an input and its tangent."""


def check_fields(wanted: Wanted, seeds: bool, tangents: bool) -> None:
    """Refuse fields that do not go together."""
    jacobian, hessian = wanted.jacobian, wanted.hessian
    for wrong, field, detail in (
        (hessian not in (None, *get_args(Hessian)), "hessian", "hessian must be 'full', 'diagonal' or 'trace'."),
        (hessian and not wanted.differentiate, "hessian", "hessian is a field of /gradient."),
        (jacobian and seeds, "jacobian", "Give either jacobian or output_grads, not both."),
        (jacobian and tangents, "jacobian", "Give either jacobian or tangents, not both."),
        (jacobian and hessian, "jacobian", "Give either jacobian or hessian, not both: a Hessian is of one scalar."),
        (wanted.stacked and not (seeds or tangents), "stacked", "stacked needs tangents or output_grads."),
        (wanted.per_sample and not (jacobian or hessian), "per_sample", "per_sample needs jacobian or hessian."),
    ):
        if wrong:
            raise OpError("invalid_request", detail, (field,))


def check_inputs(graph: Graph, inputs: Mapping[str, Given]) -> None:
    """Hold the inputs against what a model declares."""
    for name in inputs:
        if name not in graph.inputs:
            detail = f"There is no input {quoted(name)}. The inputs are {', '.join(map(quoted, graph.inputs))}."
            raise OpError("unknown_name", detail, ("inputs", name))
    for name in graph.inputs:
        if name not in inputs:
            raise OpError("missing_input", f"The input {quoted(name)} is missing.", ("inputs", name))
        if (declared := graph.declared.get(name)) is None:
            continue
        given = inputs[name]
        if (dtype := getattr(given, "dtype", declared.dtype)) != declared.dtype:
            detail = f"The input {quoted(name)} must be {NAMES[declared.dtype]}, but it is {dtype.name}."
            raise OpError("dtype_mismatch", detail, ("inputs", name))
        if declared.shape is not None and (
            len(declared.shape) != len(given.shape)
            or any(isinstance(fixed, int) and fixed != size for fixed, size in zip(declared.shape, given.shape))  # noqa: B905
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in declared.shape)
            detail = f"The input {quoted(name)} must have the shape [{wanted}], but it has {list(given.shape)}."
            raise OpError("shape_mismatch", detail, ("inputs", name))


def clashing_dimension(graph: Graph, inputs: Mapping[str, Given]) -> OpError | None:
    """The error for a named dimension with two sizes. Exporters reuse names freely, so it only explains a failure."""
    first: dict[str, tuple[str, int]] = {}
    for name in graph.inputs:
        dimensions = graph.declared[name].shape if name in graph.declared else None
        for dimension, size in zip(dimensions or (), inputs[name].shape, strict=False):
            if isinstance(dimension, str):
                other, expected = first.setdefault(dimension, (name, size))
                if size != expected:
                    sizes = f"{expected} in the input {quoted(other)}, but {size} in {quoted(name)}"
                    return OpError("shape_mismatch", f"The dimension {quoted(dimension)} is {sizes}.", ("inputs", name))
    return None


def _value_named(name: str, names: Mapping[str, int], what: str, loc: Place) -> int:
    if name not in names:
        raise OpError("unknown_name", f"There is no {what} {quoted(name)}.{suggestion(name, names)}", loc)
    return names[name]


def sources_named(graph: Graph, keys: Sequence[Key], field: str, by_key: bool = False) -> Named:
    """Inputs by name or position, or inner values. A name that is both an input and rewritten means the input."""
    if not keys:
        return []
    names, by_position = graph.names | graph.inputs, {value: name for name, value in graph.inputs.items()}
    named = []
    for index, key in enumerate(keys):
        loc = (field, key if by_key else index)
        if isinstance(key, int) and key not in by_position:
            raise OpError("unknown_name", f"{graph.subject} has no input at position {key}.", loc)
        name = by_position[key] if isinstance(key, int) else key
        named.append((name, _value_named(name, names, "input or value", loc)))
    return named


def outputs_named(names: Mapping[str, int], asked: Sequence[str]) -> Named:
    return [(name, _value_named(name, names, "value", ("outputs", index))) for index, name in enumerate(asked)]


def check_tensors(trace: Trace, named: Named, field: str) -> None:
    for name, value in named:
        if value in trace.containers:
            detail = f"{quoted(name)} is a sequence or an empty optional value, and {field} can name only tensors."
            raise OpError("unsupported_dtype", detail, (field,))


def _require_differentiable(graph: Graph, trace: Trace, name: str, value: int, loc: Place) -> None:
    dtype = trace.specs[value].dtype
    if dtype not in FLOATS or name in graph.without_gradient:
        reason = "it is not differentiable" if dtype in FLOATS else f"it is {NAMES[dtype]}, not a float"
        raise OpError("no_gradient", f"{graph.subject} has no gradient with respect to {quoted(name)}: {reason}.", loc)


def checked_wrt(graph: Graph, trace: Trace, wrt: Named | None) -> Named:
    """The values to differentiate with respect to. By default they are the inputs that have a gradient."""
    for index, (name, value) in enumerate(wrt or ()):
        _require_differentiable(graph, trace, name, value, ("wrt", index))
    if wrt is not None:
        return wrt
    inputs = [(name, value) for name, value in graph.inputs.items() if name not in graph.without_gradient]
    if not (chosen := [(name, value) for name, value in inputs if trace.specs[value].dtype in FLOATS]):
        detail = f"{graph.subject} has no gradient here: no input is both a float and differentiable."
        raise OpError("no_gradient", detail, ("inputs",))
    return chosen


def check_outputs(graph: Graph, trace: Trace, outputs: Named, jacobian: bool) -> None:
    if not any(trace.specs[value].dtype in FLOATS for _, value in outputs):
        raise OpError("no_gradient", f"{graph.subject} has no gradient here: none of its outputs is a float.")
    if jacobian and len(outputs) != 1:
        detail = f"A Jacobian needs exactly one output, but there are {len(outputs)}."
        raise OpError("invalid_request", detail, ("jacobian",))


def fed_seeds(trace: Trace, outputs: Named, seeds: Mapping[Key, Given], stacked: bool) -> list[tuple[int, int]]:
    by_name, named = dict(outputs), []
    for key in seeds:
        loc = ("output_grads", key)
        if isinstance(key, int) and key >= len(outputs):
            raise OpError("arity", f"There are more output_grads than the {len(outputs)} output(s).", loc[:1])
        name, value = outputs[key] if isinstance(key, int) else (key, _value_named(key, by_name, "output", loc))
        if (dtype := trace.specs[value].dtype) not in FLOATS:
            raise OpError("no_gradient", f"The output {quoted(name)} is {NAMES[dtype]} and has no gradient.", loc)
        named.append((name, value))
    return _fed(trace, named, seeds, stacked, "output_grads", "gradient")


def fed_tangents(
    graph: Graph, trace: Trace, moving: Named, tangents: Mapping[Key, Given], stacked: bool
) -> list[tuple[int, int]]:
    seen = set()
    for key, (name, value) in zip(tangents, moving, strict=True):
        _require_differentiable(graph, trace, name, value, ("tangents", key))
        if value in seen:
            raise OpError("duplicate_name", f"{quoted(name)} is given two tangents.", ("tangents", key))
        seen.add(value)
    return _fed(trace, moving, tangents, stacked, "tangents", "tangent")


def _fed(
    trace: Trace, named: Named, directions: Mapping[Key, Given], stacked: bool, field: str, what: str
) -> list[tuple[int, int]]:
    """Pairs of each value and the new input of the trace that holds its direction."""
    pairs = []
    stack = next(iter(directions.values())).shape[:1] if stacked and directions else ()
    for (name, value), (key, given) in zip(named, directions.items(), strict=True):
        spec, subject = trace.specs[value], f"The {what} of {quoted(name)}"
        if (dtype := getattr(given, "dtype", spec.dtype)) != spec.dtype:
            detail = f"{subject} must have its dtype, {NAMES[spec.dtype]}, but it has {dtype.name}."
            raise OpError("dtype_mismatch", detail, (field, key))
        if given.shape != stack + spec.shape or (stacked and not stack):
            axis = f" after a first axis of one length for all {field}," if stacked else ""
            detail = f"{subject} must have its shape, {list(spec.shape)},{axis} but it has {list(given.shape)}."
            raise OpError("shape_mismatch", detail, (field, key))
        pairs.append((value, direction := trace.fresh()))
        trace.feed(direction, str(key), given)
        trace.settle(direction, spec.dtype)
        trace.chained.add(direction)
    return pairs
