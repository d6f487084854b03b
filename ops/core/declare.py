"""The decorators that turn a function into a registered op.

A signature reads `Name(data, indices: Tind, axes?: int64, rest...) -> output`. A port's type is a variable or a
dtype, and `T` if left out; `?` marks it optional and `...` variadic. The kernel's keyword-only parameters are the
attributes. Lines of its docstring that read `name: text` document a port or an attribute.
"""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

from ops.core.attributes import Attribute
from ops.core.batching import Batching
from ops.core.formulas import ROWWISE, fills_out, with_formula_gradient
from ops.core.gradient import GO, GradientMaker, I, Node
from ops.core.registry import register
from ops.core.sample import Draw, Sample
from ops.core.schema import Interval, Op, Port, Rule
from ops.formula.derivative import gradient_of
from ops.formula.tracing import Rules, Values, formula
from opserve.dtypes import BY_NAME, FLOATS, INDICES, DType

Kernel = TypeVar("Kernel", bound=Rule)


class Options(TypedDict, total=False):
    """A rule takes the kernel's inputs, as Specs or (where they decide a shape) arrays, and any attributes it names.

    A rule or a kernel may also name `output_count`, the number of outputs wanted. For variadic outputs the shape
    rule gets None if the caller did not say.
    """

    types: Mapping[str, Collection[DType]]
    """The dtypes of each type variable. `T` is the floats and `Tind` the index types unless given."""
    doc: str
    """In place of the kernel's docstring, for a second declaration over one kernel."""
    family: str
    aliases: Sequence[str]
    onnx: bool | str
    """The op in models that it serves: ONNX's of the same name if True, or else one named as "com.example.Name"."""
    dtype: Rule
    """The dtype of the outputs whose type variable no input binds."""
    validate: Rule
    """Further checks of a call, made with `require`."""
    flops: Rule | int
    """A rule for the whole call, or a count for each element of the largest tensor."""
    work: Rule
    """Time beyond one pass over the tensors, in flops of a matrix product. It defaults to `flops`."""
    inplace: Sequence[tuple[int, int]]
    """Pairs of an input and the output that may take over its memory, as the description of the op lists them."""
    gradient: GradientMaker
    gradient_of: str
    """The op whose gradient maker emits this one, which supplies the example and the samples."""
    no_gradient: Collection[str]
    """Inputs that may hold floats but have no gradient."""
    params: Collection[str]
    """Inputs that count as `params_bytes`."""
    example: Sample | list[Any]
    """A small call for the docs. A list stands for the only input."""
    samples: Callable[[Draw], Sample]
    """Draws a small valid call for the generic checks."""
    large: Callable[[Draw], Sample]
    """Draws a call of realistic size for the benchmark and the memory check."""
    moves_data: bool
    """The kernel does no arithmetic, so half precision reaches it unwidened."""
    breaks_ties: bool
    """Its result or its gradient depends on which elements are exactly equal, as with a maximum."""
    as_float: bool
    """Inputs of any dtype reach a formula as one float dtype that holds them all."""


class OpOptions(Options, total=False):
    shape: Rule
    """Checks the shapes and gives the output's, or a list with one for each output. By default the first input's."""
    scratch: Rule
    """Peak bytes of temporary arrays. By default twice the inputs and outputs."""
    when_empty: Rule
    """Checks the arrays of a call whose outputs are all empty, since that call never reaches the kernel."""
    decides_shape: Collection[str]
    """Inputs whose values the shape rule or the gradient maker needs."""
    shape_only: Collection[str]
    """Inputs of which the kernel reads only the shape and dtype."""
    view: bool
    """The result may share memory with an input. It implies `moves_data`."""
    batch: Batching
    """How it does a stack of calls at once, and keeps samples apart. By default it follows its decomposition."""
    reshapes: bool
    """The result is the first input in another shape, which the plan then knows. It implies `view`."""
    replays: bool
    """The kernel touches data only in the ways of `ops.runtime.acts`, so a replay can skip the rest of its code."""
    bilinear: Collection[int]
    """The positions of the inputs that are multiplied together, and summed. In a derivative, zero wins among them."""
    method: Rule
    """Takes a `Setting` before the inputs, and gives the `Method` that the plan runs, or None for the kernel."""
    as_formula: Rule
    """Gives a row formula of the first input to run in the kernel's place, so that the call fuses, or else None.

    For a view it serves only inside a loop that is already under way.
    """
    decomposition: Rule
    """The op in other ops, written as a composite is. It stands in for `gradient`, and the kernel gives the value."""


