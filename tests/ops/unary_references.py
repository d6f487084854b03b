"""Each unary op's value and first two derivatives in mpmath, written so that no precision is lost in the tails."""

import functools

import mpmath as mp


def exp(x):
    """Far outside the range of float64, the exact exponent does not matter and is slow to find."""
    return mp.exp(max(-5000, min(x, 5000)))


def expm1(x):
    return mp.expm1(x) if abs(x) < 1 else exp(x) - 1


def sinh(x):
    return (expm1(x) - expm1(-x)) / 2


def cosh(x):
    return (exp(x) + exp(-x)) / 2


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softplus(x):
    return max(x, 0) + mp.log1p(exp(-abs(x)))


def clamp(x, low, high):
    return max(low, min(x, high))


def normal(x):
    return mp.ncdf(clamp(x, -100, 100))


def gated(t, slope):
    """x · sigmoid(t(x))."""
    return lambda x: x * sigmoid(t(x)), lambda x: sigmoid(t(x)) * (1 + x * slope(x) * sigmoid(-t(x)))


def gelu(approximate="none"):
    if approximate == "none":
        return lambda x: x * normal(x), lambda x: normal(x) + x * exp(-x * x / 2) / mp.sqrt(2 * mp.pi)
    return gated(
        lambda x: mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3), lambda x: mp.sqrt(8 / mp.pi) * (1 + 3 * x * x * 0.044715)
    )


def selu(alpha=1.6732632423543772, gamma=1.0507009873554805):
    return lambda x: gamma * (x if x > 0 else alpha * expm1(x)), lambda x: gamma * (1 if x > 0 else alpha * exp(x))


def clipped(low, high, at_bounds=0):
    return lambda x: clamp(x, low, high), lambda x: at_bounds if x in (low, high) else int(low < x < high)


def hard_sigmoid(alpha="0.2", beta=0.5):
    def line(x):
        return mp.mpf(alpha) * x + beta

    return lambda x: clamp(line(x), 0, 1), lambda x: mp.mpf(alpha) * (0 <= line(x) <= 1)


def thresholded(threshold):
    return lambda x: x if x > threshold else 0, lambda x: int(x > threshold)


def logit(eps=1e-6):
    def value(x):
        margin = max(min(x, 1 - x), mp.mpf(eps))
        return mp.sign(x - 0.5) * (mp.log(1 - margin) - mp.log(margin))

    return value, lambda x: 1 / (x * (1 - x)) if min(x, 1 - x) >= eps else 0


def shrink(bias=0, lambd=0.5):
    return lambda x: x + bias if x < -lambd else x - bias if x > lambd else 0, lambda x: int(abs(x) > lambd)


def rational_tanh():
    def growth(u):
        return u + u**2 + 1.41645 * u**4

    def slope(u):
        return (1 + 2 * u + 4 * 1.41645 * u**3) / (1 + growth(u)) ** 2

    return (
        lambda x: 1.7159 * mp.sign(x) * growth(abs(x) / 1.5) / (1 + growth(abs(x) / 1.5)),
        lambda x: 1.7159 * slope(abs(x) / 1.5) / 1.5,
    )


def step(function):
    return function, lambda x: 0


def real_cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


