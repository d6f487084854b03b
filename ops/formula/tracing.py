"""Tracing: a tracer stands in for an array, and records the NumPy calls that are made on it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ops.formula.term import EXACT, Term, constant, inputs_of, make, substituted
from ops.runtime.cache import BoundedCache
from opserve.dtypes import BOOL, FLOAT64, HALVES, Array, DType

Values: TypeAlias = Any
"""An array, or the tracer that stands for it while a formula is traced."""
Formula: TypeAlias = Callable[..., Values]

TRACED: dict[Any, Formula] = {}
"""What the NumPy functions that are not exact steps mean for tracers."""

_ON_MASKS: dict[np.ufunc, Formula] = {np.add: np.bitwise_or, np.multiply: np.bitwise_and}


class UntraceableError(TypeError):
    """The function does something that a formula cannot."""


class Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("term",)

    def __init__(self, term: Term) -> None:
        self.term = term

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def itemsize(self) -> int:
        return self.term.dtype.itemsize

    def __bool__(self) -> bool:
        raise UntraceableError("it branches on the data")

    def __array__(self, *_: object, **__: object) -> Any:
        raise UntraceableError("it needs the data as an array")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Values, out: Values = None, **more: Any) -> Values:
        name = ufunc.__name__
        is_exact = name in EXACT and ufunc is getattr(np, name)
        if method != "__call__" or more or not (is_exact or ufunc in TRACED):
            raise UntraceableError(f"it calls {name}")
        *dtypes, dtype = ufunc.resolve_dtypes((*map(_promotes_as, inputs), None))
        args = tuple(map(term_of, inputs, dtypes))
        if dtype == BOOL and ufunc in _ON_MASKS:
            return _ON_MASKS[ufunc](*map(Tracer, args), out=out)
        if len(set(dtypes)) > 1 or dtypes[0] in HALVES or dtypes[0].kind not in EXACT.get(name, "fiub"):
            raise UntraceableError(f"it calls {name} on {dtypes[0].name}")
        result = Tracer(make(name, dtype, args)) if is_exact else TRACED[ufunc](*map(Tracer, args))
        if out is None:
            return result
        out[0].term = term_of(result, out[0].dtype)
        return out[0]

    def __array_function__(self, function: Any, _: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        if function not in TRACED:
            raise UntraceableError(f"it calls {function.__name__}")
        return TRACED[function](*args, **kwargs)

    def astype(self, dtype: Any, copy: bool = True) -> Values:
        return Tracer(self.term) if self.dtype == dtype else TRACED[np.astype](self, np.dtype(dtype))

    def copy(self) -> Values:
        return Tracer(self.term)

    def round(self, decimals: int = 0) -> Values:
        return TRACED[np.round](self, decimals)

    def view(self, dtype: Any) -> Values:
        if (dtype := np.dtype(dtype)).itemsize != self.itemsize or BOOL in (dtype, self.dtype):
            raise UntraceableError(f"it views {self.dtype.name} as {dtype.name}")
        return Tracer(self.term if dtype == self.dtype else make("view", dtype, (self.term,)))

    def clip(self, min: Values = None, max: Values = None) -> Values:
        return TRACED[np.clip](self, min, max)


def _promotes_as(x: Values) -> Any:
    """Python's numbers take the dtype of what they meet."""
    return type(x) if type(x) in (int, float) else x.dtype if isinstance(x, Tracer) else np.asarray(x).dtype


def term_of(x: Values, dtype: DType | None = None) -> Term:
    """The term of a tracer or a number, as `dtype` if that is given."""
    if isinstance(x, Tracer):
        return x.term if dtype is None or x.dtype == dtype else x.astype(dtype).term
    if np.ndim(x):
        raise UntraceableError("it holds an array of its own")
    return constant(x, np.asarray(x).dtype if dtype is None else dtype)


def _any_tracer(values: Sequence[Values]) -> bool:
    return any(isinstance(x, Tracer) for x in values)


def _common_terms(*values: Values) -> tuple[Term, ...]:
    dtype = np.result_type(*[x.dtype if isinstance(x, Tracer) else x for x in values])
    return tuple([term_of(x, dtype) for x in values])


