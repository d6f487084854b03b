"""The operator library: arrays in, arrays out, nothing of HTTP. These are the names that a declaration uses."""

from ops.attributes import Floats, Ints
from ops.budget import checkpoint
from ops.declare import op, pointwise
from ops.errors import OpError, require
from ops.gradient import GO, STEP, Forward, Gradients, I, Node, O
from ops.sample import Draw, Sample
from ops.spec import Shape, Spec, Tensor
from opserve.dtypes import Array, DType

__all__ = [
    "GO", "STEP", "Array", "DType", "Draw", "Floats", "Forward", "Gradients", "I", "Ints", "Node", "O", "OpError",
    "Sample", "Shape", "Spec", "Tensor", "checkpoint", "op", "pointwise", "require",
]  # fmt: skip
