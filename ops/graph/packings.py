"""A model's weights in the forms that kernels read fastest, each made when it is first needed."""

from collections.abc import Callable, Hashable
from typing import Any

from opserve.dtypes import Array

MOST_BYTES = 256 << 20
"""For each model. Past this, a weight is packed again on every call."""


class Packings:
    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._bytes = 0

    def get(self, value: int | None, pack: Callable[..., Any], w: Array, *args: Hashable) -> Any:
        """`pack(w, *args)`, where `w` holds the weight numbered `value`."""
        key = (value, pack, args)
        if (packed := self._kept.get(key)) is None:
            packed = pack(w, *args)
            if self._bytes + packed.nbytes <= MOST_BYTES and self._kept.setdefault(key, packed) is packed:
                self._bytes += packed.nbytes
        return packed
