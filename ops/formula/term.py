"""The expression graph that a formula is traced into. Equal terms are one object, so shared work is done once."""

import functools
import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from opserve.dtypes import FLOAT32, FLOAT64, Array, DType

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The ufuncs whose result IEEE 754 or two's complement fixes to the bit, and the kinds of dtype that each takes.
EXACT = {
    **dict.fromkeys(["add", "subtract", "multiply", "negative", "absolute"], "fiu"),
    **dict.fromkeys(["divide", "sqrt", "floor", "ceil", "trunc", "rint"], "f"),
    **dict.fromkeys(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"], "fiub"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor", "invert"], "iub"),
    **dict.fromkeys(["left_shift", "right_shift"], "iu"),
}
REDUCTIONS = ("sum", "prod", "max")
SCANS = {"cumsum": "add", "cumprod": "multiply"}
ALONG_AXES = (*REDUCTIONS, *SCANS, "count")


class Term:
    """One step of an expression. Beside the names in `EXACT`, its kind is one of these.

    input, parameter: the array, or the number, whose position is `data`.
    constant: the number whose bytes are `data`.
    where, cast, view: as in NumPy.
    rarely: a `where` whose first choice is computed only if some element takes it.
    sum, prod, max: along the axes in `data`, which are kept. `count` is the number of elements in such a row.
    cumsum, cumprod: along the one axis in `data`, an element after another.
    library: the ufunc in `data`, by NumPy's own loop.
    opaque: the function in `data`, which could not be traced.
    apply, times, over: a function with its own slope, and the chain rule's product and quotient. None reaches a loop.
    """

    __slots__ = ("__weakref__", "args", "data", "dtype", "holds_array", "kind")

    def __init__(self, kind: str, dtype: DType, args: tuple["Term", ...], data: Any) -> None:
        self.kind = kind
        self.dtype = dtype
        self.args = args
        self.data = data
        self.holds_array: bool = getattr(data, "holds_array", False) or any(x.holds_array for x in args)
        """Whether it keeps a tensor attribute alive, of any size. No cache of terms may then keep it."""

    @property
    def value(self) -> Array:
        """The value of a constant term."""
        return np.frombuffer(self.data, self.dtype).reshape(())

    @property
    def number(self) -> float | None:
        """The value of a float constant, and None for any other term."""
        return float(self.value) if self.kind == "constant" and self.dtype in (FLOAT32, FLOAT64) else None


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A function of terms, with its latest results kept."""
    cached: Callable[..., Result] = functools.lru_cache(maxsize=1024)(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for x in args:
            if isinstance(x, Term) and x.holds_array:
                return function(*args, **keywords)
        return cached(*args, **keywords)

    return call


_terms: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()


def make(kind: str, dtype: DType, args: tuple[Term, ...] = (), data: Hashable = None) -> Term:
    key = (kind, dtype, args, data)
    if (term := _terms.get(key)) is None:
        term = Term(kind, dtype, args, data)
        if args and (simpler := _simplified(term)):
            return simpler
        _terms[key] = term
    return term


@np.errstate(all="ignore")
def constant(value: Any, dtype: DType) -> Term:
    return make("constant", dtype, (), np.array(value, dtype).tobytes())


def inputs_of(dtypes: Iterable[DType]) -> list[Term]:
    return [make("input", dtype, (), position) for position, dtype in enumerate(dtypes)]


def _simplified(term: Term) -> Term | None:
    """A cheaper term with the same bits."""
    kind, first, last = term.kind, term.args[0], term.args[-1]
    if kind in ("where", "rarely"):
        if first.kind == "constant":
            return term.args[1] if first.value else last
        return last if term.args[1] is last else None
    if (kind in EXACT or kind in ("cast", "view", "library")) and all(x.kind == "constant" for x in term.args):
        with np.errstate(all="ignore"):
            return constant(numpy_step(term)(*[x.value for x in term.args]), term.dtype)
    if kind in ("multiply", "times") and 1 in (first.number, last.number):
        return first if last.number == 1 else last
    if kind == "divide" and (divisor := last.number) and 1e-30 < abs(divisor) < 1e30:
        is_power_of_two = abs(math.frexp(divisor)[0]) == 0.5
        return make("multiply", term.dtype, (first, constant(1 / divisor, term.dtype))) if is_power_of_two else None
    if kind in ("negative", "invert", "view") and first.kind == kind and first.args[0].dtype == term.dtype:
        return first.args[0]
    if kind == "absolute" and term.dtype.kind == "f" and first.kind in ("negative", "absolute"):
        return make(kind, term.dtype, first.args)
    if kind in ("bitwise_and", "bitwise_or") and term.dtype.kind == "b":
        for known, other in ((first, last), (last, first)):
            if known.kind == "constant":
                return other if bool(known.value) == (kind == "bitwise_and") else known
    return None


def numpy_step(term: Term) -> Callable[..., Any]:
    """The NumPy function that computes an exact step, a change of dtype or a library call from its arguments."""
    dtype, ufunc = term.dtype, term.data
    if term.kind == "cast":
        return lambda x: x.astype(dtype)
    if term.kind == "view":
        return lambda x: x.view(dtype)
    if term.kind == "library":
        return lambda *arrays: _on_contiguous(ufunc, arrays)
    step: np.ufunc = getattr(np, term.kind)
    return step


def _on_contiguous(ufunc: np.ufunc, arrays: Sequence[Array]) -> Any:
    """For strided, broadcast or lone elements NumPy may pick another routine, whose last bits differ."""
    shape = np.broadcast(*arrays).shape
    size = math.prod(shape)
    rows = np.ones((len(arrays), size + 1), arrays[0].dtype)
    for row, array in zip(rows, arrays, strict=True):
        row[:size].reshape(shape)[...] = array
    return ufunc(*rows)[:size].reshape(shape)


def ordered(
    results: Iterable[Term], known: Container[Term] = (), args: Callable[[Term], Sequence[Term]] = lambda x: x.args
) -> list[Term]:
    """Each term that the results need, after its arguments, looking no further than those that are `known`."""
    order: dict[Term, None] = {}
    pending = [(term, False) for term in results][::-1]
    while pending:
        term, ready = pending.pop()
        if ready:
            order[term] = None
        elif term not in order and term not in known:
            pending.append((term, True))
            pending += [(x, False) for x in reversed(args(term))]
    return list(order)


def remade(term: Term, args: tuple[Term, ...]) -> Term:
    return term if args == term.args else make(term.kind, term.dtype, args, term.data)


def rewritten(results: Sequence[Term], rule: Callable[[Term, tuple[Term, ...]], Term]) -> list[Term]:
    """The results, with each term replaced by what `rule` makes of it and of its replaced arguments."""
    new: dict[Term, Term] = {}
    for term in ordered(results):
        new[term] = rule(term, tuple([new[x] for x in term.args]))
    return [new[term] for term in results]


def substituted(result: Term, inputs: Mapping[int, Term] | Sequence[Term]) -> Term:
    return rewritten([result], lambda term, args: inputs[term.data] if term.kind == "input" else remade(term, args))[0]


def row_terms(order: Iterable[Term], row_inputs: Container[int]) -> set[Term]:
    """The terms that have one value for a whole row, given the positions of the inputs that do."""
    found: set[Term] = set()
    for term in order:
        if term.kind == "input":
            is_row = term.data in row_inputs
        elif term.kind == "apply" and axes_of(term):
            body = term.data.body
            is_row = body in row_terms(ordered([body]), [k for k, x in enumerate(term.args) if x in found])
        else:
            is_row = term.kind in REDUCTIONS or (term.kind not in SCANS and found.issuperset(term.args))
        if is_row:
            found.add(term)
    return found


def stages_of(order: Iterable[Term]) -> dict[Term, int]:
    """For each term, the number of passes over a row that it takes to compute."""
    stages: dict[Term, int] = {}
    for term in order:
        stages[term] = max([stages[x] for x in term.args], default=0) + (term.kind in REDUCTIONS)
    return stages


def axes_of(term: Term) -> frozenset[tuple[int, ...]]:
    """The sets of axes that this one step runs along."""
    if term.kind == "apply":
        return _axes_within(term.data.body)
    return frozenset([term.data] if term.kind in ALONG_AXES else [])


@remembered
def _axes_within(body: Term) -> frozenset[tuple[int, ...]]:
    return frozenset().union(*map(axes_of, ordered([body])))
