"""`opserve cases` fails textbook kernels that are careless, and passes those that are careful."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from app.cli.cases import write_cases
from ops.core.registry import find
from opserve.wire import read_tensor


@functools.cache
def cases_of(name, dtype, count, seed=0, order=1):
    with tempfile.TemporaryDirectory() as folder:
        write_cases([find(name)], count, dtype, seed, order, True, path := Path(folder, "cases.jsonl"))
        return [json.loads(line) for line in path.read_text().splitlines()]


def tensors(case, *fields):
    return [read_tensor(tensor) for field in fields for tensor in case[field] if tensor]


@np.errstate(all="ignore")
def passes(kernel, case, given=("inputs", "output_grads"), expected=("outputs", "gradients")):
    """The kernel computes in the case's dtype, or in float32 for a narrower one."""
    arguments = [x.astype(np.result_type(np.float32, f"f{x.itemsize}")) for x in tensors(case, *given)]
    try:
        results = kernel(*arguments, **case["attrs"])
    except (ValueError, IndexError):
        return False
    pairs = [(np.asarray(y).astype(z.dtype), z) for y, z in zip(results, tensors(case, *expected), strict=False)]
    return all(
        y.shape == z.shape and np.allclose(y.astype(float), z.astype(float), equal_nan=True, **case["tolerance"])
        for y, z in pairs
    )


def softmax(shift):
    def kernel(x, dy, axis):
        y = np.exp(x - shift(x, axis))
        y /= y.sum(axis, keepdims=True)
        return y, y * (dy - (y * dy).sum(axis, keepdims=True))

    return kernel


def largest(x, axis):
    return x.max(axis, keepdims=True, initial=-np.inf)


def sech_squared(x):
    small = np.exp(-2 * abs(x))
    return 4 * small / (1 + small) ** 2


def sigmoid_slope(x):
    return special.expit(x) * special.expit(-x)


def tiled_product(a, b, *_):
    """It forgets what is left of the inner axis after its last whole tile."""
    inner = a.shape[-1] // 16 * 16 or a.shape[-1]
    return [a[..., :inner] @ (b[..., :inner, :] if b.ndim > 1 else b[:inner])]


def layer_norm(variance):
    def kernel(x, scale, *rest, axis, epsilon, **_):
        axes = tuple(range(axis % x.ndim, x.ndim))

        def mean(z):
            return z.sum(axes, keepdims=True) / z.dtype.type(np.prod(x.shape[axis:]))

        y = (x - mean(x)) / np.sqrt(variance(x, mean) + epsilon) * scale
        return [y + rest[0] if rest else y]

    return kernel


# Each op's careless kernel, and then its careful one.
KERNELS = {
    "Softmax": (softmax(lambda x, axis: 0), softmax(largest)),
    "Softplus": (lambda x, dy: [np.log1p(np.exp(x))], lambda x, dy: (np.logaddexp(x, 0), dy * special.expit(x))),
    "Tanh": (lambda x, dy: (np.tanh(x), dy * (1 - np.tanh(x) ** 2)), lambda x, dy: (np.tanh(x), dy * sech_squared(x))),
    "Abs": (lambda x, dy: (abs(x), dy * x / abs(x)), lambda x, dy: (abs(x), dy * np.sign(x))),
    "Sigmoid": (lambda x, dy: [np.exp(x) / (1 + np.exp(x))], lambda x, dy: (special.expit(x), dy * sigmoid_slope(x))),
    "Expm1": (lambda x, dy: [np.exp(x) - 1], lambda x, dy: (np.expm1(x), dy * np.exp(x))),
    "Relu": (lambda x, dy: [x * (x > 0)], lambda x, dy: [np.maximum(x, 0)]),
    "Softsign": (lambda x, dy: [x / (1 + abs(x))], lambda x, dy: [np.where(np.isinf(x), np.sign(x), x / (1 + abs(x)))]),
    "MatMul": (tiled_product, lambda a, b, dy: [(a.astype(float) @ b.astype(float))]),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", KERNELS)
def test_the_default_cases_fail_a_careless_kernel(name, dtype):
    for seed in range(4):
        assert not all(passes(KERNELS[name][0], case) for case in cases_of(name, dtype, 5, seed)), seed


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_careful_kernel_passes(name, dtype):
    assert [(c["kind"], c["index"]) for c in cases_of(name, dtype, 24) if not passes(KERNELS[name][1], c)] == []


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_variance_must_be_taken_about_the_mean(dtype):
    def failures(variance):
        cases = cases_of("LayerNormalization", dtype, 36)
        return sum(not passes(layer_norm(variance), case, ["inputs"], ["outputs"]) for case in cases)

    assert failures(lambda x, mean: mean(x * x) - mean(x) ** 2)
    assert not failures(lambda x, mean: mean((x - mean(x)) ** 2))


def test_each_kind_is_what_it_says():
    inputs = {case["kind"]: tensors(case, "inputs")[0] for case in cases_of("Tanh", "float32", 6)}
    assert inputs["tails"].min() < -700 and inputs["tails"].max() > 700
    assert {0, 1, -1} <= set(inputs["kinks"].ravel())
    assert np.isnan(inputs["special"]).any() and np.isinf(inputs["special"]).any()
    assert max(inputs["wide"].shape) > 16
    assert inputs["empty"].size == 0
    assert abs(inputs["ordinary"]).max(initial=0) < 4


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_second_derivatives_on_request(dtype):
    def kernel(slope):
        return lambda x, dy, v: (v * slope(x), -2 * np.tanh(x) * slope(x) * dy * v)

    cases, fields = cases_of("Tanh", dtype, 12, order=2), ["output_tangents", "gradient_tangents"]
    for slope, is_careful in ((sech_squared, True), (lambda x: 1 - np.tanh(x) ** 2, False)):
        assert (
            all(passes(kernel(slope), c, ["inputs", "output_grads", "tangents"], fields) for c in cases) == is_careful
        )
    for first, second in zip(cases_of("Tanh", dtype, 12), cases, strict=True):
        assert "tangents" not in first
        assert (first["inputs"], first["output_grads"]) == (second["inputs"], second["output_grads"])
