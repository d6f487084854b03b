"""A process's resident memory, as Linux reports it."""

import re
from pathlib import Path


def _status(field: str, pid: int | str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def resident(pid: int | str = "self") -> int:
    return _status("VmRSS", pid)


def peak(pid: int | str = "self") -> int:
    return _status("VmHWM", pid)


def proportional(pid: int) -> int:
    """With each page divided among the processes that share it."""
    return 1024 * int(re.findall(r"Pss:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[0])


def reset_peak(pid: int | str = "self") -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