def traces(*functions: Any) -> Callable[[Formula], Formula]:
    """Declare what these NumPy functions do to tracers."""

    def declare(expression: Formula) -> Formula:
        TRACED.update(dict.fromkeys(functions, expression))
        return expression

    return declare


def _choice(kind: str, mask: Values, chosen: Values, otherwise: Values) -> Tracer:
    sides = _common_terms(chosen, otherwise)
    return Tracer(make(kind, sides[0].dtype, (term_of(mask, BOOL), *sides)))


TRACED[np.where] = functools.partial(_choice, "where")


def rarely(mask: Values, careful: Values, usual: Values) -> Values:
    """`np.where` between two forms of one function. `careful` costs nothing until an element needs it.

    The derivative is that of `usual`.
    """
    if _any_tracer((mask, careful, usual)):
        return _choice("rarely", mask, careful, usual)
    return np.where(mask, careful, usual)


def library(ufunc: np.ufunc, *values: Values) -> Values:
    """A float ufunc by NumPy's own loop, which compiled code calls too."""
    if not _any_tracer(values):
        return ufunc(*values)
    args = _common_terms(*values)
    return Tracer(make("library", args[0].dtype, args, ufunc))


def times(a: Values, b: Values) -> Values:
    """The chain rule's product: an exact 0 wins over an infinite or NaN factor."""
    if not _any_tracer((a, b)):
        return zero_wins_product(a, b)
    args = _common_terms(a, b)
    return Tracer(make("times", args[0].dtype, args))


def zero_wins_product(a: Values, b: Values) -> Values:
    product = a * b
    return rarely(product != product, np.where((a == 0) | (b == 0), 0, product), product)


def zero_wins_quotient(a: Values, b: Values) -> Values:
    quotient = a / b
    return rarely(quotient != quotient, np.where((a == 0) | (abs(b) == np.inf), 0, quotient), quotient)


