"""An op of your own. Try `opserve check --plugin snake.py`, then `opserve serve --plugin snake.py`."""

import numpy as np

from ops import pointwise


@pointwise("Snake(X) -> Y")
def snake(x, *, alpha: float = 1.0):
    """x + sin²(alpha · x) / alpha, an activation for periodic data.

    alpha: The frequency.
    """
    return x + np.sin(alpha * x) ** 2 / alpha
