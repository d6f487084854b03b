"""What tells that a model's file has changed, without reading it."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """Of the file that a path leads to, so that a link which is turned to another file counts as a change."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """A copy can keep the time of modification, but not this."""


Stamps = dict[Path, Stamp | None]


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
