"""A model's weights in the forms that kernels read fastest, each made when it is first needed."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from ops.runtime.acts import fixed, heard_by
from opserve.dtypes import Array

MOST_BYTES = 1 << 30
BYTES_PER_WEIGHT_BYTE = 4
"""A weight may be packed for each direction, and Winograd's form is nearly twice its size."""
_LARGE_MODEL = 768 << 20
"""Every worker would hold a copy of its own, so a model past this size has only the forms that are needed."""


class _Room:
    """What all the models of this process may still keep."""

    free = MOST_BYTES


def set_room(free: int) -> None:
    _Room.free = free


def _give_back(size: int) -> None:
    _Room.free += size


class Packings:
    def __init__(self, model_bytes: int = 0) -> None:
        self._is_large = model_bytes > _LARGE_MODEL
        self._kept: dict[Hashable, Any] = {}
        self.borrowed: dict[int | None, tuple[Packings, int]] = {}
        """For a weight of a model that is a node here: the model's own packings, and its number there."""

    def get(self, value: int | None, needed: bool, pack: Callable[..., Any], w: Array, *args: Hashable) -> Any:
        """`pack(w, *args)`, where `w` holds the weight numbered `value`.

        Without room it is packed again on every call if it is `needed`, and otherwise the result is None.
        """
        if value in self.borrowed:
            owner, own = self.borrowed[value]
            return owner.get(own, needed, pack, w, *args)
        key = (value, pack, args)
        if (packed := self._kept.get(key)) is None:
            if not needed and (2 * w.nbytes > _Room.free or self._is_large):
                return None
            with heard_by(None):
                packed = pack(w, *args)
            if packed.nbytes > _Room.free or self._kept.setdefault(key, packed) is not packed:
                return packed
            _Room.free -= packed.nbytes
            weakref.finalize(self, _give_back, packed.nbytes)
        return fixed(packed) if packed.ndim else packed
