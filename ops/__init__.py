"""The operator library: arrays in, arrays out, nothing of HTTP. These are the names that a declaration uses."""

from ops.core.attributes import Floats, Ints, Strings
from ops.core.batching import Batching, Lane, along, folding
from ops.core.declare import composite, op, pointwise, rowwise
from ops.core.errors import OpError, require
from ops.core.gradient import GO, STEP, Expression, Forward, Gradients, I, Lazy, Node, O, Symbol
from ops.core.sample import Draw, Sample
from ops.core.spec import Shape, Spec, Tensor
from ops.formula import Values
from ops.runtime.budget import checkpoint
from opserve.dtypes import Array, DType

__all__ = [
    "GO",
    "STEP",
    "Array",
    "Batching",
    "DType",
    "Draw",
    "Expression",
    "Floats",
    "Forward",
    "Gradients",
    "I",
    "Ints",
    "Lane",
    "Lazy",
    "Node",
    "O",
    "OpError",
    "Sample",
    "Shape",
    "Spec",
    "Strings",
    "Symbol",
    "Tensor",
    "Values",
    "along",
    "checkpoint",
    "composite",
    "folding",
    "op",
    "pointwise",
    "require",
    "rowwise",
]  # fmt: skip
