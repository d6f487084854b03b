"""What a formula may be written with, and what becomes of a function that cannot be traced."""

import gc
import weakref

import numpy as np
import pytest
from scipy import special

from ops import GO, Array, I, Node
from ops.core.call import Call
from ops.core.declare import unlisted_pointwise
from ops.core.errors import OpError
from ops.core.registry import all_ops
from ops.core.sample import Draw
from ops.formula import formula
from ops.formula.chain import extent_of
from ops.formula.compiling import compiling
from ops.graph.graph import graph_of_op
from ops.inprocess import Function
from ops.runtime.cache import BoundedCache
from ops.testing.sampling import example_of, retyped
from opserve.dtypes import FLOATS

A, B = Draw(0).floats((2, 70), 0.1, 0.9)
UNARY = """absolute arccos arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 fabs floor log log10 log1p
log2 negative positive reciprocal rint sign sin sinh sqrt square tan tanh trunc
around copy deg2rad degrees fix rad2deg radians round"""
BINARY = """add arctan2 copysign divide float_power floor_divide fmax fmin fmod heaviside hypot logaddexp maximum
minimum multiply power remainder subtract"""


def in_place(a, b):
    total = a * 2
    total += b
    total /= 1 + a
    return total


FORMULAS = {
    **{name: lambda a, b, name=name: getattr(np, name)(a) * b for name in UNARY.split()},
    **{name: getattr(np, name) for name in BINARY.split()},
    "where": lambda a, b: np.where((a > b) & ~np.isnan(a) | np.isinf(b), a**3, np.ones_like(a) - 2**b),
    "clip": lambda a, b: np.clip(a, 0.3, b) + b.clip(max=0.5),
    "mask": lambda a, b: (a > 0.5) * b + np.logical_not(a > b).astype(a.dtype),
    "masks": lambda a, b: ((a > 0.5) * (b > 0.5) + (a < 0.7)) * b,
    "named bounds": lambda a, b: np.clip(a, a_min=0.3, a_max=b) + np.clip(b, max=0.5),
    "select": lambda a, b: np.select([a < 0.3, a < b], [a * b, 2], default=b),
    "decimals": lambda a, b: a.round(1) * b.copy() + np.round(a * 100, -1),
    "polyval": lambda a, b: np.polyval([3, -2, 0.5], a) * b,
    "nan_to_num": lambda a, b: np.nan_to_num(np.select([a < 0.3, a < 0.5], [np.nan, np.inf], a), posinf=2) * b,
    "fmax of nan": lambda a, b: np.fmax(np.where(a < 0.5, np.nan, a), b) + np.fmin(a, np.where(b < 0.5, np.nan, b)),
    "in place": in_place,
}


def function_of(kernel, signature="F(A, B) -> Y", **options):
    op = unlisted_pointwise(signature, kernel, **options)
    return Function(graph_of_op(op, [True] * len(op.inputs), {}))


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_gives_numpys_value_and_the_slopes_of_differences(name):
    plain = FORMULAS[name]
    function = function_of(lambda a, b: plain(a, b))
    result = function.gradient([A, B])
    np.testing.assert_allclose(result.outputs["Y"], plain(A, B), 1e-14)
    for name, (da, db) in {"A": (1e-6, 0), "B": (0, 1e-6)}.items():
        slope = (plain(A + da, B + db) - plain(A - da, B - db)) / 2e-6
        np.testing.assert_allclose(result.gradients[name], slope, 1e-6, 1e-8)
    single = [A.astype(np.float32), B.astype(np.float32)]
    with compiling("at once"):
        np.testing.assert_allclose(function.run(single)["Y"], plain(*single), 1e-6, 1e-7)


def test_every_elementwise_op_of_the_library_can_be_traced_for_floats():
    for op in (op for op in all_ops() if op.elementwise and op.inputs[0].dtypes & FLOATS):
        for dtype in FLOATS:
            sample = retyped(op, example_of(op), dtype)
            if all(x is None or x.dtype.kind != "i" for x in sample.inputs):
                assert not extent_of(Call(op, sample.inputs, op.read_attrs(sample.attrs)).formula).is_opaque, op


