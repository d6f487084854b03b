"""Derivatives under /v2, where tensors are told apart by the ends of their names and fields are parameters."""

from collections.abc import Collection, Container, Iterable

from app.envelope import SUFFIXES
from ops.core.schema import Op
from ops.graph.model import Model
from ops.graph.plan import Plan
from ops.graph.wanted import Field


def result_names(plan: Plan) -> list[str]:
    return [name + SUFFIXES[field] for field, names in plan.names.items() for name in names]


def _own_names(target: Op | Model) -> tuple[Container[str], Container[str]]:
    """Of the inputs and of the outputs. These are never read as a derivative of something else."""
    if isinstance(target, Model):
        return target.graph.inputs, target.graph.outputs
    return [port.name for port in target.inputs], [port.name for port in target.outputs]


def _stems(names: Iterable[str], field: Field, own: Container[str]) -> dict[str, str]:
    """For each name that stands for a tensor of this field, the name of the value that it belongs to."""
    suffix = SUFFIXES[field]
    return {name: name.removesuffix(suffix) for name in names if name.endswith(suffix) and name not in own}


def directions_among(target: Op | Model, gradient: bool, names: Collection[str]) -> dict[str, dict[str, str]]:
    """The inputs that are `tangents` and `output_grads` under /v1, each by its name there."""
    own = _own_names(target)[0]
    fields = {"tangents": _stems(names, "tangents", own)}
    if gradient:
        fields["output_grads"] = _stems(names, "gradients", own)
    return {field: {stem: name for name, stem in stems.items()} for field, stems in fields.items() if stems}


def outputs_behind(target: Op | Model, asked: Iterable[str]) -> list[str]:
    """The values that must be computed for these outputs and their tangents."""
    stems = _stems(asked, "tangents", target.graph.names if isinstance(target, Model) else _own_names(target)[1])
    return [*dict.fromkeys(stems.get(name, name) for name in asked)]


def wrt_behind(target: Op | Model, asked: Iterable[str]) -> list[str]:
    """The values whose gradients these outputs need."""
    inputs, outputs = _own_names(target)
    wrt = [*_stems(asked, "gradients", outputs).values()]
    moved = _stems(asked, "gradient_tangents", outputs).values()
    wrt += [stem for stem in moved if stem + SUFFIXES["gradients"] not in outputs]
    for stem in _stems(asked, "hessians", outputs).values():
        wrt += [stem] if stem in inputs else stem.split(",")
    return [*dict.fromkeys(wrt)]
