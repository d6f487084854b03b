"""Outputs and derivatives, printed or saved."""

import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from app.cli.backend import Results
from app.cli.failure import MISUSED, CommandError, printable
from app.envelope import SUFFIXES
from opserve.dtypes import NAMES, Array, widened
from opserve.packing import Chunks, pack_json
from opserve.wire import describe_tensor

_LABELS = {
    "outputs": "",
    "gradients": "gradient of ",
    "tangents": "tangent of ",
    "gradient_tangents": "tangent of the gradient of ",
    "hessians": "hessian of ",
}


def named_tensor(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, **describe_tensor(array)}


def _reply(results: Results, seed: int | None) -> Chunks:
    """What the service would answer in JSON numbers."""
    reply = {part: [named_tensor(*item) for item in arrays.items()] for part, arrays in results.items()}
    return [*pack_json(reply if seed is None else {**reply, "seed": seed}, as_lists=True), b"\n"]


def print_results(results: Results, seed: int | None, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.writelines(_reply(results, seed))
        sys.stdout.flush()
        return
    width = shutil.get_terminal_size().columns
    for field, arrays in results.items():
        for name, array in arrays.items():
            print(f"{_LABELS[field]}{printable(name)}: {NAMES[array.dtype]} {list(array.shape)}")
            print(np.array2string(array.astype(widened(array.dtype), copy=False), width, separator=", "))
    if seed is not None:
        print(f"seed: {seed}")


def check_destination(path: Path) -> None:
    """Before the work, which may be long."""
    if path.suffix.lower() not in (".npz", ".npy", ".json"):
        raise CommandError(f"--save writes .npz, .npy or .json, and {path} is none of them.", MISUSED)
    if not path.parent.is_dir():
        raise CommandError(f"Cannot write {path}: there is no folder {path.parent}.", MISUSED)


def save_results(path: Path, results: Results, seed: int | None) -> None:
    if path.suffix.lower() == ".json":
        with path.open("wb") as file:
            file.writelines(_reply(results, seed))
    elif path.suffix.lower() == ".npy":
        # The last field is the highest derivative that was asked for.
        if len(wanted := [*results.values()][-1]) != 1:
            raise CommandError(f"A .npy file holds one array, but there are {len(wanted)}. Save a .npz.", MISUSED)
        with path.open("wb") as file:
            np.save(file, next(iter(wanted.values())))
    else:
        arrays = {name + end: x for field, end in SUFFIXES.items() for name, x in results.get(field, {}).items()}
        if len(arrays) < sum(map(len, results.values())):
            raise CommandError("An output has the name that a derivative takes in a .npz. Save a .json.", MISUSED)
        # np.savez takes the names as keywords, and would mistake an output called "file" for its own.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
