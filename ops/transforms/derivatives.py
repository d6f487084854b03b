"""The derivatives that a caller asks for, put together from the transforms."""

from collections.abc import Mapping, Sequence

from ops.core.errors import OpError, quoted
from ops.core.spec import Spec
from ops.graph.wanted import Asked, Field, Named, Wanted
from ops.transforms.batch import Batcher
from ops.transforms.forward import pushed
from ops.transforms.independence import sample_strides
from ops.transforms.matrices import Matrices
from ops.transforms.reverse import adjoints
from ops.transforms.rules import Rules
from opserve.dtypes import FLOATS


def derivatives(batcher: Batcher, wanted: Wanted, asked: Asked) -> dict[Field, Named]:
    trace, rules = batcher.trace, Rules(batcher.trace)
    floats = [(name, value) for name, value in asked.outputs if trace.specs[value].dtype in FLOATS]
    seeds, tangents, wrt = asked.seeds, asked.tangents, [value for _, value in asked.wrt]
    stacks: dict[int, int] = {}

    def one_of(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        ones = [(value, trace.placeholder(trace.specs[value], chained=True)) for value, _ in pairs]
        stacks.update((one, stack) for (_, one), (_, stack) in zip(ones, pairs, strict=True))
        return ones

    def rounded(named: Named, found: Mapping[int, int]) -> Named:
        """The derivative of each value, in its dtype."""
        return [
            (name, trace.cast(found[x], trace.specs[x].dtype) if x in found else trace.filled(trace.specs[x], 0))
            for name, x in named
        ]

    if wanted.stacked:
        seeds, tangents = (seeds, one_of(tangents)) if tangents else (one_of(seeds), tangents)
    many = rules.hoisting() if wanted.stacked else rules
    samples, strides = _samples(rules, floats, asked.wrt) if wanted.per_sample else (None, {})
    matrices, fields = Matrices(rules, batcher, samples), dict[Field, Named]()
    found: dict[int, int] = {}
    if wanted.jacobian:
        fields["gradients"] = _named(asked.wrt, matrices.jacobians(floats[0][1], wrt))
    elif wanted.differentiate:
        seeds = seeds or [(y, trace.filled(trace.specs[y], 1, chained=True)) for y in dict(floats).values()]
        found = adjoints(rules if tangents or wanted.hessian else many, seeds, wrt)
        fields["gradients"] = rounded(asked.wrt, found)
    if tangents:
        gradients = fields.get("gradients", [])
        moved = pushed(many, dict(tangents), [value for _, value in (*floats, *gradients)])
        fields["tangents"] = rounded(floats, moved)
        if wanted.differentiate:
            fields["gradient_tangents"] = rounded(gradients, moved)
    if wanted.hessian == "full":
        names = [a if len(wrt) == 1 else f"{a},{b}" for a, _ in asked.wrt for b, _ in asked.wrt]
        fields["hessians"] = list(zip(names, matrices.hessians(wrt, [y for y, _ in seeds], found), strict=True))
    elif wanted.hessian:
        parts = {x: matrices.diagonal(x, [y for y, _ in seeds], found, strides) for x in dict.fromkeys(wrt)}
        if wanted.hessian == "trace":
            parts = {x: matrices.trace_of(diagonal) for x, diagonal in parts.items()}
        fields["hessians"] = rounded(asked.wrt, parts)
    if stacks:
        stacked: list[Field] = [field for field in fields if not tangents or field in ("tangents", "gradient_tangents")]
        made = iter(batcher.mapped(stacks, [value for field in stacked for _, value in fields[field]]))
        for field in stacked:
            fields[field] = [(name, next(made)) for name, _ in fields[field]]
    return fields


def _named(named: Named, values: Sequence[int]) -> Named:
    return [(name, value) for (name, _), value in zip(named, values, strict=True)]


def _samples(rules: Rules, outputs: Named, wrt: Named) -> tuple[int, Mapping[int, int]]:
    """How many samples there are, and where each value holds them."""
    specs: Mapping[int, Spec] = rules.trace.specs
    first, count = outputs[0][0], specs[outputs[0][1]].shape[:1]
    for what, named in (("the output ", outputs), ("", wrt)):
        for name, value in named:
            if not count or specs[value].shape[:1] != count:
                samples = f"the {count[0]} samples of the output {quoted(first)}" if count else "samples"
                detail = f"per_sample needs {samples} along axis 0 of {what}{quoted(name)}, "
                hint = "" if what else " Leave it out of wrt."
                shape = f"but it has the shape {list(specs[value].shape)}.{hint}"
                raise OpError("shape_mismatch", detail + shape, ("per_sample",))
    try:
        return count[0], sample_strides(rules.trace, [x for _, x in wrt], [y for _, y in outputs], count[0])
    except OpError as error:
        if error.code == "samples_not_independent":
            error.detail, error.loc = f"{error.detail} So per_sample does not apply.", error.loc or ("per_sample",)
        raise
