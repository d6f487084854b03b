"""Writes the op reference from the registry: `python -m docs.generate_ops`."""

import json
from collections.abc import Iterator
from pathlib import Path

from app.describe import Description, describe_op, signature
from app.openapi.shared import markdown
from ops.core.registry import all_ops
from ops.core.schema import Op
from opserve.dtypes import ALL, FLOATS, INTEGERS, NAMES, SIGNED, UNSIGNED, DType

PAGE = Path(__file__).with_name("ops.md")

_INTRODUCTION = """\
# Op reference

{count} ops, of which {onnx} are ONNX's (opset 29) and {gradients} are gradient ops.
`python -m docs.generate_ops` writes this page from the registry. `opserve describe NAME`, `GET /v1/ops/NAME` and the
explorer also document each input and attribute, and give an example.

In a signature, `?` marks an optional input or output and `…` a variadic one. **Bold** inputs have a gradient. Inputs
and outputs take the first dtypes listed unless they are named. An attribute is shown with its default, or with its type
if it has none.
"""
_DTYPE_GROUPS = {"any dtype": ALL, "floats": FLOATS, "integers": INTEGERS, "signed": SIGNED, "unsigned": UNSIGNED}


def reference() -> str:
    ops = all_ops()
    families = sorted({op.family for op in ops})
    counts = {"onnx": sum(op.onnx for op in ops), "gradients": sum(op.is_gradient for op in ops)}
    lines = [_INTRODUCTION.format(count=len(ops), **counts), " · ".join(f"[{name}](#{name})" for name in families)]
    for family in families:
        lines += ["", f"## {family}", *_tables([op for op in ops if op.family == family])]
    return "\n".join(lines) + "\n"


def _tables(ops: list[Op]) -> Iterator[str]:
    yield from ("", _row("op", "what it gives", "dtypes", "attributes"), _row(*["---"] * 4))
    for op in ops:
        if not op.is_gradient:
            yield _row(_heading(op), _text(op.doc), _dtypes(op), _attributes(op))
    if gradients := [op for op in ops if op.is_gradient]:
        yield from ("", _row("gradient op", "what it gives", "attributes"), _row(*["---"] * 3))
        yield from (_row(_heading(op), _text(op.doc), _attributes(op)) for op in gradients)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _text(doc: str) -> str:
    return markdown(" ".join(doc.split()))


def _heading(op: Op) -> str:
    bold = {port.name for port in op.inputs if op.differentiable(port)}
    inputs, _, outputs = signature(op).removeprefix(f"{op.name}(").partition(")")
    shown = [f"**{word}**" if word.rstrip("?…") in bold else word for word in inputs.split(", ")]
    notes = ["ONNX"] * op.onnx + [f"alias `{alias}`" for alias in op.aliases]
    return f"`{op.name}`({', '.join(shown)}){outputs}" + (f"<br>{', '.join(notes)}" if notes else "")


def _dtypes(op: Op) -> str:
    ports: dict[frozenset[DType], list[str]] = {}
    for port in (*op.inputs, *op.outputs):
        ports.setdefault(port.dtypes, []).append(port.name)
    first, *others = ports
    return "; ".join(
        [_dtype_names(first), *(f"{', '.join(ports[dtypes])}: {_dtype_names(dtypes)}" for dtypes in others)]
    )


def _dtype_names(dtypes: frozenset[DType]) -> str:
    names = []
    for name, group in _DTYPE_GROUPS.items():
        if group <= dtypes:
            names.append(name)
            dtypes -= group
    return ", ".join([*names, *(name for dtype, name in NAMES.items() if dtype in dtypes)])


def _attributes(op: Op) -> str:
    return ", ".join(map(_attribute, describe_op(op)["attrs"]))


def _attribute(attribute: Description) -> str:
    name, default = attribute["name"], attribute["default"]
    written = f"`{name}: {attribute['type']}`" if default is None else f"`{name}={json.dumps(default)}`"
    others = [str(choice) for choice in attribute["choices"] if choice != default]
    return written + (f" (or {', '.join(others)})" if others else "") + " (required)" * attribute["required"]


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
