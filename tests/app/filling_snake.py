"""A plug-in whose kernels fill `out`, and whose gradient op is known by its name."""

import numpy as np

from ops import GO, Array, I, Node, pointwise


@pointwise("Snake(X) -> Y", gradient=Node("SnakeGradient", I(0), GO(0)), example=[-1.0, 0.0, 2.0])
def snake(x: Array, *, alpha: float = 1.0, out: Array) -> None:
    """x + sin²(alpha · x) / alpha, an activation for periodic data.

    alpha: The frequency.
    """
    out[...] = x + np.sin(alpha * x) ** 2 / alpha


@pointwise("SnakeGradient(X, dY) -> dX")
def snake_gradient(x: Array, dy: Array, *, alpha: float = 1.0, out: Array) -> None:
    """dY · (1 + sin(2 · alpha · x))."""
    out[...] = dy * (1 + np.sin(2 * alpha * x))
