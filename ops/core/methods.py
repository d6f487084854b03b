"""An op with several ways to compute one result lets the planner choose, from what only a plan can know."""

from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from opserve.dtypes import Array


class Packer(NamedTuple):
    """Puts one input of a call into the form that a kernel reads fastest."""

    kept: Callable[..., Any] | None = None
    """For a model's weight: gives each form from a cache."""

    @property
    def is_stored(self) -> bool:
        return self.kept is not None

    def __call__(self, pack: Callable[..., Any], w: Array, *args: Hashable) -> Any:
        return self.kept(True, pack, w, *args) if self.kept else pack(w, *args)

    def if_there_is_room(self, pack: Callable[..., Any], w: Array, *args: Hashable) -> Any:
        """The same, or None where packing would have to be done again on every call."""
        return self.kept(False, pack, w, *args) if self.kept else None


class Setting(NamedTuple):
    """What surrounds a call in its plan."""

    stored: Mapping[int, Packer] = MappingProxyType({})
    """By position, the inputs that are a model's weights."""
    ties_matter: bool = False
    """Whether a later step, or the caller, may compare elements of the result with each other."""
    unread: frozenset[int] = frozenset()
    """The outputs that nothing reads, whose numbers therefore do not matter."""


class Method(NamedTuple):
    name: str
    kernel: Callable[..., Array]
    """Takes the call's arrays, and stands in for the op's own kernel."""
    scratch: int = 0
    work: int = 0
    """Both beyond what the op declares."""
    bias: int | None = None
    """The position of an input that is only added along the second axis. The next loop may add it in its place."""
    replays: bool = False
    """As an op declares it for its own kernel."""
