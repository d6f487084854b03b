"""A loaded model. This module does not import onnx, so a service without models starts without it."""

from collections.abc import Mapping
from dataclasses import dataclass

from ops.core.errors import NotFoundError, quoted, suggestion
from ops.graph.graph import Graph
from ops.graph.stamps import Stamps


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
    revision: str
    """A digest of its files. Unlike the version, it changes when a file is replaced."""
    stamps: Stamps
    """The files of all its versions, as they were just before they were read."""
    older: tuple["Model", ...] = ()
    """The lower versions that are served too, highest first."""

    @property
    def identity(self) -> dict[str, str]:
        """What a reply says of the model that answered."""
        return {"model_version": self.version, "model_revision": self.revision}


def find_model(models: Mapping[str, Model], name: str) -> Model:
    if name not in models:
        hint = suggestion(name, models) if models else " The service was started without models."
        raise NotFoundError("unknown_model", f"There is no model {quoted(name)}.{hint}")
    return models[name]
