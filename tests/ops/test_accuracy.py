"""Every unary op's value, gradient and second derivative over the whole range of float32 and float64."""

import mpmath as mp
import numpy as np
import pytest

from ops.core.registry import all_ops
from ops.inprocess import bind, gradient
from opserve.dtypes import FLOAT32, FLOAT64
from tests.ops.unary_references import CURVES

MAX_ULPS = {"value": 4, "gradient": 4, "second derivative": 8}
INPUT_ULPS = 2
# These get no allowance for a moved input.
STRICT = {"Sinh", "Cos", "Log1p", "Relu", "Tanh", "Ceil", "Floor", "Round", "Sign", "Abs"}
# Kinks, poles, zeros of a derivative, changes of formula, and where exponentials underflow or overflow.
LANDMARKS = [0.5, 0.75179152, 0.75246142, 1, 1.19243121, 1.27846454, 1.5, np.pi / 2, 2.5, 3, np.pi, 4, 6, 42]
EDGES = {FLOAT32: [(9, 15), (43, 53), (86, 109)], FLOAT64: [(20, 22), (26, 28), (37, 39), (353, 374), (706, 752)]}

each_curve = pytest.mark.parametrize(
    ("name", "attrs", "formulas"), CURVES, ids=[f"{name}{attrs or ''}" for name, attrs, _ in CURVES]
)


def points(dtype, count):
    """Floats of every exponent and both signs, denser where functions bend, underflow and overflow."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    integer = np.dtype(f"int{limits.bits}")
    landmarks = np.array(LANDMARKS, dtype)
    sizes = [
        rng.integers(0, np.array(limits.max).view(integer), count, integer).view(dtype),
        [0, limits.smallest_subnormal, limits.tiny / 3, limits.tiny, np.sqrt(limits.max) * 2, limits.max, 89.4, 710.4],
        np.exp(rng.uniform(-20, 3, count)),
        rng.uniform(0, 6, count),
        *(rng.uniform(low, high, count // 4) for low, high in EDGES[dtype]),
        landmarks,
        np.resize(landmarks, count) * (1 + rng.choice([-1, 1], count) * limits.eps ** rng.uniform(0.1, 1, count)),
    ]
    x = np.concatenate(sizes).astype(dtype)
    return np.concatenate([x, -x[x > 0]])


def second_derivative(name, attrs, x):
    """The Hessian's product with ones, which for an elementwise op is its diagonal."""
    function = bind(name, [x], attrs)
    (result,) = function.gradient([x], tangents={0: np.ones_like(x)}).gradient_tangents.values()
    return result


def computed(name, attrs, x):
    outputs, gradients = gradient(name, x, **attrs)[:2]
    return [*outputs.values(), *gradients.values(), second_derivative(name, attrs, x)]


def exact(formula, x):
    """NaN at a pole, and outside the real domain."""

    def at(number):
        try:
            result = formula(mp.mpf(number))
        except ZeroDivisionError:
            return np.nan
        return np.nan if isinstance(result, mp.mpc) else float(result)

    with mp.workprec(120):
        return np.array([at(number) for number in x.tolist()])


@np.errstate(all="ignore")
def ulps_outside(result, low, high):
    """How far each result is from the interval of true values. Infinity is right only where the truth rounds to it."""
    dtype = result.dtype
    nearest = np.clip(result.astype(FLOAT64), low, high)
    spacing = np.spacing(np.minimum(np.abs(nearest), np.finfo(dtype).max * 0.75).astype(dtype))
    distance = np.abs(result - nearest) / spacing
    return np.where(result == nearest.astype(dtype), 0, np.nan_to_num(distance, nan=np.inf))


@np.errstate(all="ignore")
def errors(name, x, result, truth, true_at, limit):
    """The error of each result in ULP, after the allowance for a moved input where it is needed."""
    error = ulps_outside(result, truth, truth)
    if name not in STRICT and (doubtful := (error > limit) & np.isfinite(result)).any():
        step = np.spacing(np.abs(x[doubtful]))
        nearby = [true_at(x[doubtful] + k * step) for k in range(-INPUT_ULPS, INPUT_ULPS + 1)]
        error[doubtful] = ulps_outside(result[doubtful], np.fmin.reduce(nearby), np.fmax.reduce(nearby))
    return error


def assert_accurate(name, x, results, references):
    truths = [true_at(x) for true_at in references]
    for what, result, truth, true_at in zip(MAX_ULPS, results, truths, references, strict=True):
        defined = ~np.isnan(truths[0]) & ~np.isnan(truth)
        assert defined.sum() > x.size // 10
        error = errors(name, x[defined], result[defined], truth[defined], true_at, MAX_ULPS[what])
        worst = error.argmax()
        assert error[worst] <= MAX_ULPS[what], f"The {what} is {error[worst]:.3g} ULP off at {x[defined][worst]!r}."
    assert not np.isfinite(results[0][np.isnan(truths[0])]).any()


@each_curve
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_against_mpmath(name, attrs, formulas, dtype):
    x = points(dtype, 40)
    assert_accurate(name, x, computed(name, attrs, x), [lambda x, f=f: exact(f, x) for f in formulas])


@each_curve
def test_float32_densely_against_float64(name, attrs, formulas):
    x = points(FLOAT32, 10_000)
    references = [lambda x, k=k: computed(name, attrs, x.astype(FLOAT64))[k] for k in range(3)]
    assert_accurate(name, x, computed(name, attrs, x), references)


@each_curve
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_result_does_not_depend_on_its_neighbours(name, attrs, formulas, dtype):
    x = np.append(points(dtype, 4)[::3], np.array([np.nan, np.inf, -np.inf], dtype))
    alone = [computed(name, attrs, x[k : k + 1]) for k in range(x.size)]
    np.testing.assert_array_equal(computed(name, attrs, x), np.concatenate(alone, axis=1))


def test_no_unary_op_lacks_a_reference():
    unary = {
        op.name
        for op in all_ops()
        if op.family in ("math", "activation") and op.elementwise and len(op.inputs) == 1 and not op.is_gradient
    }
    assert unary == {name for name, _, _ in CURVES}


@pytest.mark.parametrize(("name", "x", "dy"), [("Atan", 1e30, 1e30), ("Softsign", 1e30, 1e30), ("Log", 1e-40, 1e-10)])
def test_a_gradient_that_fits_is_right_where_the_slope_alone_does_not(name, x, dy):
    x, dy = np.array([x], FLOAT32), np.array([dy], FLOAT32)
    (actual,) = gradient(name, x, output_grads={0: dy}).gradients.values()
    slope = next(formulas[1] for known, _, formulas in CURVES if known == name)
    np.testing.assert_allclose(actual, dy * exact(slope, x), 1e-6)
