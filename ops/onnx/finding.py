"""Which files in a folder are models, and under which names and versions."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ops.core.errors import quoted
from ops.graph.model import ModelError
from ops.onnx.triton import MODEL_FILE, Config, read_config

logger = logging.getLogger("opserve")

# Triton ignores a number with a leading zero.
_VERSION = re.compile("0|[1-9][0-9]*")


@dataclass
class Found:
    models: dict[str, dict[str, Path]] = field(default_factory=dict)
    """For each name, the file of each version, highest first."""
    skipped: dict[Path, str] = field(default_factory=dict)
    """What is not served, and why."""
    faults: dict[Path, str] = field(default_factory=dict)
    """The entries of the folder that are in error."""


def find_models(folder: Path) -> Found:
    """Each `NAME.onnx`, `NAME/VERSION/model.onnx`, `NAME/model.onnx` and `NAME/onnx/model.onnx`."""
    found = Found()
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise ModelError(f"Cannot read the models in {folder}: {error.strerror}.") from None
    owners: dict[str, Path] = {}
    for entry in entries:
        try:
            name, files = _model_at(entry, found.skipped)
            if files and owners.setdefault(name, entry) != entry:
                raise ModelError(f"Both {owners[name]} and {entry} would be the model {quoted(name)}.")
        except ModelError as fault:
            found.faults[entry] = str(fault)
        except OSError as error:
            # To pass over a version or a config that we cannot read might serve the wrong version.
            found.faults[entry] = f"Cannot read {error.filename}: {error.strerror}."
        else:
            if files:
                found.models[name] = files
    return found


def log_skipped(skipped: dict[Path, str]) -> None:
    for path, reason in skipped.items():
        logger.warning("not serving %r as a model: %s", str(path), reason)


def _model_at(entry: Path, skipped: dict[Path, str]) -> tuple[str, dict[str, Path]]:
    if entry.name.startswith("."):
        skipped[entry] = "it is hidden"
    elif os.path.isdir(entry):
        if os.access(entry, os.R_OK | os.X_OK, effective_ids=True):
            return entry.name, _files_in(entry, skipped)
        # A volume's lost+found is such a folder, and must not stop the start.
        skipped[entry] = "there is no permission to read it"
    elif entry.suffix == ".onnx":
        return entry.stem, {"1": entry}
    else:
        skipped[entry] = "it is neither an .onnx file nor a folder"
    return entry.name, {}


def _files_in(folder: Path, skipped: dict[Path, str]) -> dict[str, Path]:
    entries = sorted(folder.iterdir())
    config = read_config(folder / "config.pbtxt") if folder / "config.pbtxt" in entries else Config()
    if config.other_backend:
        skipped[folder] = f"it is a model for {quoted(config.other_backend)}"
        return {}
    versions = _versions_among(entries, config.filename, skipped)
    served = config.served(versions)
    if absent := [str(folder / str(version) / config.filename) for version in served if version not in versions]:
        raise ModelError(f"The version_policy in {folder / 'config.pbtxt'} needs {', '.join(absent)}.")
    for version in sorted(versions.keys() - served):
        skipped[folder / str(version)] = f"the version policy serves only {', '.join(map(str, served))}"
    files = {str(version): versions[version] for version in served}

    loose = [*entries, *(sorted((folder / "onnx").iterdir()) if os.path.isdir(folder / "onnx") else [])]
    for file in loose:
        if not files and file.name == config.filename:
            files["1"] = file
        elif file.suffix == ".onnx":
            skipped[file] = f"a folder is one model. To serve this file, link to it from {folder.parent}"
    if not files:
        skipped[folder] = f"it has no {config.filename}, onnx/{config.filename} or VERSION/{config.filename}"
    # Triton keeps a model of several files in a folder that has the file's name.
    return {version: file / MODEL_FILE if file.is_dir() else file for version, file in files.items()}


def _versions_among(entries: list[Path], filename: str, skipped: dict[Path, str]) -> dict[int, Path]:
    versions = {}
    for entry in entries:
        if _VERSION.fullmatch(entry.name) and not entry.is_file():
            if entry / filename in entry.iterdir():
                versions[int(entry.name)] = entry / filename
            else:
                skipped[entry] = f"it has no {filename}"
        elif entry.name not in ("onnx", filename) and os.path.isdir(entry):
            skipped[entry] = "its name is not a version, which is a number with no leading zero"
    return versions
