"""Where random numbers come from. A draw is a pure function of a key, which a plan takes as one more input.

So a cached plan holds no draw, and a step that a derivative computes again draws the same.
"""

import secrets
import struct

import numpy as np

from ops.runtime.cache import cached
from opserve.dtypes import Array

MAX_SEED = 2**64 - 1
# JSON holds these exactly. A node's own seed holds under them, so that sending a reply's seed back repeats the reply.
PICKED = range(2**52, 2**53)


class Seed:
    """A request's seed. If the caller gave none, one is picked once something is drawn."""

    def __init__(self, asked: int | None = None) -> None:
        self._asked = asked

    @cached
    def number(self) -> int:
        return secrets.choice(PICKED) if self._asked is None else self._asked

    def key(self) -> Array:
        """The seed, a digest of the rounds of the loops around a node, and the node's number among those that draw."""
        return np.array([self.number, 0, 0], np.uint64)


def generator(key: Array, own_seed: float | None) -> np.random.Generator:
    """A node's own seed gives what the first node to draw gets from a request with that seed."""
    if own_seed is not None and int(key[0]) in PICKED:
        is_whole = float(own_seed).is_integer() and 0 <= own_seed <= MAX_SEED
        (number,) = (int(own_seed),) if is_whole else struct.unpack("Q", struct.pack("d", own_seed))
        key = np.array([number, key[1], 0], np.uint64)
    # As words of one width, so that no two keys spell the same entropy.
    return np.random.Generator(np.random.SFC64(key.astype("<u8").view("<u4")))