def test_a_function_that_cannot_be_traced_is_an_op_without_a_gradient():
    function = function_of(lambda x: special.gammaln(x) + 1, "F(X) -> Y")
    np.testing.assert_allclose(function.run([A.astype(np.float16)])["Y"], special.gammaln(A) + 1, 2e-3)
    with pytest.raises(OpError, match="it calls gammaln, and it declares no slope") as raised:
        function.gradient([A])
    assert raised.value.code == "no_gradient"


def test_a_slope_gives_it_one_order_and_the_next_is_refused():
    function = function_of(formula(slope=lambda x: special.digamma(x))(lambda x: special.gammaln(x)), "F(X) -> Y")
    np.testing.assert_allclose(function.gradient([A], {0: B}).gradients["X"], B * special.digamma(A))
    np.testing.assert_allclose(function.jvp([A], {0: B}).tangents["Y"], B * special.digamma(A))
    with pytest.raises(OpError, match="calls psi"):
        function.gradient([A], hessian="diagonal")


def test_zero_wins_in_a_gradient_kernel_that_fills_out():
    def root(x, *, out):
        np.sqrt(x, out=out)

    def slope(x, dy, *, out):
        out[...] = dy / (2 * np.sqrt(x))

    function = function_of(root, "F(X) -> Y", gradient=Node(unlisted_pointwise("G(X, dY) -> dX", slope), I(0), GO(0)))
    gradients = function.gradient([np.array([0.0, -1, 4])], {0: np.array([0.0, 0, 1])}).gradients
    assert gradients["X"].tolist() == [0, 0, 0.25]


@pytest.mark.parametrize("rules", ["slope", "pull"])
@pytest.mark.parametrize("given", [(True, False, False), (True, False, True), (True, True, True)])
def test_a_formula_with_its_own_slopes_may_lack_optional_inputs(given, rules):
    def affine(x, scale, shift):
        return x * (1 if scale is None else scale) + (0 if shift is None else 3 * shift)

    slopes = [lambda x, scale, shift: 1 if scale is None else scale, lambda x, *_: x, lambda *_: 3]
    pulls = [lambda dy, *inputs, slope=slope: dy * slope(*inputs) for slope in slopes]
    kernel = formula(**{rules: slopes if rules == "slope" else pulls})(affine)
    inputs = [x if is_given else None for x, is_given in zip((A, B, A * B), given, strict=True)]
    result = Function(graph_of_op(unlisted_pointwise("F(X, S?, T?) -> Y", kernel), given, {})).gradient(inputs)
    np.testing.assert_allclose(result.outputs["Y"], affine(*inputs))
    expected = [slope(*inputs) for slope, is_given in zip(slopes, given, strict=True) if is_given]
    for found, slope in zip(result.gradients.values(), expected, strict=True):
        np.testing.assert_allclose(found, slope)


def test_a_slope_sees_every_digit_of_a_tensor_attribute():
    @formula(slope=lambda x, factors: factors[0])
    def line(x, *, factors: Array):
        return x * factors[0] + factors[1]

    op = unlisted_pointwise("F(X) -> Y", line)
    for factor in (2.0, 2 + 1e-12):
        result = Function(graph_of_op(op, [True], {"factors": np.array([factor, 1])})).gradient([np.ones(1)])
        assert (result.outputs["Y"].item(), result.gradients["X"].item()) == (factor + 1, factor)


def looked_up(x, *, table: Array):
    return table[x.astype(int)]


def filled_in(x, *, table: Array, out):
    out[...] = table[x.astype(int)]


@pytest.mark.parametrize(
    "kernel", [looked_up, filled_in, formula(slope=lambda x, table: table[x.astype(int)])(looked_up)]
)
def test_a_tensor_attribute_dies_with_its_plans(kernel, monkeypatch):
    monkeypatch.setattr("ops.graph.plan.plans", BoundedCache(0))
    op, table = unlisted_pointwise("F(X) -> Y", kernel), np.arange(5.0)
    function = Function(graph_of_op(op, [True], {"table": table}))
    assert function.run([np.array([3.0])])["Y"] == 3
    if kernel not in (looked_up, filled_in):
        assert function.gradient([np.array([2.0])]).gradients["X"] == 2
    watched = weakref.ref(table)
    del table, function
    while gc.collect():
        pass
    assert watched() is None
