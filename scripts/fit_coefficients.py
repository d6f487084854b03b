"""Fits the kernels' approximations: `python scripts/fit_coefficients.py > ops/formula/coefficients.py`."""

import mpmath as mp

mp.mp.dps = 70
POINTS = 120
ROUNDS = 24


def fit(function, weight, span, degrees):
    """The numerator, denominator and largest weighted error of a near-minimax rational function on a span.

    Each round solves a linear least-squares problem, reweighted by the last denominator and by Lawson's rule.
    """
    top, bottom = degrees
    start, end = span
    xs = [start + (end - start) * mp.sin(mp.pi * (k + 0.5) / (2 * POINTS)) ** 2 for k in range(POINTS)]
    values, weights = [function(x) for x in xs], [weight(x) for x in xs]
    rows = [
        [x**k for k in range(top, -1, -1)] + [-y * x**k for k in range(bottom - 1, -1, -1)] + [y * x**bottom]
        for x, y in zip(xs, values, strict=True)
    ]
    emphasis, divisors, fits = [1] * POINTS, [1] * POINTS, []
    for done in range(ROUNDS):
        scales = [w * mp.sqrt(e) / d for w, e, d in zip(weights, emphasis, divisors, strict=True)]
        *columns, target = zip(*[[s * term for term in row] for s, row in zip(scales, rows, strict=True)], strict=True)
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
        solution = list(mp.lu_solve(normal, mp.matrix([mp.fdot(a, target) for a in columns])))
        numerator, denominator = solution[: top + 1], [1, *solution[top + 1 :]]
        divisors = [horner(denominator, x) for x in xs]
        errors = [
            abs(w * (horner(numerator, x) / d - y)) for x, y, w, d in zip(xs, values, weights, divisors, strict=True)
        ]
        fits.append((numerator, denominator, max(errors)))
        if done >= 4:
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    return min(fits, key=lambda candidate: candidate[2])


def horner(coefficients, x):
    return mp.fsum(c * x**k for k, c in enumerate(reversed(coefficients)))


def odd(function, leading=1):
    """R and its weight, for function(x) = leading · x + x³ R(x²)."""

    def ratio(z):
        return function(mp.sqrt(z)) / mp.sqrt(z)

    return lambda z: (ratio(z) - leading) / z, lambda z: z / ratio(z)


def erf_ratio(z):
    return z / mp.erf(mp.sqrt(z)) ** 2


def normal_tail(a):
    return mp.ncdf(-a) * mp.exp(a * a / 2)


GELU_MINIMUM = mp.findroot(lambda a: mp.ncdf(-a) - a * mp.npdf(a), 0.75)


def gelu_slope(a):
    return (normal_tail(a) - a / mp.sqrt(2 * mp.pi)) / (GELU_MINIMUM - a)


def trough(gelu):
    """The slope around its lowest point, as a function of x + 1.5."""
    return relative(lambda t: mp.diff(gelu, t - 1.5))


def gelu_rise(z):
    return (mp.diff(exact_gelu, mp.sqrt(z)) - 0.5) / mp.sqrt(z)


def exact_gelu(x):
    return x * mp.ncdf(x)


def tanh_gelu(x):
    return x / (1 + mp.exp(-mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3)))


def relative(function):
    return function, lambda x: 1 / function(x)


def beside_bell(function):
    """Rounding x² already costs exp(−x²/2) a relative error that grows as x²/2, so its cofactor's may too."""
    return function, lambda x: 1 / (function(x) * (1 + x * x / 2))


# Name: the formula, R, the weight that turns R's error into the formula's relative one, R's span, the degrees.
FITS = {
    "EXP": (
        "eˣ − 1 = x + x² R(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x * x / abs(mp.expm1(x)),
        (-0.347, 0.347),
        (4, 0),
    ),
    "LOG": ("2 atanh x = 2x + x³ R(x²)", *odd(lambda x: 2 * mp.atanh(x), 2), (0, 0.0295), (2, 0)),
    "SIN": ("sin x = x + x³ R(x²)", *odd(mp.sin), (0, 0.625), (2, 0)),
    "COS": ("cos x = 1 + x² R(x²)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z, (0, 0.625), (3, 0)),
    "ASIN": ("asin x = x + x³ R(x²)", *odd(mp.asin), (0, 0.25), (4, 0)),
    "ATAN": ("atan x = x + x³ R(x²)", *odd(mp.atan), (0, 1), (2, 3)),
    "ERF": (
        "erf x = x / √(x² + 1 / R(x²)⁴)",
        lambda z: (erf_ratio(z) - z) ** -0.25,
        lambda z: 2 * (erf_ratio(z) - z) ** 1.25 / erf_ratio(z),
        (0, 16),
        (6, 0),
    ),
    "NORMAL_TAIL_32": ("Φ(−x) = exp(−x²/2) R(x)", *beside_bell(normal_tail), (0, 15), (4, 4)),
    "NORMAL_TAIL_64": ("Φ(−x) = exp(−x²/2) R(x)", *relative(normal_tail), (0, 40), (9, 10)),
    "GELU_SLOPE_32": ("gelu′(−x) = exp(−x²/2) (GELU_MINIMUM − x) R(x)", *beside_bell(gelu_slope), (0, 15), (4, 4)),
    "GELU_SLOPE_64": ("gelu′(−x) = exp(−x²/2) (GELU_MINIMUM − x) R(x)", *relative(gelu_slope), (0, 40), (9, 9)),
    "GELU_RISE_32": ("gelu′(x) = ½ + x R(x²)", *relative(gelu_rise), (0, 0.141), (3, 0)),
    "GELU_RISE_64": ("gelu′(x) = ½ + x R(x²)", *relative(gelu_rise), (0, 0.141), (7, 0)),
    "GELU_TROUGH_32": ("gelu′(x − 1.5) = R(x)", *trough(exact_gelu), (-0.375, 0.375), (7, 0)),
    "GELU_TROUGH_64": ("gelu′(x − 1.5) = R(x)", *trough(exact_gelu), (-0.375, 0.375), (14, 0)),
    "TANH_GELU_TROUGH_32": ("The same for the tanh form", *trough(tanh_gelu), (-0.375, 0.375), (7, 0)),
    "TANH_GELU_TROUGH_64": ("The same for the tanh form", *trough(tanh_gelu), (-0.375, 0.375), (15, 0)),
}


def main():
    print('"""Written by scripts/fit_coefficients.py. R is a polynomial or a quotient of two, highest power first."""')
    print(f"\n# fmt: off\n# Gelu is lowest at minus this.\nGELU_MINIMUM = {float(GELU_MINIMUM)!r}")
    for name, (formula, function, weight, span, degrees) in FITS.items():
        numerator, denominator, error = fit(function, weight, span, degrees)
        print(f"\n# {formula}, for R's argument from {span[0]} to {span[1]}. Weighted error {float(error):.1e}.")
        print(f"{name} = (")
        for part in (numerator, denominator) if degrees[1] else (numerator,):
            numbers = [f"{float(c)!r}," for c in part]
            lines = [" ".join(numbers[k : k + 4]) for k in range(0, len(numbers), 4)]
            print("    (" + "\n     ".join(lines)[:-1] + ")," if degrees[1] else "    " + "\n    ".join(lines))
        print(")")


if __name__ == "__main__":
    main()
