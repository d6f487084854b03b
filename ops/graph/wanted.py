"""What a caller asks of a graph, and its names resolved to the graph's values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ops.core.errors import OpError, Place, quoted, suggestion
from ops.core.spec import Spec
from ops.graph.graph import Graph
from ops.graph.trace import Given, Trace
from opserve.dtypes import FLOATS, NAMES

Key = str | int
"""A name or a position."""
Named = list[tuple[str, int]]


class Wanted(NamedTuple):
    outputs: tuple[str, ...] | None = None
    differentiate: bool = False
    wrt: tuple[Key, ...] | None = None
    jacobian: bool = False
    gradients_only: bool = False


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


def look_up(name: str, names: Mapping[str, int], what: str, loc: Place) -> int:
    if name not in names:
        raise OpError("unknown_name", f"There is no {what} {quoted(name)}.{suggestion(name, names)}", loc)
    return names[name]


def resolve_wrt(graph: Graph, trace: Trace, wrt: Sequence[Key] | None) -> Named:
    """The values to differentiate with respect to. A name that is both an input and rewritten means the input."""
    subject = graph.op.name if graph.op else "The graph"
    if graph.op and graph.op.is_gradient and not graph.op.has_gradient:
        raise OpError("no_gradient", f"{subject} is a gradient op and has no gradient itself.")
    if wrt is None:
        chosen = [
            (name, value)
            for name, value in graph.inputs.items()
            if trace.specs[value].dtype in FLOATS and name not in graph.without_gradient
        ]
        if not chosen:
            detail = f"{subject} has no gradient here: no input is both a float and differentiable."
            raise OpError("no_gradient", detail, ("inputs",))
        return chosen
    names = graph.names | graph.inputs
    by_position = {value: name for name, value in graph.inputs.items()}
    chosen = []
    for index, key in enumerate(wrt):
        if isinstance(key, int) and key not in by_position:
            raise OpError("unknown_name", f"{subject} has no input at position {key}.", ("wrt", index))
        name = by_position[key] if isinstance(key, int) else key
        value = look_up(name, names, "input or value", ("wrt", index))
        dtype = trace.specs[value].dtype
        if dtype not in FLOATS or name in graph.without_gradient:
            reason = "it is not differentiable" if dtype in FLOATS else f"it is {NAMES[dtype]}, not a float"
            detail = f"{subject} has no gradient with respect to {quoted(name)}: {reason}."
            raise OpError("no_gradient", detail, ("wrt", index))
        chosen.append((name, value))
    return chosen


def resolve_seed(trace: Trace, outputs: Named, by_name: Mapping[str, int], key: Key, given: Given) -> int:
    """The output that a given gradient belongs to."""
    loc = ("output_grads", key)
    if isinstance(key, int) and key >= len(outputs):
        raise OpError("arity", f"There are more output_grads than the {len(outputs)} output(s).", ("output_grads",))
    name, value = outputs[key] if isinstance(key, int) else (key, look_up(key, by_name, "output", loc))
    spec: Spec = trace.specs[value]
    if spec.dtype not in FLOATS:
        raise OpError("no_gradient", f"The output {quoted(name)} is {NAMES[spec.dtype]} and has no gradient.", loc)
    if (dtype := getattr(given, "dtype", spec.dtype)) != spec.dtype:
        detail = f"The gradient of {quoted(name)} must have its dtype, {NAMES[spec.dtype]}, but it has {dtype.name}."
        raise OpError("dtype_mismatch", detail, loc)
    if given.shape != spec.shape:
        shapes = f"{list(spec.shape)}, but it has {list(given.shape)}"
        raise OpError("shape_mismatch", f"The gradient of {quoted(name)} must have its shape, {shapes}.", loc)
    return value