PLAIN = {
    "Abs": (abs, mp.sign),
    "Acos": (mp.acos, lambda x: -1 / mp.sqrt(1 - x * x)),
    "Acosh": (mp.acosh, lambda x: 1 / mp.sqrt(x * x - 1)),
    "Asin": (mp.asin, lambda x: 1 / mp.sqrt(1 - x * x)),
    "Asinh": (mp.asinh, lambda x: 1 / mp.sqrt(1 + x * x)),
    "Atan": (mp.atan, lambda x: 1 / (1 + x * x)),
    "Atanh": (mp.atanh, lambda x: 1 / (1 - x * x)),
    "Cbrt": (real_cbrt, lambda x: 1 / (3 * real_cbrt(x) ** 2)),
    "Ceil": step(mp.ceil),
    "Cos": (mp.cos, lambda x: -mp.sin(x)),
    "Cosh": (cosh, sinh),
    "Cube": (lambda x: x**3, lambda x: 3 * x * x),
    "Erf": (lambda x: mp.erf(clamp(x, -10, 10)), lambda x: 2 * exp(-x * x) / mp.sqrt(mp.pi)),
    "Exp": (exp, exp),
    "Expm1": (expm1, exp),
    "Floor": step(mp.floor),
    "HardSwish": (lambda x: x * clamp(x + 3, 0, 6) / 6, lambda x: 0 if x <= -3 else 1 if x >= 3 else (2 * x + 3) / 6),
    "Log": (mp.log, lambda x: 1 / x),
    "Log1p": (mp.log1p, lambda x: 1 / (1 + x)),
    "Mish": (
        lambda x: x * sinh(softplus(x)) / cosh(softplus(x)),
        lambda x: sinh(softplus(x)) / cosh(softplus(x)) + x * sigmoid(x) / cosh(softplus(x)) ** 2,
    ),
    "Neg": (lambda x: -x, lambda x: -1),
    "Reciprocal": (lambda x: 1 / x, lambda x: -1 / (x * x)),
    "Relu": clipped(0, mp.inf),
    "Round": step(mp.nint),
    "Rsqrt": (lambda x: 1 / mp.sqrt(x), lambda x: -1 / (2 * x * mp.sqrt(x))),
    "Sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "Sign": step(mp.sign),
    "Sin": (mp.sin, mp.cos),
    "Sinh": (sinh, cosh),
    "Softplus": (softplus, sigmoid),
    "Softsign": (lambda x: x / (1 + abs(x)), lambda x: 1 / (1 + abs(x)) ** 2),
    "Sqr": (lambda x: x * x, lambda x: 2 * x),
    "Sqrt": (mp.sqrt, lambda x: 1 / (2 * mp.sqrt(x))),
    "Tan": (mp.tan, lambda x: 1 / mp.cos(x) ** 2),
    "Tanh": (lambda x: sinh(x) / cosh(x), lambda x: 1 / cosh(x) ** 2),
    "hardsigmoid": hard_sigmoid(),
    "hardtanh": clipped(-1, 1, at_bounds=1),
    "rationaltanh": rational_tanh(),
    "rectifiedtanh": (lambda x: max(sinh(x) / cosh(x), 0), lambda x: 1 / cosh(x) ** 2 if x > 0 else 0),
    "selu": selu(),
}

# A function from attributes to the two formulas, and the attributes to try beside the defaults.
WITH_ATTRIBUTES = {
    "Celu": (
        lambda alpha=1: (lambda x: x if x > 0 else alpha * expm1(x / alpha), lambda x: exp(min(x, 0) / alpha)),
        [{"alpha": 2.5}, {"alpha": -0.5}],
    ),
    "Elu": (
        lambda alpha=1: (lambda x: x if x >= 0 else alpha * expm1(x), lambda x: 1 if x >= 0 else alpha * exp(x)),
        [{"alpha": -0.7}, {"alpha": 0}],
    ),
    "Gelu": (gelu, [{"approximate": "tanh"}]),
    "HardSigmoid": (hard_sigmoid, [{"alpha": -0.3, "beta": 0.4}, {"alpha": 0}]),
    "LeakyRelu": (
        lambda alpha=0.01: (lambda x: x if x >= 0 else alpha * x, lambda x: 1 if x >= 0 else alpha),
        [{"alpha": -0.5}, {"alpha": 0}, {"alpha": 3}],
    ),
    "Logit": (logit, [{"eps": 0}, {"eps": 0.2}]),
    "ReluN": (lambda n=6: clipped(0, n), [{"n": 0.75}]),
    "Scale": (lambda scale=1: (lambda x: scale * x, lambda x: scale), [{"scale": -0.3}, {"scale": 1e50}]),
    "Selu": (selu, [{"alpha": -1.5, "gamma": -1.25}]),
    "Shrink": (shrink, [{"bias": 1.5, "lambd": 1.5}, {"bias": -0.25, "lambd": -1}]),
    "Swish": (lambda alpha=1: gated(lambda x: alpha * x, lambda x: alpha), [{"alpha": -1.702}, {"alpha": 0}]),
    "ThresholdedRelu": (lambda alpha=1: thresholded(alpha), [{"alpha": -1.5}]),
    "relu": (lambda cutoff=0: clipped(cutoff, mp.inf), [{"cutoff": -1.5}]),
    "relu6": (lambda cutoff=0: clipped(cutoff, 6), [{"cutoff": 1.5}]),
    "thresholdedrelu": (lambda theta=0: thresholded(theta), [{"theta": -1.5}]),
}


def tanh(x):
    return sinh(x) / cosh(x)


def gated_curvature(x, t, slope, bend):
    return sigmoid(t) * sigmoid(-t) * (2 * slope + x * bend - x * slope**2 * tanh(t / 2))