def _reduction(kind: str, x: Tracer, axis: int | Sequence[int], dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    term = term_of(x, None if dtype is None else np.dtype(dtype))
    # NumPy sums narrow integers in a wider dtype.
    widens = kind != "max" and term.dtype.kind != "f" and term.dtype.itemsize < 8
    if not keepdims or term.dtype in HALVES or term.dtype == BOOL or widens:
        raise UntraceableError(f"it takes a {kind} without keepdims, or of {term.dtype.name}")
    axes = tuple(np.atleast_1d(axis).tolist())
    return Tracer(make(kind, term.dtype, (term,), axes) if axes else term)


TRACED[np.sum] = functools.partial(_reduction, "sum")
TRACED[np.prod] = functools.partial(_reduction, "prod")
TRACED[np.max] = functools.partial(_reduction, "max")


@traces(np.mean)
def _mean(x: Tracer, axis: int | Sequence[int], dtype: Any = None, *, keepdims: bool = False) -> Values:
    total = _reduction("sum", x, axis, dtype, keepdims=keepdims)
    return total / row_length(axis).astype(total.dtype)


def running(combine: np.ufunc, x: Tracer, axis: int) -> Values:
    """`np.add.accumulate` or `np.multiply.accumulate` along a row of one axis."""
    return Tracer(make({"add": "cumsum", "multiply": "cumprod"}[combine.__name__], x.dtype, (x.term,), (axis,)))


def row_length(axis: int | Sequence[int]) -> Values:
    """The number of elements that a sum along these axes takes, in float64."""
    axes = tuple(np.atleast_1d(axis).tolist())
    return Tracer(make("count", FLOAT64, (), axes) if axes else constant(1, FLOAT64))


class Opaque(NamedTuple):
    """A kernel that could not be traced, and why. It takes blocks of one shape, and fills `out`."""

    kernel: Callable[..., None]
    reason: str
    holds_array: bool


def opaque(function: Formula, args: Sequence[Term], dtype: DType, error: BaseException, holds_array: bool) -> Term:
    """The function as one step that only NumPy can run, since tracing it raised the error."""

    def kernel(*blocks: Array, out: Array) -> None:
        if (result := function(*blocks)) is None:
            raise TypeError("The kernel returned None in place of an array.")
        out[...] = result

    reason = str(error) if isinstance(error, UntraceableError) else f"tracing it raises {type(error).__name__}"
    return make("opaque", dtype, tuple(args), Opaque(kernel, reason, holds_array))


class Applied(NamedTuple):
    """A function with its keywords, and what it computes from inputs of certain dtypes."""

    pulls: Sequence[Formula | None]
    keywords: tuple[tuple[str, Any], ...]
    body: Term
    holds_array: bool = False


_bodies: BoundedCache[Term] = BoundedCache(1024)


def trace(expression: Formula, dtypes: Sequence[DType], keywords: Mapping[str, Any]) -> Term:
    key: Hashable = (expression, tuple(dtypes), repr(keywords))
    if (body := _bodies.get(key)) is None:
        inputs = inputs_of(dtypes)
        try:
            with np.errstate(all="ignore"):
                body = term_of(expression(*map(Tracer, inputs), **keywords))
        except Exception as error:
            body = opaque(functools.partial(expression, **keywords), inputs, dtypes[0], error, has_array(keywords))
        # The repr of an array leaves elements out.
        if not has_array(keywords):
            _bodies.put(key, body, 1)
    return body


def has_array(keywords: Mapping[str, Any]) -> bool:
    return any(isinstance(value, np.ndarray) for value in keywords.values())


Rules: TypeAlias = Formula | Sequence[Formula | None]


def _pull_by(slope: Formula) -> Formula:
    def pull(dy: Values, *values: Values, **keywords: Any) -> Values:
        body = trace(slope, [x.dtype for x in values], keywords)
        return dy * Tracer(substituted(body, [x.term for x in values])).astype(dy.dtype)

    return pull


def _listed(rules: Rules) -> Sequence[Formula | None]:
    return (rules,) if callable(rules) else rules


def _with_gaps(function: Formula, gaps: Sequence[bool]) -> Formula:
    """A function of the other arguments, which passes None in each gap."""

    def filled(*values: Values, **keywords: Any) -> Values:
        given = iter(values)
        return function(*[None if gap else next(given) for gap in gaps], **keywords)

    return filled


def _rules_with_gaps(rules: Rules, gaps: Sequence[bool], before: int) -> Rules:
    kept = [rule for rule, gap in zip(_listed(rules), gaps, strict=False) if not gap]
    return [rule and _with_gaps(rule, [*[False] * before, *gaps]) for rule in kept]


def _applied(pulls: Sequence[Formula | None], keywords: Mapping[str, Any], body: Term) -> Applied:
    if has_array(keywords):  # It cannot be hashed.
        return Applied(tuple([pull and functools.partial(pull, **keywords) for pull in pulls]), (), body, True)
    return Applied(pulls, tuple(keywords.items()), body)


def formula(*, slope: Rules = (), pull: Rules = ()) -> Callable[[Formula], Formula]:
    """Give a function its own derivative, where the mechanical one would cancel or overflow.

    `slope` takes the function's arguments and keywords; with several arguments, give a slope or None for each.
    `pull` instead takes the upstream gradient first and gives the gradient, for a slope that alone may not fit.
    """
    pulls = tuple([one and _pull_by(one) for one in _listed(slope)] or _listed(pull))

    def decorate(body: Formula) -> Formula:
        @functools.cache
        def lacking(gaps: tuple[bool, ...]) -> Formula:
            declare = formula(slope=_rules_with_gaps(slope, gaps, 0), pull=_rules_with_gaps(pull, gaps, 1))
            return declare(_with_gaps(body, gaps))

        @functools.wraps(body)
        def function(*values: Values, **keywords: Any) -> Values:
            if not _any_tracer(values):
                return body(*values, **keywords)
            if any(gaps := tuple([x is None for x in values])):
                return lacking(gaps)(*[x for x in values if x is not None], **keywords)
            like = next(x.dtype for x in values if isinstance(x, Tracer))
            args = tuple([term_of(x, like if type(x) in (int, float) else None) for x in values])
            applied = _applied(pulls, keywords, trace(body, [x.dtype for x in args], keywords))
            return Tracer(make("apply", applied.body.dtype, args, applied))

        return function

    return decorate


@formula(pull=[None])
def without_slope(x: Values) -> Values:
    """`x`, through which no derivative passes. For a shift or scale that cancels out of the result."""
    return x
