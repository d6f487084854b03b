"""The commands' work, done in this process."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from app.cli.backend import Description, Results, Verb, is_graph_file, is_model_file
from app.cli.failure import MISUSED, CommandError
from app.describe import describe_model, describe_op, op_summaries
from app.engine.jobs import graph_job, model_job, op_job
from ops.core.errors import KernelError, OpError
from ops.core.registry import all_ops, find
from ops.core.schema import Op
from ops.graph.model import Model, ModelError
from ops.plugins import PluginError, load_plugins
from ops.runtime.budget import Budget
from opserve.numbers import WireError

_NO_LIMIT = 2**62


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise CommandError(f"{error}{_origin(error.__cause__)}") from error
    except (OpError, WireError) as error:
        raise CommandError.at(error.code, error.detail, error.loc) from error
    except ModelError as error:
        raise CommandError(str(error), MISUSED) from error
    except PluginError as error:
        raise CommandError(str(error)) from error


def _origin(cause: BaseException | None) -> str:
    """What a server would keep in its log. Here the op's author is the one who reads."""
    if cause is None:
        return ""
    frame = traceback.extract_tb(cause.__traceback__)[-1]
    return f" {frame.filename}, line {frame.lineno}: {cause}"


def load(plugins: list[Path] | None) -> list[Op]:
    listed = os.environ.get("OPSERVE_PLUGIN", "").split(",")
    return load_plugins(plugins or [Path(name.strip()) for name in listed if name.strip()])


def chosen_ops(names: list[str] | None, family: str | None, plugins: list[Path] | None) -> list[Op]:
    files = [Path(name) for name in names or () if name.endswith(".py")]
    added = load([*(plugins or ()), *files])
    named = [find(name) for name in names or () if not name.endswith(".py")]
    if family:
        named += [find(summary["name"]) for summary in op_summaries(None, family)]
    return list(dict.fromkeys(named + added if files else named)) or added or all_ops()


class Local:
    def __init__(self, expose_internals: bool) -> None:
        self._expose_internals = expose_internals
        self._models: dict[str, Model] = {}

    def _model(self, target: str) -> Model:
        from ops.onnx.loading import read_model

        if target not in self._models:
            path = Path(target)
            self._models[target] = read_model(path.stem, "1", path, self._expose_internals)
        return self._models[target]

    def ops(self, q: str, family: str | None) -> list[Description]:
        return op_summaries(q, family)

    def describe(self, target: str) -> Description:
        if is_graph_file(target):
            raise CommandError("A graph's file is its own description. Give an op or an .onnx file.", MISUSED)
        return describe_model(self._model(target)) if is_model_file(target) else describe_op(find(target))

    def answer(self, target: str, verb: Verb, message: dict[str, Any]) -> tuple[Results, int | None]:
        if is_graph_file(target):
            job = graph_job(verb, message, _NO_LIMIT, {})
        elif is_model_file(target):
            job = model_job(self._model(target).graph, verb, message)
        else:
            job = op_job(find(target), verb, message)
        try:
            plan = job.plan(Budget())
            results = job.run(plan)
        except OpError as error:
            job.locate(error)
            raise
        return {field: dict(named) for field, named in plan.by_field(results).items()}, job.drawn(plan).get("seed")
