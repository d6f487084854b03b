"""`opserve ops` and `opserve describe`: descriptions laid out for people."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from app.cli.backend import Description
from app.cli.failure import CommandError, printable
from app.cli.terminal import print_json, print_table
from opserve.dtypes import FLOATS, INTEGERS, NAMES


def list_ops(summaries: list[Description], as_json: bool) -> None:
    if as_json:
        print_json({"ops": summaries})
    elif summaries:
        print_table(("op", "family", "summary"), [(op["name"], op["family"], op["summary"]) for op in summaries])
    else:
        raise CommandError("No op matches.")


def show_description(description: Description, as_json: bool) -> None:
    if as_json:
        print_json(description)
    elif "family" in description:
        _show_op(description)
    else:
        _show_model(description)


def _section(columns: Sequence[str], rows: list[Sequence[str]]) -> None:
    if rows:
        print()
        print_table(columns, rows)


def _show_op(op: Description) -> None:
    aliases = f", also {', '.join(op['aliases'])}" if op["aliases"] else ""
    print(printable(f"{op['name']} ({op['family']}{aliases})\n\n{op['doc']}"))
    for side in ("input", "output"):
        rows: list[Sequence[str]] = [
            (port["name"] + "?" * port["optional"] + "..." * port["variadic"], _dtypes(port["dtypes"]), port["doc"])
            for port in op[f"{side}s"]
        ]
        _section((side, "dtypes", ""), rows)
    _section(("attribute", "type", "default", ""), [_attribute(attribute) for attribute in op["attrs"]])
    _section(("gradient",), [(_node(node),) for node in op["gradient"] or ()])
    if op["example"]:
        print(f"\nexample\n{printable(_command(op['name'], op['example']))}")


def _dtypes(names: list[str]) -> str:
    for group, dtypes in (("integers", INTEGERS), ("floats", FLOATS)):
        if (members := {NAMES[dtype] for dtype in dtypes}).issubset(names):
            names = [*(name for name in names if name not in members), group]
    return ", ".join(names)


def _attribute(attribute: Description) -> Sequence[str]:
    kind = " | ".join(map(str, attribute["choices"])) or attribute["type"]
    default = "required" if attribute["required"] else _compact(attribute["default"])
    return attribute["name"], kind, default, attribute["doc"]


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _node(node: Description) -> str:
    arguments = [x if isinstance(x, str) else _compact(x) for x in node["inputs"]]
    arguments += [f"{name}={_compact(value)}" for name, value in node["attrs"].items()]
    return f"{', '.join(name or '_' for name in node['outputs'])} = {node['op']}({', '.join(arguments)})"


def _command(name: str, request: Description) -> str:
    words = ["opserve", "run", name]
    for tensor in request["inputs"]:
        whole = tensor is None or "shape" in tensor
        words.append(_compact(tensor) if whole else f"{tensor['dtype']}:{_compact(tensor['data'])}")
    for attribute, value in request.get("attrs", {}).items():
        words += ["-a", f"{attribute}={value if isinstance(value, str) else _compact(value)}"]
    if "num_outputs" in request:
        words += ["--num-outputs", str(request["num_outputs"])]
    return shlex.join(words)


def _show_model(model: Description) -> None:
    print(printable(f"{model['name']}\n\n{model['doc']}".strip()))
    for part in ("input", "output", "weight"):
        _section((part, "dtype", "shape"), [(x["name"], x["dtype"], _shape(x)) for x in model.get(f"{part}s", ())])
    _section(("index", "label"), [(str(index), label) for index, label in enumerate(model.get("labels", ()))])
    values: list[Sequence[str]] = [(x["name"], x["op"], x["dtype"] or "", _shape(x)) for x in model.get("values", ())]
    _section(("value", "op", "dtype", "shape"), values)


def _shape(tensor: Description) -> str:
    if tensor["shape"] is None:
        return "any"
    return f"[{', '.join('any' if size is None else str(size) for size in tensor['shape'])}]"
