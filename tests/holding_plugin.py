"""Ops that let a test decide how long a job lasts, and see whether it still runs."""

import time
from pathlib import Path

from ops.core.declare import op
from ops.runtime.budget import checkpoint


@op(
    "Hold(X) -> Y",
    onnx="tests.Hold",
    example=[1.0],
    work=lambda x: 10**10,
    scratch=lambda x, *, megabytes: megabytes << 20,
)
def hold(x, *, mark: str = "", megabytes: int = 0):
    """X + 1, once the file `mark` has been removed. The op makes that file, and removes it if it is stopped."""
    path = Path(mark)
    path.touch()
    try:
        while path.exists():
            checkpoint()
            time.sleep(0.005)
    finally:
        path.unlink(missing_ok=True)
    return x + 1


@op("Break(X) -> Y", example=[1.0])
def fail(x):
    """Fails, as a faulty op would."""
    raise ZeroDivisionError("a fault in the kernel")
