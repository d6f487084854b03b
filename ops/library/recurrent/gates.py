"""The activations that a recurrent layer may name for its gates."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ops import Floats, Strings, Values, require
from ops.core.errors import quoted
from ops.library.activation.exponential import elu
from ops.library.activation.hard import hard_sigmoid
from ops.library.activation.leaky import leaky_relu
from ops.library.activation.logistic import sigmoid, softplus
from ops.library.activation.rectifier import relu, thresholded_relu
from ops.library.activation.squashing import softsign

Activation = Callable[[Values], Values]

# Each with the defaults of the numbers that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Values], dict[str, float]]] = {
    "Affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "Elu": (elu, {"alpha": 1.0}),
    "HardSigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": (leaky_relu, {"alpha": 0.01}),
    "Relu": (relu, {}),
    "ScaledTanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "Sigmoid": (sigmoid, {}),
    "Softplus": (softplus, {}),
    "Softsign": (softsign, {}),
    "Tanh": (np.tanh, {}),
    "ThresholdedRelu": (thresholded_relu, {"alpha": 1.0}),
}
_BY_LOWERED = {name.lower(): entry for name, entry in _ACTIVATIONS.items()}


def activations_of(names: Strings, alphas: Floats, betas: Floats) -> list[Activation]:
    """Each takes the next alpha and beta, if it has a use for one."""
    numbers, functions = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        known = name.lower() in _BY_LOWERED
        require(known, "activations", f"has no activation {quoted(name)}. It has {', '.join(_ACTIVATIONS)}.")
        function, defaults = _BY_LOWERED[name.lower()]
        functions.append(functools.partial(function, **{key: next(numbers[key], x) for key, x in defaults.items()}))
    return functions


def clipping(functions: Sequence[Activation], bound: float | None) -> list[Activation]:
    def clipped(function: Activation) -> Activation:
        return function if bound is None else lambda x: function(np.clip(x, -bound, bound))

    return [*map(clipped, functions)]