class PointwiseOptions(Options, total=False):
    broadcast: bool
    """Inputs broadcast against each other. Otherwise their shapes must be equal."""
    one_pass: bool
    """Has no effect: `out` is never one of the inputs."""
    slope: Rules
    """The derivative as a function of the inputs and attributes, or one for each input, where the formula's own would
    cancel or overflow."""
    backward: "Sequence[Backward]"
    """Named gradient ops of a function of one input, derived from its formula. The first is the op's gradient."""
    domain: Interval | Mapping[str, Interval]
    """Where samples are drawn, for all inputs or by name."""


def op(signature: str, **options: Unpack[OpOptions]) -> Callable[[Kernel], Kernel]:
    """Declare an op whose kernel takes arrays, None for those left out, and returns an array or a list of them."""
    return _declaration(signature, dict(options), elementwise=False)


def pointwise(signature: str, **options: Unpack[PointwiseOptions]) -> Callable[[Kernel], Kernel]:
    """Declare an elementwise op, whose kernel is a NumPy expression of its inputs.

    The expression is traced, which gives its derivatives and lets it fuse with its neighbours. A kernel that cannot be
    traced, or that fills a parameter `out`, is called on blocks of one shape, with at least one axis and one element.
    """
    rest: dict[str, Any] = {**options, "is_formula": True}
    slope, backward = rest.pop("slope", None), rest.pop("backward", ())
    rest.pop("one_pass", None)
    if backward:
        rest.setdefault("gradient", backward[0].node())

    def declare(function: Any) -> Any:
        kernel = formula(slope=slope)(function) if slope else function
        register(forward := _declared(signature, kernel, dict(rest), elementwise=True))
        for gradient_op in backward:
            gradient_op.declare(forward)
        return kernel

    return declare


class Backward:
    """A gradient op of two inputs: X, and the gradient that arrives, in either order."""

    def __init__(self, signature: str, summary: str, **options: Unpack[PointwiseOptions]) -> None:
        self._signature = signature
        self._summary = summary
        self._options = options
        self._name, _, ports = signature.partition("(")
        self._x_is_first = ports.startswith("X")

    def node(self) -> Node:
        return Node(self._name, I(0), GO(0)) if self._x_is_first else Node(self._name, GO(0), I(0))

    def declare(self, forward: Op) -> None:
        gradient = gradient_of(forward.kernel)

        @functools.wraps(forward.kernel)
        def kernel(first: Values, second: Values, **attrs: Any) -> Values:
            return gradient(second, first, **attrs) if self._x_is_first else gradient(first, second, **attrs)

        doc = "\n".join([self._summary, "", *(f"{name}: {attr.doc}" for name, attr in forward.attrs.items())])
        assert not isinstance(forward.domain, Mapping)
        inherited: PointwiseOptions = {"doc": doc, "gradient_of": forward.name, "domain": {"X": forward.domain}}
        pointwise(self._signature, **(inherited | self._options))(kernel)


def rowwise(signature: str, **options: Unpack[OpOptions]) -> Callable[[Kernel], Kernel]:
    """Declare a formula that also takes `np.sum`, `np.mean` or `np.max` along one set of axes, with `keepdims`.

    Its inputs must broadcast together. The output has their shape, or is 1 long on those axes.
    """
    return _declaration(signature, {"batch": ROWWISE, **options, "is_formula": True}, elementwise=False)


def composite(signature: str, **options: Unpack[OpOptions]) -> Callable[[Kernel], Kernel]:
    """Declare an op in terms of other ops, which give it its cost and its derivatives.

    The function takes a `Symbol` for each input, the array where it decides a shape, and None where it is left out.
    It returns an expression or a list of them. It is not called if every output is empty.
    """
    return lambda function: _declaration(
        signature, {**options, "decomposition": function, "composite": True}, elementwise=False
    )(function)


def unlisted(signature: str, kernel: Rule, **options: Unpack[OpOptions]) -> Op:
    """An op that no request can name. A `Node` takes the object."""
    return _declared(signature, kernel, dict(options), elementwise=False)


def unlisted_composite(signature: str, function: Rule, **options: Unpack[OpOptions]) -> Op:
    return _declared(signature, function, {**options, "decomposition": function, "composite": True}, elementwise=False)


