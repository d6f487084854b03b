"""A loaded model. This module does not import onnx, so a service without models starts without it."""

from dataclasses import dataclass

from ops.graph.graph import Graph


class ModelError(Exception):
    """A model cannot be loaded. The message names its file."""


@dataclass(frozen=True)
class Model:
    name: str
    version: str
    graph: Graph
    opset: int
    """The opset that the file was written for."""
    doc: str
    older: tuple["Model", ...] = ()
    """The lower versions that are served too, highest first."""
