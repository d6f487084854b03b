"""The folder of models, read again where it has changed. A model that cannot be read stays as it was."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from app.errors import logger
from app.forking import before_fork
from ops.graph.model import Model, ModelError
from ops.graph.stamps import Stamps, stamp_of
from ops.onnx.finding import Found, find_models, log_skipped
from ops.onnx.loading import load_models, read_versions

SETTLE_SECONDS = 0.5
"""A file that is overwritten in place may parse while it is half new, so it must stand still for this long."""
_THE_FOLDER = ""


class _State(NamedTuple):
    """What the folder holds under one name."""

    versions: tuple[str, ...]
    stamps: Stamps
    fault: str | None = None


class ModelFolder:
    def __init__(self, path: Path, expose_internals: bool) -> None:
        """Raises ModelError: at the start there is nothing to fall back on."""
        self._path, self._expose_internals = path, expose_internals
        self.models = before_fork(load_models, path, expose_internals)
        self.faults: dict[str, str] = {}
        """For each name whose files are not what is served, why."""
        self._tried = {name: _State(tuple(_revisions(model)), model.stamps) for name, model in self.models.items()}
        self._found = find_models(path)
        self._seen = self._tried.copy()

    def changes(self) -> set[str]:
        """The names whose files have changed since they were read, or could not be read."""
        self._seen = self._look()
        return _differences(self._seen, self._tried) | self.faults.keys()

    def settled_changes(self) -> set[str]:
        """The names whose files have changed since they were read, but not since the last look."""
        before, self._seen = self._seen, self._look()
        return _differences(self._seen, self._tried) - _differences(self._seen, before)

    def reload(self, names: Collection[str]) -> bool:
        """Act on what the last look saw of these names. Returns whether `models` has changed."""
        outcomes = {name: self._read(name) for name in sorted(names)}
        if read := [name for name, outcome in outcomes.items() if isinstance(outcome, Model)]:
            stamps = [stamp for name in read for stamp in self._tried[name].stamps.values() if stamp]
            newest = max((stamp.changed_ns for stamp in stamps), default=0)
            time.sleep(min(max(SETTLE_SECONDS + (newest - time.time_ns()) / 1e9, 0), SETTLE_SECONDS))
            for name in _differences(self._look(), self._tried).intersection(read):
                outcomes[name] = fault = "Its files are still being written."
                self._tried[name] = self._tried[name]._replace(fault=fault)
        return any([self._adopt(name, outcome) for name, outcome in outcomes.items()])  # noqa: C419

    def _look(self) -> dict[str, _State]:
        try:
            found = find_models(self._path)
        except ModelError as fault:
            return self._tried | {_THE_FOLDER: _State((), {}, str(fault))}
        log_skipped({path: reason for path, reason in found.skipped.items() if path not in self._found.skipped})
        self._found = found
        states = {}
        for name, files in found.models.items():
            # Only reading a model tells which external files it has.
            paths = {*files.values(), *(self._tried[name].stamps if name in self._tried else ())}
            states[name] = _State(tuple(files), {path: stamp_of(path) for path in paths})
        return states | {name: _State((), {}, fault) for name, fault in self._faults_in(found).items()}

    def _faults_in(self, found: Found) -> dict[str, str]:
        # A model is dropped only once its entry is gone. An emptied folder is more likely about to be filled.
        emptied = {
            name: f"Cannot load {self._path / name}: {found.skipped[self._path / name]}."
            for name in self.models
            if name not in found.models and self._path / name in found.skipped
        }
        return emptied | {at.name if os.path.isdir(at) else at.stem: fault for at, fault in found.faults.items()}

    def _read(self, name: str) -> Model | str | None:
        """The model, or why it cannot be read, or None if it is gone."""
        if (state := self._seen.get(name)) is None:
            self._tried.pop(name, None)
            return None
        self._tried[name] = state
        if state.fault or name not in self._found.models:
            return state.fault or self.faults[name]
        try:
            outcome, stamps = before_fork(_attempt, name, self._found.models[name], self._expose_internals)
        except OSError as error:
            return f"{error}."
        self._tried[name] = state._replace(stamps=stamps)
        return outcome

    def _adopt(self, name: str, outcome: Model | str | None) -> bool:
        old = self.models.get(name)
        if isinstance(outcome, str):
            self.faults[name] = outcome
            subject = "the models" if name == _THE_FOLDER else f"the model {name!r}"
            kept = f", so {_named(old)} goes on serving" if old else ""
            logger.error("Reloading %s failed%s: %r", subject, kept, outcome)
            return False
        self.faults.pop(name, None)
        if _revisions(outcome) == _revisions(old):
            return False
        if outcome is None:
            self.models = {other: model for other, model in self.models.items() if other != name}
            logger.info("The model %r is gone from the folder.", name)
        else:
            self.models = dict(sorted((self.models | {name: outcome}).items()))
            logger.info("Loaded the model %r: %s.", name, _named(outcome))
        return True


def _attempt(name: str, files: dict[str, Path], expose_internals: bool) -> tuple[Model | str, Stamps]:
    stamps: Stamps = {}
    try:
        return read_versions(name, files, expose_internals, stamps), stamps
    except ModelError as fault:
        return str(fault), stamps
    except Exception as error:  # No file may end a service that is running.
        return f"{type(error).__name__}: {error}", stamps


def _differences(one: dict[str, _State], other: dict[str, _State]) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def _revisions(model: Model | None) -> dict[str, str]:
    return {each.version: each.revision for each in (model, *model.older)} if model else {}


def _named(model: Model) -> str:
    return f"version {model.version}, revision {model.revision}"