def unlisted_pointwise(signature: str, kernel: Rule, **options: Unpack[PointwiseOptions]) -> Op:
    return _declared(signature, kernel, {**options, "is_formula": True}, elementwise=True)


def unlisted_rowwise(signature: str, kernel: Rule, **options: Unpack[OpOptions]) -> Op:
    return _declared(signature, kernel, {"batch": ROWWISE, **options, "is_formula": True}, elementwise=False)


_SIGNATURE = re.compile(r"([A-Za-z]\w*)\((.*)\)\s*->\s*(.+)", re.ASCII)
_PORT = re.compile(r"\s*(\w+)(\?|\.\.\.)?(?:\s*:\s*(\w+))?\s*", re.ASCII)
_NAMED_LINE = re.compile(r"^(\w+): (.+(?:\n +.+)*)\n?", re.MULTILINE)
_DEFAULT_TYPES = {"T": FLOATS, "Tind": INDICES} | {name: frozenset({dtype}) for name, dtype in BY_NAME.items()}
_PORT_FLAGS = {
    "decides_shape": "decides_shape",
    "shape_only": "shape_only",
    "no_gradient": "no_gradient",
    "params": "parameter",
}
_USUAL_DOCS = {
    name: doc
    for names, doc in {
        "X x input data": "The input of the function.",
        "Y y Z C output": "The value of the function.",
        "A": "The first operand.",
        "B": "The second operand.",
        "dY dy dC dZ epsilon": "The gradient that arrives at the function's output.",
        "dX dx": "The gradient with respect to the function's input.",
        "dA": "The gradient with respect to A.",
        "dB": "The gradient with respect to B.",
    }.items()
    for name in names.split()
}


def _declaration(signature: str, options: dict[str, Any], elementwise: bool) -> Callable[[Kernel], Kernel]:
    def declare(kernel: Kernel) -> Kernel:
        register(_declared(signature, kernel, options, elementwise))
        return kernel

    return declare


def _declared(signature: str, kernel: Rule, options: dict[str, Any], elementwise: bool) -> Op:
    if (match := _SIGNATURE.fullmatch(signature)) is None:
        raise ValueError(f"The signature {signature!r} should read like 'Name(X, dY) -> dX'.")
    name, inputs, outputs = match.groups()
    types = _DEFAULT_TYPES | {key: frozenset(dtypes) for key, dtypes in options.pop("types", {}).items()}
    flagged = {field: options.pop(option, ()) for option, field in _PORT_FLAGS.items()}
    if options.get("reshapes"):
        options["view"] = True
    if options.get("view"):
        options["moves_data"] = True

    text = inspect.cleandoc(options.pop("doc", None) or kernel.__doc__ or name)
    summary, _, rest = text.partition("\n\n")
    docs = {key: " ".join(doc.split()) for key, doc in _NAMED_LINE.findall(rest)}

    def port(written: str, flags: Mapping[str, Collection[str]]) -> Port:
        if (parts := _PORT.fullmatch(written)) is None or (parts[3] or "T") not in types:
            raise ValueError(f"{name} has a port {written.strip()!r} that is malformed or of an undeclared type.")
        key, mark, variable = parts[1], parts[2], parts[3] or "T"
        doc = docs.get(key) or _USUAL_DOCS.get(key, "")
        marks = {field: key in names for field, names in flags.items()}
        return Port(key, doc, variable, types[variable], mark == "?", mark == "...", **marks)

    attrs = {
        key: Attribute.from_parameter(parameter, docs.get(key, ""))
        for key, parameter in inspect.signature(kernel, eval_str=True).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and key not in ("out", "output_count")
    }
    family = options.pop("family", None) or kernel.__module__.removeprefix("ops.library.").partition(".")[0]
    served = options.pop("onnx", False)
    outs = tuple(port(written, {}) for written in outputs.split(","))
    derives = options.get("is_formula") and "gradient" not in options and outs[0].dtypes & FLOATS
    return (with_formula_gradient if derives and not fills_out(kernel) else Op)(
        name=name,
        family=family,
        serves=name if served is True else served or None,
        doc=f"{summary}\n\n{_NAMED_LINE.sub('', rest)}".strip(),
        inputs=tuple(port(written, flagged) for written in inputs.split(",") if written.strip()),
        outputs=outs,
        attrs=attrs,
        kernel=kernel,
        elementwise=elementwise,
        **options,
    )
