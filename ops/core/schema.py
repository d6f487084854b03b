"""What an op takes and gives: everything that its one declaration says."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ops.core.attributes import Attribute
from ops.core.batching import ELEMENTWISE, Batching
from ops.core.errors import ArgumentError, KernelError, OpError, quoted, suggestion
from ops.core.gradient import GradientMaker
from ops.core.sample import Draw, Sample
from opserve.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, NAMES, DType

Rule = Callable[..., Any]
Interval = tuple[float, float]


class Cost(NamedTuple):
    flops: int
    bytes_read: int
    bytes_written: int
    params_bytes: int


@dataclass(frozen=True)
class Port:
    """One input or output. Ports with the same type variable have the same dtype in a call."""

    name: str
    doc: str
    variable: str
    dtypes: frozenset[DType]
    optional: bool = False
    variadic: bool = False
    decides_shape: bool = False
    shape_only: bool = False
    no_gradient: bool = False
    parameter: bool = False

    @property
    def dtype_names(self) -> list[str]:
        return [name for dtype, name in NAMES.items() if dtype in self.dtypes]

    def default_dtype(self, boolean: bool) -> DType:
        """The dtype of untyped numbers, or booleans, when no other input settles it."""
        preferred = (BOOL,) if boolean else (FLOAT64, INT64, FLOAT32, *NAMES)
        return next((dtype for dtype in preferred if dtype in self.dtypes), BOOL)


def named_ports(ports: Sequence[Port], count: int) -> list[tuple[str, Port]]:
    """The name and port of each of `count` arguments. A variadic port, always last, takes those that remain."""
    named = [(port.name, port) for port in ports[:count] if not port.variadic]
    if ports and ports[-1].variadic:
        named += [(f"{ports[-1].name}_{index}", ports[-1]) for index in range(count - len(named))]
    return named


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Op:
    """`ops.core.declare.Options` explains the fields that a declaration sets."""

    name: str
    family: str
    doc: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attrs: Mapping[str, Attribute]
    kernel: Rule
    elementwise: bool
    is_formula: bool = False
    as_formula: Rule | None = None
    aliases: Sequence[str] = ()
    serves: str | None = None
    """The op in models that this is: its name, after its domain and a dot unless that is ONNX's own."""
    shape: Rule | None = None
    dtype: Rule | None = None
    validate: Rule | None = None
    flops: Rule | int | None = None
    work: Rule | None = None
    scratch: Rule | None = None
    when_empty: Rule | None = None
    inplace: Sequence[tuple[int, int]] = ()
    gradient: GradientMaker | None = None
    derives: Callable[[], bool] | None = None
    """Set if the gradient comes from the formula. It says whether that has one."""
    gradient_of: str | None = None
    decomposition: Rule | None = None
    batch: Batching | None = None
    composite: bool = False
    """The op is its decomposition, and has no kernel for arrays."""
    unfold: Callable[..., Sequence[int]] | None = None
    """Set for control flow, which appends its own steps to a trace. It takes what `Trace.add` takes."""
    example: Sample | list[Any] | None = None
    samples: Callable[[Draw], Sample] | None = None
    large: Callable[[Draw], Sample] | None = None
    domain: Interval | Mapping[str, Interval] = (-2.0, 2.0)
    moves_data: bool = False
    view: bool = False
    broadcast: bool = False
    as_float: bool = False
    reshapes: bool = False
    bilinear: Collection[int] = ()
    method: Rule | None = None
    breaks_ties: bool = False
    replays: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def summary(self) -> str:
        return self.doc.partition("\n\n")[0].replace("\n", " ")

    @property
    def onnx(self) -> bool:
        """Whether it is the op of the same name in ONNX's own domain."""
        return self.serves == self.name

    @functools.cached_property
    def fewest_outputs(self) -> int:
        """A call gives at least one, even where ONNX lets a node leave out all."""
        return max(sum(not port.optional for port in self.outputs), 1)

    @property
    def is_gradient(self) -> bool:
        """A plug-in may say so by the name alone, as the guide to them allows. The library declares `gradient_of`."""
        return self.gradient_of is not None or "Gradient" in self.name or self.name.endswith("_bp")

    @property
    def batching(self) -> Batching:
        return self.batch or (ELEMENTWISE if self.elementwise else Batching())

    @property
    def has_gradient(self) -> bool:
        if not any(port.dtypes & FLOATS for port in self.outputs):
            return False
        return self.derives() if self.derives else self.gradient is not None or self.decomposition is not None

    def differentiable(self, port: Port) -> bool:
        """Whether the input has a gradient when it holds floats."""
        return self.has_gradient and bool(port.dtypes & FLOATS) and not (port.no_gradient or port.shape_only)

    def read_attrs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute of a call, typed, with the defaults filled in."""
        for name in given:
            if name not in self.attrs:
                known = f"Its attributes are {', '.join(self.attrs)}." if self.attrs else "It takes none."
                hint = suggestion(name, self.attrs)
                if (position := self.input_position(name)) is not None:
                    hint = f" It is an input: give it among the inputs, at position {position}, counted from 0."
                detail = f"{self.name} has no attribute {quoted(name)}.{hint} {known}"
                raise OpError("unknown_attribute", detail, ("attrs", name))
        attrs = {}
        for name, attribute in self.attrs.items():
            if attribute.required and name not in given:
                raise OpError("missing_attribute", f"{self.name} needs the attribute {name}.", ("attrs", name))
            try:
                attrs[name] = attribute.read(given[name]) if name in given else attribute.default
            except ValueError as accepted:
                detail = f"{self.name} needs {name} to be {accepted}."
                raise OpError("invalid_attribute", detail, ("attrs", name)) from None
        return attrs

    def check_arity(self, present: Sequence[bool]) -> None:
        """`present` says of each argument whether it is given or skipped."""
        variadic = bool(self.inputs) and self.inputs[-1].variadic
        fewest = sum(not port.optional for port in self.inputs)
        if len(present) < fewest or (len(present) > len(self.inputs) and not variadic):
            count = str(fewest) if fewest == len(self.inputs) else f"{fewest} to {len(self.inputs)}"
            count = f"{fewest} or more" if variadic else count
            names = f" ({', '.join(port.name for port in self.inputs)})" if self.inputs else ""
            detail = f"{self.name} takes {count} input{'s' * (count != '1')}{names}, but got {len(present)}."
            raise OpError("arity", detail, ("inputs",))
        for index, (name, port) in enumerate(named_ports(self.inputs, len(present))):
            if not present[index] and not port.optional:
                raise OpError("missing_input", f"{self.name} needs the input {name}.", ("inputs", index))

    def explain(self, error: BaseException) -> Exception:
        """What to raise for an exception that came out of this op's kernel or rules."""
        if isinstance(error, OpError | MemoryError):
            return error
        if not isinstance(error, ArgumentError):
            failure = KernelError("op_failed", f"{self.name} failed with {type(error).__name__}.")
            failure.__cause__ = error
            return failure
        detail = f"{self.name} {error}"
        if error.at in self.attrs:
            return OpError(error.code or "invalid_attribute", detail, ("attrs", error.at))
        if error.at == "num_outputs":
            return OpError(error.code or "arity", detail, ("num_outputs",))
        index = self.input_position(error.at)
        return OpError(error.code or "shape_mismatch", detail, ("inputs",) if index is None else ("inputs", index))

    def input_position(self, name: str) -> int | None:
        stem, _, number = name.rpartition("_")
        for index, port in enumerate(self.inputs):
            if port.name == name:
                return index
            if port.variadic and port.name == stem and number.isascii() and number.isdigit() and len(number) < 7:
                return index + int(number)
        return None
