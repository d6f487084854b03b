"""Kernels that divide their work among threads give what one thread gives, within the memory that they plan."""

import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from ops.inprocess import bind
from ops.runtime import parallel, threads
from tests.ops.library.stored import model

PADDED = {"pads": [1] * 4}
CALLS = {
    "tall product": ("MatMul", [(301, 70), (70, 90)], {}),
    "wide product": ("MatMul", [(17, 500), (500, 333)], {}),
    "broadcast product": ("MatMul", [(2, 1, 40, 50), (5, 50, 60)], {}),
    "one image": ("Conv", [(1, 3, 90, 70), (16, 3, 5, 5)], {"strides": [2, 1]}),
    "bands": ("Conv", [(1, 3, 300, 150), (4, 3, 7, 7)], {"strides": [2, 1], "dilations": [2, 1]}),
    "depthwise": ("Conv", [(2, 16, 30, 30), (16, 1, 3, 3)], {"group": 16, **PADDED}),
    "images": ("Conv", [(5, 16, 30, 30), (16, 16, 3, 3)], {"strides": [2, 2]}),
    "groups": ("Conv", [(1, 12, 40, 40), (8, 3, 3, 3)], {"group": 4}),
    "many tiles": ("Conv", [(1, 40, 61, 50), (48, 40, 3, 3)], PADDED),
    "many filters": ("Conv", [(1, 150, 12, 12), (200, 150, 3, 3)], PADDED),
    "softmax": ("Softmax", [(1, 7, 300, 40)], {}),
    "softmax down columns": ("Softmax", [(300, 200)], {"axis": 0}),
    "maxima": ("MaxPool", [(3, 20, 128, 128)], {"kernel_shape": [3, 3], "strides": [2, 2]}),
    "means": ("AveragePool", [(3, 20, 128, 128)], {"kernel_shape": [3, 3], "strides": [2, 2]}),
}
STORED = ("many tiles", "many filters")


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(parallel, "WORK_PER_THREAD", 1000)
    monkeypatch.setattr(threads, "_count", 3)
    with threadpool_limits(1):
        yield


@pytest.mark.parametrize("case", CALLS)
def test_threads_change_no_result(case, three_threads, monkeypatch):
    name, shapes, attrs = CALLS[case]
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    function = bind(name, inputs, attrs)
    if case in STORED:
        function = model((name, attrs, inputs.pop()))
    seeds = {0: rng.standard_normal(function.plan(inputs).results[0].shape, np.float32)}
    tracemalloc.start()
    divided = function.gradient(inputs, seeds)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= function.plan(inputs, differentiate=True).memory + 200_000
    monkeypatch.setattr(threads, "_count", 1)
    for ours, alone in zip(divided, function.gradient(inputs, seeds), strict=True):
        for key, expected in alone.items():
            np.testing.assert_allclose(ours[key], expected, 0, 3e-6 * np.abs(expected).max())


def test_divided_work_is_not_divided_again(three_threads):
    inner = []
    parallel.for_each(lambda _: inner.append(parallel.threads_for(10**9)), range(4), 3)
    assert (inner, parallel.threads_for(10**9)) == ([1] * 4, 3)


def test_threads_of_blas_count_against_ours(three_threads):
    with threadpool_limits(2):
        assert parallel.threads_for(10**9) == 1
