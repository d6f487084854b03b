"""Names and aliases to ops. The built-in library loads on first use."""

import functools
import importlib
import pkgutil

from ops.core.errors import NotFoundError, quoted, suggestion
from ops.core.gradient import Node
from ops.core.schema import Op

_by_name: dict[str, Op] = {}
_by_served: dict[str, Op] = {}


class NameClashError(Exception):
    """Two ops claim one name."""


def register(op: Op) -> None:
    if not op.kernel.__module__.startswith("ops.library."):
        _load_library()
    for name in (op.name, *op.aliases):
        if name in _by_name:
            owner = _by_name[name]
            raise NameClashError(f"The op name {name!r} is taken by {owner.name} of the family {owner.family}.")
    if op.serves and (owner := _by_served.setdefault(op.serves, op)) is not op:
        raise NameClashError(f"The ONNX op {op.serves!r} is served by {owner.name} of the family {owner.family}.")
    _by_name.update(dict.fromkeys((op.name, *op.aliases), op))


@functools.cache
def _load_library() -> None:
    library = importlib.import_module("ops.library")
    for module in pkgutil.walk_packages(library.__path__, "ops.library."):
        importlib.import_module(module.name)


def all_ops() -> list[Op]:
    """Every op once, in alphabetical order."""
    _load_library()
    return sorted(set(_by_name.values()), key=lambda op: (op.name.lower(), op.name))


def find_exact(name: str) -> Op | None:
    _load_library()
    return _by_name.get(name)


def find_serving(onnx_name: str) -> Op | None:
    _load_library()
    return _by_served.get(onnx_name)


def op_of(node: Node) -> Op:
    return find(node.op) if isinstance(node.op, str) else node.op


def find(name: str) -> Op:
    """The op with this name or alias: exactly, or else ignoring case if that leaves one op."""
    if (op := find_exact(name)) is not None:
        return op
    lowered = name.lower()
    matches = {op for known, op in _by_name.items() if known.lower() == lowered}
    if len(matches) == 1:
        return matches.pop()
    raise NotFoundError("unknown_op", f"There is no op {quoted(name)}.{suggestion(name, _by_name)}")
