"""Keeps freed memory for the next request, up to a bound. Fresh pages cost more than most ops do."""

import ctypes
import platform
import resource
from pathlib import Path

from app.settings import MIB, Settings

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_MOST_UNTIL_GLIBC_2_34 = 32 * MIB
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def kept_bytes(settings: Settings) -> int:
    """How much memory each worker may keep for later requests."""
    return min(512 * MIB, settings.memory // settings.workers // 8)


def arena_bytes(settings: Settings) -> int:
    """The part of that in which plans are replayed. The heap keeps the rest."""
    return kept_bytes(settings) // 3


def heap_bytes(settings: Settings) -> int:
    return kept_bytes(settings) - arena_bytes(settings)


def keep_freed_memory(limit: int) -> None:
    """Have glibc serve blocks up to a quarter of `limit` from one heap, and leave `limit` bytes free on it."""
    if _glibc:
        # The other settings stop glibc from raising this one by itself, so a refusal would leave it at 128 KiB.
        if not _glibc.mallopt(_M_MMAP_THRESHOLD, limit // 4):
            _glibc.mallopt(_M_MMAP_THRESHOLD, _MOST_UNTIL_GLIBC_2_34)
        _glibc.mallopt(_M_TRIM_THRESHOLD, limit)
        _glibc.mallopt(_M_TOP_PAD, 4 * MIB)
        _glibc.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize() if _glibc else 0


class Trimmer:
    """glibc bounds only the free top of its heap. This bounds the holes below it too."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._floor = self._at_start = _resident_bytes()
        self._since_look = 0

    def freed(self, amount: int, in_flight: int) -> None:
        self._since_look += amount
        if self._since_look > self._limit // 2:
            self._since_look = 0
            if _resident_bytes() > self._floor + in_flight + self._limit:
                release_freed_memory()
                self._floor = max(self._at_start, _resident_bytes() - in_flight)
