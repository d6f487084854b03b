"""Values as a request writes them, and the numbers that examples are filled with."""

from typing import Any

import numpy as np

from opserve.dtypes import FLOATS, NAMES, Array, DType
from opserve.numbers import nested_lists

Json = dict[str, Any]

# Exact in every float dtype, and positive for the sake of roots and logarithms. Eleven line up with few axes.
_FRACTIONS = np.array([1, 0.5, 0.25, 0.75, 0.25, 0.5, 1, 0.75, 0.25, 1, 0.5])


def json_value(value: Any) -> Any:
    """An attribute or a constant, as a request writes it."""
    if isinstance(value, np.ndarray):
        return json_tensor(value)
    if isinstance(value, np.dtype):
        return NAMES[value]
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    return nested_lists(np.asarray(value)) if isinstance(value, float | np.generic) else value


def json_tensor(array: Array, digits: int | None = None) -> Json:
    """Floats get `digits` significant digits, or else the fewest that read back as the same value."""
    data = array
    if array.dtype in FLOATS:
        texts = [f"{float(x):.{digits}g}" if digits else str(x) for x in array.flat]
        data = np.array([float(text) for text in texts]).reshape(array.shape)
    shape = {} if array.size else {"shape": list(array.shape)}
    return {"dtype": NAMES[array.dtype], **shape, "data": nested_lists(data)}


def uneven(dtype: DType, shape: tuple[int, ...]) -> Array:
    """Floats that differ, since equal ones give zeros wherever differences are taken."""
    return np.resize(_FRACTIONS, shape).astype(dtype)
