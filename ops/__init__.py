"""The operator library: arrays in, arrays out, nothing of HTTP. These are the names that a declaration uses."""

from ops.core.attributes import Floats, Ints
from ops.core.declare import op, pointwise
from ops.core.errors import OpError, require
from ops.core.gradient import GO, STEP, Forward, Gradients, I, Node, O
from ops.core.sample import Draw, Sample
from ops.core.spec import Shape, Spec, Tensor
from ops.runtime.budget import checkpoint
from opserve.dtypes import Array, DType

__all__ = [
    "GO", "STEP", "Array", "DType", "Draw", "Floats", "Forward", "Gradients", "I", "Ints", "Node", "O", "OpError",
    "Sample", "Shape", "Spec", "Tensor", "checkpoint", "op", "pointwise", "require",
]  # fmt: skip
