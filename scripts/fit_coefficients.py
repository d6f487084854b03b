"""Fits the kernels' approximations: `python scripts/fit_coefficients.py > ops/library/math/coefficients.py`."""

import mpmath as mp

mp.mp.dps = 70
POINTS = 120
ROUNDS = 24


def fit(function, weight, end, degrees):
    """The numerator, denominator and largest weighted error of a near-minimax rational function on (0, end).

    Each round solves a linear least-squares problem, reweighted by the last denominator and by Lawson's rule.
    """
    top, bottom = degrees
    xs = [end * mp.sin(mp.pi * (k + 0.5) / (2 * POINTS)) ** 2 for k in range(POINTS)]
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


def sinh_ratio(z):
    return mp.sinh(mp.sqrt(z)) / mp.sqrt(z)


def atan_ratio(z):
    return mp.atan(mp.sqrt(z)) / mp.sqrt(z)


def erf_ratio(z):
    return z / mp.erf(mp.sqrt(z)) ** 2


def normal_tail(a):
    return mp.ncdf(-a) * mp.exp(a * a / 2)


GELU_MINIMUM = mp.findroot(lambda a: mp.ncdf(-a) - a * mp.npdf(a), 0.75)


def gelu_slope(a):
    return (normal_tail(a) - a / mp.sqrt(2 * mp.pi)) / (GELU_MINIMUM - a)


def relative(function):
    return function, lambda x: 1 / function(x)


def beside_bell(function):
    """Rounding x² already costs exp(−x²/2) a relative error that grows as x²/2, so its cofactor's may too."""
    return function, lambda x: 1 / (function(x) * (1 + x * x / 2))


# Name: the formula, R, the weight that turns R's error into the formula's relative one, the range's end, the degrees.
FITS = {
    "SINH": ("sinh x = x + x³ R(x²)", lambda z: (sinh_ratio(z) - 1) / z, lambda z: z / sinh_ratio(z), 16, (5, 0)),
    # The extra weight at 1 makes the right angle come out correctly rounded.
    "ATAN": (
        "atan x = x + x³ R(x²)",
        lambda z: (atan_ratio(z) - 1) / z,
        lambda z: z / atan_ratio(z) * (1 + 9 * z**200),
        1,
        (2, 2),
    ),
    "ERF": (
        "erf x = x / √(x² + 1 / R(x²)⁴)",
        lambda z: (erf_ratio(z) - z) ** -0.25,
        lambda z: 2 * (erf_ratio(z) - z) ** 1.25 / erf_ratio(z),
        16,
        (5, 0),
    ),
    "NORMAL_TAIL_32": ("Φ(−x) = exp(−x²/2) R(x)", *beside_bell(normal_tail), 15, (3, 4)),
    "NORMAL_TAIL_64": ("Φ(−x) = exp(−x²/2) R(x)", *relative(normal_tail), 40, (9, 10)),
    "GELU_SLOPE_32": ("gelu′(−x) = exp(−x²/2) (GELU_MINIMUM − x) R(x)", *beside_bell(gelu_slope), 15, (3, 3)),
    "GELU_SLOPE_64": ("gelu′(−x) = exp(−x²/2) (GELU_MINIMUM − x) R(x)", *relative(gelu_slope), 40, (9, 9)),
}


def main():
    print('"""Written by scripts/fit_coefficients.py. R is a polynomial or a quotient of two, highest power first."""')
    print(f"\n# fmt: off\n# Gelu is lowest at minus this.\nGELU_MINIMUM = {float(GELU_MINIMUM)!r}")
    for name, (formula, function, weight, end, degrees) in FITS.items():
        numerator, denominator, error = fit(function, weight, end, degrees)
        print(f"\n# {formula}, for R's argument from 0 to {end}. Weighted error {float(error):.1e}.\n{name} = (")
        for part in (numerator, denominator) if degrees[1] else (numerator,):
            numbers = [f"{float(c)!r}," for c in part]
            lines = [" ".join(numbers[k : k + 4]) for k in range(0, len(numbers), 4)]
            print("    (" + "\n     ".join(lines)[:-1] + ")," if degrees[1] else "    " + "\n    ".join(lines))
        print(")")


if __name__ == "__main__":
    main()
