"""Tensors and attributes as a command line gives them: inline, or in files."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from app.cli.failure import MISUSED, CommandError
from app.parsing import parse_json
from ops.core.errors import OpError, quoted
from opserve.dtypes import BFLOAT16, BY_NAME, FLOATS, NAMES, Array, DType, cast, widened
from opserve.numbers import WireError
from opserve.wire import read_dtype, read_tensor

_ARGUMENT = re.compile(
    r"(?:(?P<name>[^=\[{]+)=)?(?:(?P<dtype>[A-Za-z]{2,}[0-9]*):(?![\\/]))?(?P<value>.*?)(?:(?<=\.npz):(?P<key>.+))?",
    re.DOTALL | re.IGNORECASE,
)
_INLINE = re.compile(r"""\s*(?:[\[{"].*|[-+.0-9][-+.,0-9eE\s]*|null|true|false|NaN|-?Infinity|)\s*""", re.DOTALL)
# A point with no digit on one side, as people type it and NumPy prints it. JSON has no such numbers.
_BARE_POINT = re.compile(r"(?<![0-9.])(\.)(?=[0-9])|(?<=[0-9])\.(?![0-9.])")
_FORMATS = 'A tensor is JSON, such as "[[1, 2], [3, 4]]", or a .npy, .npz or .json file.'


def _misuse(message: str) -> CommandError:
    return CommandError(message, MISUSED)


def _parsed(text: str, source: str) -> Any:
    try:
        return parse_json(text.encode(errors="replace"), sys.maxsize, lambda _: None)
    except OpError as error:
        raise _misuse(re.sub("[Tt]he body", lambda _: source, error.detail)) from None


def _typed(text: str, source: str) -> Any:
    """JSON, in which .5 and 1. are numbers too."""
    return _parsed(text if '"' in text else _BARE_POINT.sub(lambda found: "0." if found[1] else ".0", text), source)


def read_json(name: str) -> Any:
    """A file, or standard input for "-", in UTF-8, UTF-16 or UTF-32."""
    source = "The standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        return _parsed(data.decode(json.detect_encoding(data)), source)
    except OSError as error:
        raise _misuse(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise _misuse(f"{source} is not JSON: it is neither UTF-8 nor UTF-16 text.") from None


def _read_arrays(name: str, key: str | None) -> Array | dict[str, Array | None]:
    """With a key, the other arrays of an archive are only named. They may be huge, or hold anything."""
    try:
        with open(name, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _usable(loaded, name)
            return {
                each: _usable(loaded[each], f"{quoted(each)} in {name}")
                if key in (None, each) or len(loaded) == 1
                else None
                for each in loaded.files
            }
    except (CommandError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in zipfile, zlib or the tokenizer, each in its own way.
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        elif "pickle" in str(error):
            cause = "it is not a NumPy file of numbers, and Python objects are never unpickled"
        else:
            cause = f"it is damaged or cut off ({str(error)[:200]})"
        raise _misuse(f"Cannot read {name}: {cause}.") from None


def _usable(array: Any, source: str) -> Array:
    if not isinstance(array, np.ndarray):
        raise _misuse(f"{source} is not an array.")
    if array.dtype == "V2":  # np.save has no name for bfloat16, and writes it as two raw bytes.
        return array.view(BFLOAT16)
    if (native := array.dtype.newbyteorder("=")) not in NAMES:
        raise _misuse(f"{source} is {array.dtype}. The dtypes are {', '.join(BY_NAME)}.")
    return array.astype(BY_NAME[NAMES[native]], order="C", copy=False)


def _contents(value: str, key: str | None = None) -> tuple[Any, dict[str, Any] | None]:
    """The one tensor that the text stands for, or else its several tensors by name."""
    if value.lower().endswith((".npy", ".npz")):
        found = _read_arrays(value, key)
    elif value == "-" or value.lower().endswith(".json") or value.startswith("/dev/"):
        found = read_json(value)
    elif _INLINE.fullmatch(value):
        try:
            found = _typed(value, quoted(value))
        except CommandError as error:
            raise _misuse(f"{error} {_FORMATS} Quote it, so that the shell passes it whole.") from None
    else:
        raise _misuse(f"{quoted(value)} is not a tensor. {_FORMATS}")
    if not isinstance(found, dict) or isinstance(found.get("dtype"), str) or _is_wire_tensor(found):
        return found, None
    saved = found.get("outputs")
    if isinstance(saved, list) and saved and all(isinstance(item, dict) and "name" in item for item in saved):
        return None, {str(item["name"]): item for item in saved}
    return None, found


def _is_wire_tensor(found: dict[str, Any]) -> bool:
    return found.keys() == {"shape", "data"} and isinstance(found["shape"], list)


def as_sent(tensor: Any, source: str, dtype: str | None = None) -> Any:
    """An array if the dtype is known. Otherwise the numbers stay bare, to take the dtype that the call demands."""
    try:
        if dtype is not None and tensor is not None:
            known = read_tensor(tensor) if isinstance(tensor, dict) and "dtype" in tensor else tensor
            if isinstance(known, np.ndarray):
                return _converted(known, read_dtype(dtype, ()), source)
            tensor = (known if isinstance(known, dict) else {"data": known}) | {"dtype": dtype}
        return read_tensor(tensor) if isinstance(tensor, dict) and tensor.get("dtype") is not None else tensor
    except WireError as error:
        raise _misuse(f"{source}: {error.detail}") from None


@np.errstate(all="ignore")
def _converted(array: Array, dtype: DType, source: str) -> Array:
    """Floats round to the nearest. Nothing else may change: 1.5 does not silently become an integer."""
    array = array.astype(widened(array.dtype), copy=False)
    result = cast(array, dtype)
    if (lost := np.isinf(result) & np.isfinite(array) if dtype in FLOATS else result != array).any():
        raise _misuse(f"{source}: Element {lost.argmax()} (counted flat, from 0) does not fit {NAMES[dtype]}.")
    return result


def read_tensors(arguments: list[str] | None) -> tuple[list[Any], dict[str, Any]]:
    """The tensors given by position, and those given by name."""
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for argument in arguments or ():
        for name, tensor in _read_argument(argument):
            if name in named:
                raise _misuse(f"The tensor {quoted(name)} is given twice.")
            if name is None:
                positional.append(tensor)
            else:
                named[name] = tensor
    return positional, named


def _read_argument(argument: str) -> list[tuple[str | None, Any]]:
    if argument.partition("=")[0] in ("--grad", "-g", "--wrt", "--jacobian", "--hessian", "--per-sample"):
        raise _misuse(f"{quoted(argument)} is an option of `opserve gradient`.")
    if re.match(r"--|-(?!Infinity)[A-Za-z]", argument):
        raise _misuse(f"There is no option {quoted(argument)}. An attribute is given as -a NAME=VALUE.")
    parts = _ARGUMENT.fullmatch(argument)
    assert parts is not None
    name, dtype, value, key = parts.groups()
    if name and Path(argument[:255]).is_file():  # Such as runs/lr=0.1/x.npy.
        name, dtype, value, key = None, None, argument, None
    tensor, several = _contents(value, key or name)
    if several is None:
        found = [(name, tensor)]
    elif key is None and name is None:
        # np.savez names its positional arguments arr_0, arr_1 and so on.
        found = [(None if re.fullmatch(r"arr_\d+", key) else key, item) for key, item in several.items()]
    elif (key := key or (next(iter(several)) if len(several) == 1 else name)) in several:
        found = [(name, several[key])]
    else:
        held = ", ".join(map(quoted, list(several)[:20])) or "nothing"
        raise _misuse(f"{quoted(value)} has no tensor {quoted(key)}. It holds {held}; FILE.npz:KEY picks one.")
    return [(name, as_sent(item, quoted(argument), dtype)) for name, item in found]


def read_attrs(arguments: list[str] | None) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for argument in arguments or ():
        name, equals, text = argument.partition("=")
        if not equals or name in attrs:
            raise _misuse(f"Give each attribute once, as NAME=VALUE. {quoted(argument)} is not that.")
        attrs[name] = _attribute(text)
    return attrs


def _attribute(text: str) -> Any:
    """JSON, a list without its brackets, a tensor's file, or else the text itself."""
    if text.lower().endswith((".npy", ".json")):
        return as_sent(_contents(text)[0], text)
    for written in (text, f"[{text}]") if text else ():
        try:
            return _typed(written, "")
        except CommandError:
            continue
    return text
