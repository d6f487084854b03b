"""Work that runs kernels before the workers are forked.

Apple's BLAS starts threads through Grand Central Dispatch, which crashes in the fork of any process that has used it.
On macOS such work is therefore done by a process of its own, which hands back the result and ends.
"""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import IO, Any, TypeVar, TypeVarTuple

import numpy as np

from ops.core.registry import all_ops
from ops.core.schema import Op
from opserve.dtypes import Array

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

BLAS_SURVIVES_FORK = sys.platform != "darwin"


class _Writer(pickle.Pickler):
    """Ops go by name. Arrays go to a file of their own, since pickle would hold a second copy of every weight."""

    def __init__(self, file: IO[bytes], arrays: IO[bytes]) -> None:
        super().__init__(file)
        self._arrays = arrays
        self._written: dict[int, tuple[Array, int]] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Op):
            return value.name
        if type(value) is not np.ndarray:
            return None
        if id(value) not in self._written:
            self._written[id(value)] = value, self._arrays.tell()
            self._arrays.write(value.ravel().view(np.uint8).data)
        return id(value), self._written[id(value)][1], value.dtype, value.shape, value.flags.writeable


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], arrays: IO[bytes]) -> None:
        super().__init__(file)
        self._arrays = arrays
        self._ops = {op.name: op for op in all_ops()}
        self._read: dict[int, Array] = {}

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, str):
            return self._ops[reference]
        key, offset, dtype, shape, writeable = reference
        if key not in self._read:
            self._read[key] = array = np.empty(shape, np.dtype(dtype.type))
            self._arrays.seek(offset)
            self._arrays.readinto(array.ravel().view(np.uint8))  # type: ignore[attr-defined]
            array.flags.writeable = writeable
        return self._read[key]


def before_fork(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """What the call returns or raises, with this process still fit to fork."""
    if BLAS_SURVIVES_FORK:
        return function(*arguments)
    sys.stdout.flush()  # Both processes would write what is buffered.
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as arrays:
        if not (child := os.fork()):
            _work_and_exit(lambda: function(*arguments), file, arrays)
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        if code:
            raise ChildProcessError(code, f"The process that loads plug-ins and models ended with status {code}")
        file.seek(0)
        result: Result
        result, error = _Reader(file, arrays).load()
    if error is not None:
        raise error
    return result


def _work_and_exit(work: Callable[[], object], file: IO[bytes], arrays: IO[bytes]) -> None:
    code = 1
    try:
        try:
            outcome: tuple[object, Exception | None] = work(), None
        except Exception as error:
            outcome = None, error
        _Writer(file, arrays).dump(outcome)
        for stream in (file, arrays, sys.stdout):
            stream.flush()
        code = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(code)
