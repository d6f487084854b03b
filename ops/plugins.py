"""Users' own ops, from files and from the entry points of installed packages."""

import codecs
import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ops.core.call import Call
from ops.core.errors import FAILURES, NotFoundError, OpError
from ops.core.formulas import fills_out
from ops.core.registry import NameClashError, all_ops
from ops.core.sample import Sample
from ops.core.schema import Op
from ops.graph.graph import Graph
from ops.graph.plan import make_plan
from ops.graph.trace import Trace
from ops.graph.wanted import Wanted
from ops.runtime.budget import Budget
from ops.testing.sampling import example_of, function_of
from opserve.dtypes import FLOATS

ENTRY_POINT_GROUP = "opserve.ops"


class PluginError(Exception):
    """A plug-in cannot be loaded. The message names it and says why."""


def load_plugins(files: Iterable[Path] = ()) -> list[Op]:
    """Register and check the ops of every installed plug-in and of these files, and return them. Call it once."""
    added = register_plugins(files)
    check_plugins(added)
    return added


def register_plugins(files: Iterable[Path]) -> list[Op]:
    known = set(all_ops())
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        with _blaming(f"{entry.name} ({entry.value})"):
            entry.load()
    for path in dict.fromkeys(file.resolve() for file in files):
        count = len(all_ops())
        with _blaming(str(path)):
            _run_file(path)
        if len(all_ops()) == count:
            raise PluginError(f"The plug-in {path} declares no op. Decorate a function with ops.pointwise or ops.op.")
    return [op for op in all_ops() if op not in known]


def check_plugins(added: list[Op]) -> None:
    """Try each op. One plug-in's gradient may use another's op, so all must be registered first."""
    for op in sorted(added, key=lambda op: op.gradient_of is not None):
        _plan_example(op)
        if op.elementwise:
            _check_result_is_given(op)


def _run_file(path: Path) -> None:
    source = path.read_bytes()
    text = source.decode("utf-16") if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else source
    # An op's family is the first part of its module's name. The second keeps `random.py` from replacing `random`.
    module = ModuleType(f"{path.stem}.plugin")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    exec(compile(text, path, "exec"), vars(module))


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        place = f", line {lines[-1]}" if lines else ""
        kind = "" if isinstance(error, NameClashError) else f"{type(error).__name__}: "
        raise PluginError(f"Cannot load the plug-in {source}{place}. {kind}{error}") from error


def _plan_example(op: Op) -> None:
    """Planning finds faults in a declaration now, which would otherwise be blamed on some caller's request."""
    part = "example"
    try:
        example = example_of(op)
        function = function_of(op, example)
        results = function.plan(example.inputs).results
        part = "gradient"
        if any(map(op.differentiable, op.inputs)) and any(spec.dtype in FLOATS for spec in results):
            _plan_gradient(function.graph, example)
    except NotFoundError as error:
        raise PluginError(f"The plug-in op {op.name} names an op that is missing. {error}") from error
    except Exception as error:
        cause = error.__cause__ or error
        told = cause if isinstance(cause, OpError) else f"{type(cause).__name__}: {cause}"
        raise PluginError(f"The {part} of the plug-in op {op.name} does not work. {told}") from error


def _plan_gradient(graph: Graph, example: Sample) -> None:
    trace = Trace(graph, Budget())
    inputs = dict(zip(graph.inputs, [x for x in example.inputs if x is not None], strict=True))
    make_plan(graph, trace, Wanted(differentiate=True), inputs, {})


def _check_result_is_given(op: Op) -> None:
    """A kernel that leaves `out` as it is would hand callers whatever the memory held before."""
    example = example_of(op)
    call = Call(op, example.inputs, op.read_attrs(example.attrs))
    dtype, shape = call.outputs[0]
    inputs: tuple[Any, ...] = call.inputs
    blocks = [None if x is None else np.broadcast_to(x, shape).flatten() for x in inputs]
    zeros, ones = np.zeros(shape, dtype).ravel(), np.ones(shape, dtype).ravel()
    try:
        with np.errstate(all="ignore"):
            if fills_out(op.kernel):
                for out in (zeros, ones):
                    op.kernel(*blocks, **call.attrs, out=out)
                missing = bool(np.any((zeros == 0) & (ones == 1)))
            else:
                missing = op.kernel(*blocks, **call.attrs) is None
    except FAILURES as error:
        # A kernel that raises fails only the requests that call it, unless it forgot to take `out`.
        missing = isinstance(error, NameError) and error.name == "out"
    if missing:
        how = "return its result, or else write it into its parameter `out`: out[...] = result"
        raise PluginError(f"The plug-in op {op.name} must {how}.")
