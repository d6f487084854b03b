"""What kernels need to know of NumPy's BLAS. Finding it takes milliseconds, so that waits for the first question."""

import functools
from typing import Any

from ops.runtime.threads import usable_cpus

UNPACKED = 1_000_000
"""The most multiplications in a product that `skips_packing` speaks of."""

_AVX_512 = ("SkylakeX", "Cooperlake", "SapphireRapids")


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def thread_count() -> int:
    """A BLAS that cannot be asked, such as Apple's, uses every core."""
    return int(max((library.num_threads for library in _libraries()), default=usable_cpus()))


@functools.cache
def skips_packing() -> bool:
    """Whether a small product reads its operands in place, as in OpenBLAS with AVX-512. Others are copied first."""
    return any(getattr(library, "architecture", "") in _AVX_512 for library in _libraries())
