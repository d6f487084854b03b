"""NumPy expressions, traced once and then differentiated, run by NumPy or compiled. These names write a formula."""

from ops.formula import casts, composed, elementary, powers
from ops.formula.loop import fused
from ops.formula.tracing import Values, formula, rarely, row_length, times, without_slope

__all__ = [
    "Values", "casts", "composed", "elementary", "formula", "fused", "powers", "rarely", "row_length", "times",
    "without_slope",
]  # fmt: skip
