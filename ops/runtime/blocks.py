"""The one loop that runs elementwise kernels, alone or in a chain, over blocks that fit the cache."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.errors import FAILURES
from ops.core.schema import Rule
from ops.core.spec import Shape
from ops.runtime.budget import checkpoint
from ops.runtime.threads import share, thread_count
from opserve.dtypes import Array, DType

BLOCK = 65_536
# Threads pass the interpreter lock at each NumPy call, and a lone kernel keeps little in cache, so both take more.
THREADED_BLOCK = 131_072
# With less than this to do, waking a thread costs more than it saves.
FLOPS_PER_THREAD = 524_288
# A long chain takes shorter blocks, so that its live values stay near this many bytes.
CHAIN_BYTES = 2 << 20
# Temporaries inside a kernel, in bytes for each element of a block.
KERNEL_SCRATCH = 128
# The same for each input of a chain, which may be copied to align it and again to widen it.
INPUT_SCRATCH = 16
# Up to this many elements, following the inputs' order in memory saves less than finding it costs.
LAYOUT_MATTERS = 2048
# NumPy copies a broadcast input into its buffer if the runs are shorter than that, which past this length only costs.
BUFFER = 1024
SHORT_ROW = 32


class Link(NamedTuple):
    """One kernel of a chain. Registers number the chain's inputs, then its outputs, then its scratch blocks."""

    kernel: Rule
    reads: tuple[int, ...]
    """-1 for an input that is left out."""
    writes: int
    explain: Callable[[BaseException], BaseException]
    """Turns the kernel's exception into the one to raise."""


class Takeover(NamedTuple):
    """An output's claim on the memory of an input that nothing reads after the chain."""

    source: int
    direct: bool
    """False if the output must pass through a scratch block, since the input is still read while it is written."""


