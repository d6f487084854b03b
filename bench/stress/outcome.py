"""What a scenario is given, and what it gives back."""

from typing import NamedTuple


class Effort(NamedTuple):
    short: bool
    fuzz_seconds: int
    seed: int


class Outcome(NamedTuple):
    load: str
    result: str
    faults: list[str]