def gelu_curvature(x, approximate="none"):
    if approximate == "none":
        return (2 - x * x) * exp(-x * x / 2) / mp.sqrt(2 * mp.pi)
    k, c = mp.sqrt(8 / mp.pi), mp.mpf(0.044715)
    return gated_curvature(x, k * (x + c * x**3), k * (1 + 3 * c * x * x), 6 * k * c * x)


def mish_curvature(x):
    return sigmoid(x) / cosh(softplus(x)) ** 2 * (2 + x * (sigmoid(-x) - 2 * sigmoid(x) * tanh(softplus(x))))


def rational_tanh_curvature(x):
    with mp.workprec(1300):  # The two products cancel near 0.
        u, c = abs(x) / 1.5, mp.mpf(1.41645)
        g = 1 + u + u**2 + c * u**4
        return 1.7159 * mp.sign(x) * ((2 + 12 * c * u * u) * g - 2 * (1 + 2 * u + 4 * c * u**3) ** 2) / g**3 / 2.25


def selu_curvature(x, alpha=1.6732632423543772, gamma=1.0507009873554805):
    return 0 if x > 0 else gamma * alpha * exp(x)


# Of x and the attributes. The ops that are left out are made of straight pieces.
CURVATURES = {
    "Acos": lambda x: -x / mp.sqrt(1 - x * x) ** 3,
    "Acosh": lambda x: -x / mp.sqrt(x * x - 1) ** 3,
    "Asin": lambda x: x / mp.sqrt(1 - x * x) ** 3,
    "Asinh": lambda x: -x / mp.sqrt(1 + x * x) ** 3,
    "Atan": lambda x: -2 * x / (1 + x * x) ** 2,
    "Atanh": lambda x: 2 * x / (1 - x * x) ** 2,
    "Cbrt": lambda x: -2 / (9 * real_cbrt(x) ** 5),
    "Celu": lambda x, alpha=1: 0 if x >= 0 else exp(x / alpha) / alpha,
    "Cos": lambda x: -mp.cos(x),
    "Cosh": cosh,
    "Cube": lambda x: 6 * x,
    "Elu": lambda x, alpha=1: 0 if x >= 0 else alpha * exp(x),
    "Erf": lambda x: -4 * x * exp(-x * x) / mp.sqrt(mp.pi),
    "Exp": exp,
    "Expm1": exp,
    "Gelu": gelu_curvature,
    "HardSwish": lambda x: mp.mpf(abs(x) < 3) / 3,
    "Log": lambda x: -1 / x**2,
    "Log1p": lambda x: -1 / (1 + x) ** 2,
    "Logit": lambda x, eps=1e-6: (2 * x - 1) / (x * (1 - x)) ** 2 if min(x, 1 - x) >= eps else 0,
    "Mish": mish_curvature,
    "Reciprocal": lambda x: 2 / x**3,
    "Rsqrt": lambda x: 3 / (4 * mp.sqrt(x) ** 5),
    "Selu": selu_curvature,
    "Sigmoid": lambda x: -sigmoid(x) * sigmoid(-x) * tanh(x / 2),
    "Sin": lambda x: -mp.sin(x),
    "Sinh": sinh,
    "Softplus": lambda x: sigmoid(x) * sigmoid(-x),
    "Softsign": lambda x: -2 * mp.sign(x) / (1 + abs(x)) ** 3,
    "Sqr": lambda x: 2,
    "Sqrt": lambda x: -1 / (4 * mp.sqrt(x) ** 3),
    "Swish": lambda x, alpha=1: gated_curvature(x, alpha * x, mp.mpf(alpha), 0),
    "Tan": lambda x: 2 * mp.tan(x) / mp.cos(x) ** 2,
    "Tanh": lambda x: -2 * tanh(x) / cosh(x) ** 2,
    "rationaltanh": rational_tanh_curvature,
    "rectifiedtanh": lambda x: -2 * tanh(x) / cosh(x) ** 2 if x > 0 else 0,
    "selu": selu_curvature,
}


def curve(name, attrs, formulas):
    return name, attrs, (*formulas, functools.partial(CURVATURES.get(name, lambda x, **_: 0), **attrs))


CURVES = [curve(name, {}, formulas) for name, formulas in PLAIN.items()] + [
    curve(name, attrs, formulas(**attrs))
    for name, (formulas, tried) in WITH_ATTRIBUTES.items()
    for attrs in ({}, *tried)
]