class Chain:
    """Elementwise kernels of one shape, all applied to a block before the next block is touched."""

    def __init__(
        self, shape: Shape, links: Sequence[Link], outputs: Sequence[DType], scratch: Sequence[DType], flops: int = 0
    ) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self.links = links
        self.outputs = outputs
        self.scratch = scratch
        self._buffers = (*outputs, *scratch)
        self._most_threads = min(self.size // THREADED_BLOCK, max(flops, self.size) // FLOPS_PER_THREAD)
        self._shrink = min(8, max(1, sum([dtype.itemsize for dtype in self._buffers]) * BLOCK // CHAIN_BYTES))
        self.reuses_memory = self.size * self._shrink > BLOCK
        """Whether takeovers are honoured. They save nothing while the result fits the cache."""

    def _division(self) -> tuple[int, int]:
        """The number of threads and the length of a block."""
        if (threads := min(thread_count(), self._most_threads)) <= 1:
            return 1, (THREADED_BLOCK if len(self.links) == 1 else BLOCK) // self._shrink
        rounds = math.ceil(self.size * self._shrink / (threads * THREADED_BLOCK))
        return threads, math.ceil(self.size / (threads * rounds))

    def scratch_bytes(self, inputs: int) -> int:
        threads, block = self._division()
        buffers = sum([dtype.itemsize for dtype in self._buffers])
        return threads * min(block, self.size) * (buffers + inputs * INPUT_SCRATCH + KERNEL_SCRATCH)

    def run(self, arrays: Sequence[Array], takeovers: Mapping[int, Takeover] | None = None) -> list[Array]:
        shape = self.shape or (1,)
        inputs = [x if x.shape == shape else _stretched(x, shape) for x in arrays]
        if self.size <= LAYOUT_MATTERS and not self.reuses_memory:
            results = self._run_block(inputs)
            return results if self.shape else [result.reshape(()) for result in results]
        # Walk the axes in the order that the inputs have in memory, and lay the outputs out likewise.
        if order := _memory_order(arrays, shape):
            inputs = [x.transpose(order) for x in inputs]
        results = self._run_blocks(inputs, takeovers or {}) if self.reuses_memory else self._run_block(inputs)
        if order:
            restored = sorted(range(len(order)), key=order.__getitem__)
            results = [result.transpose(restored) for result in results]
        return results

    def _apply(self, registers: Sequence[Any]) -> None:
        for kernel, reads, writes, explain in self.links:
            try:
                kernel(*map(registers.__getitem__, reads), out=registers[writes])
            except FAILURES as error:
                raise explain(error)  # noqa: B904

    def _run_block(self, inputs: list[Array]) -> list[Array]:
        buffers = [*map(np.empty, itertools.repeat(inputs[0].shape), self._buffers)]
        if self.size:
            self._apply([*inputs, *buffers, None])
        return buffers[: len(self.outputs)]

    @np.errstate()  # Restores the buffer's size.
    def _run_blocks(self, inputs: list[Array], takeovers: Mapping[int, Takeover]) -> list[Array]:
        outputs, staged = [], []
        for index, dtype in enumerate(self.outputs):
            takeover = takeovers.get(index)
            if takeover and (source := inputs[takeover.source]).flags.carray:
                outputs.append(source)
                if not takeover.direct:
                    staged.append(len(inputs) + index)
            else:
                outputs.append(np.empty(inputs[0].shape, dtype))
        whole = [*inputs, *outputs]
        if whole[0].ndim > 1 and all(x.flags.c_contiguous or not any(x.strides) for x in inputs):
            whole = [x.reshape(-1) for x in whole]
        np.setbufsize(BUFFER)
        threads, block = self._division()
        if threads == 1:
            self._work(whole, staged, block, cuts(whole[0].shape, block))
        else:
            share(functools.partial(self._work, whole, staged, block), cuts(whole[0].shape, block), threads)
        return outputs

    def _work(self, whole: list[Array], staged: list[int], block: int, pieces: Iterable[tuple[Any, ...]]) -> None:
        dtypes = [*self.scratch, *[whole[index].dtype for index in staged]]
        buffers = [np.empty(min(block, self.size), dtype) for dtype in dtypes]
        # NumPy's own handling of unaligned data is slower than one copy into the cache.
        unaligned = [index for index, x in enumerate(whole) if not x.flags.aligned]
        inputs = whole[: len(whole) - len(self.outputs)]
        shape: Shape = ()
        for cut in pieces:
            checkpoint()
            registers: list[Any] = [x[cut] for x in whole]
            if registers[0].shape != shape:
                shape = registers[0].shape
                tiles = [(index, x[cut].copy()) for index, x in enumerate(inputs) if _repeats_short_rows(x, len(cut))]
                spare = [buffer[: math.prod(shape)].reshape(shape) for buffer in buffers]
                scratch, stages = [*spare[: len(self.scratch)], None], spare[len(self.scratch) :]
            for index in unaligned:
                registers[index] = registers[index].copy()
            for index, tile in tiles:
                registers[index] = tile
            for stage, index in enumerate(staged):
                registers[index] = stages[stage]
            self._apply(registers + scratch)
            for index in staged:
                whole[index][cut] = registers[index]


def _repeats_short_rows(x: Array, cut_axes: int) -> bool:
    """Whether every block of `x` is the same, and has rows so short that one full copy is faster to loop over."""
    return x.shape[-1] < SHORT_ROW and x.strides[-1] != 0 and not any(x.strides[:cut_axes])


def _stretched(array: Array, shape: Shape) -> Array:
    if not array.flags.c_contiguous:
        return np.broadcast_to(array, shape)
    # Several times faster than broadcast_to, which matters to small calls.
    memory = array if array.size > 1 else array.tobytes()
    return np.ndarray(shape, array.dtype, memory, 0, _stretched_strides(array.shape, array.itemsize, len(shape)))


@functools.lru_cache(maxsize=256)
def _stretched_strides(shape: Shape, itemsize: int, rank: int) -> tuple[int, ...]:
    own = [0 if size == 1 else itemsize * math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return (*[0] * (rank - len(shape)), *own)


def _memory_order(arrays: Sequence[Array], shape: Shape) -> list[int]:
    """The axes of the first input that is not broadcast, from its longest stride down. Empty for C order."""
    for x in arrays:
        if x.shape == shape:
            if x.flags.c_contiguous:
                break
            if all(stride or size == 1 for stride, size in zip(x.strides, shape, strict=True)):
                return sorted(range(len(shape)), key=lambda axis: -abs(x.strides[axis]))
    return []


def cuts(shape: Shape, block: int) -> list[tuple[Any, ...]]:
    """Indices that cut an array of `shape` into pieces of at most `block` elements."""
    axis, inner = len(shape) - 1, 1
    while axis > 0 and inner * shape[axis] <= block:
        inner *= shape[axis]
        axis -= 1
    step = block // inner
    slices = [slice(start, start + step) for start in range(0, shape[axis], step)]
    return list(itertools.product(*map(range, shape[:axis]), slices))
