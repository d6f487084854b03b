"""Which op or model a name under /v2 stands for."""

from typing import NamedTuple

from app.http.endpoints import Catalogue
from ops.core.errors import NotFoundError, quoted, suggestion
from ops.core.registry import all_ops, find
from ops.core.schema import Op
from ops.graph.model import Model

GRADIENT_MODEL = ".gradient"


class Served(NamedTuple):
    target: Op | Model
    gradient: bool

    @property
    def name(self) -> str:
        return self.target.name + GRADIENT_MODEL * self.gradient

    @property
    def version(self) -> str:
        return self.target.version if isinstance(self.target, Model) else "1"

    @property
    def versions(self) -> dict[str, "Served"]:
        """This version and the lower ones that are served."""
        older = self.target.older if isinstance(self.target, Model) else ()
        return {self.version: self} | {model.version: self._replace(target=model) for model in older}


def all_served(catalogue: Catalogue) -> list[Served]:
    targets: list[Op | Model] = [
        *catalogue.models.values(),
        *(op for op in all_ops() if op.name not in catalogue.models),
    ]
    return [
        served
        for target in targets
        for gradient in (False, True)
        if not gradient or isinstance(target, Model) or target.has_gradient
        for served in Served(target, gradient).versions.values()
    ]


def find_served(catalogue: Catalogue, name: str, version: str | None = None) -> Served:
    stem = name if name in catalogue.models else name.removesuffix(GRADIENT_MODEL)
    try:
        served = Served(catalogue.models.get(stem) or find(stem), stem != name)
    except NotFoundError:
        known = [*catalogue.models, *(op.name for op in all_ops())]
        raise NotFoundError(
            "unknown_model", f"There is no model or op {quoted(stem)}.{suggestion(stem, known)}"
        ) from None
    if served.gradient and isinstance(served.target, Op) and not served.target.has_gradient:
        raise NotFoundError("unknown_model", f"There is no model {quoted(name)}: {served.target.name} has no gradient.")
    if version is None:
        return served
    if version not in served.versions:
        raise NotFoundError(
            "unknown_model", f"{quoted(served.name)} has version {', '.join(served.versions)}, not {quoted(version)}."
        )
    return served.versions[version]
