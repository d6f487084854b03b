"""Samples of the normal, uniform, Bernoulli and multinomial distributions.

Numbers are drawn in float64 and rounded, so a seed gives the same sample in every dtype.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops import STEP, Array, Draw, DType, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, checkpoint, composite, require
from ops.core.batching import Batching, Lane
from ops.core.declare import unlisted
from ops.core.gradient import KEY
from ops.core.schema import Op
from ops.core.seeds import generator
from ops.library.shape.arguments import checked_sizes
from opserve.dtypes import ALL, FLOAT32, FLOAT64, FLOATS, INDICES, INT32, NAMES, cast

WORK_PER_DRAW = 600
# Seeding a generator.
WORK_PER_KEY = 1_000_000
_BLOCK = 1 << 14

_SEED_DOC = "seed: Gives the same draw in every request that names no `seed` of its own."
_LIKE_DOC = """input: A tensor of which only the shape and dtype matter.
    dtype: The dtype of the result, a float. By default the input's."""
_SHAPED_DOC = """shape: The shape of the result.
    dtype: The dtype of the result, a float."""
_NORMAL_DOC = f"""output: The sample.
    mean: The mean.
    scale: The standard deviation.
    {_SEED_DOC}"""
_UNIFORM_DOC = f"""output: The sample.
    low: The least value.
    high: The bound that every value stays below.
    {_SEED_DOC}"""


def _in_blocks(shape: Shape, dtype: DType, block_of: Callable[[int], Array]) -> Array:
    result = np.empty(math.prod(shape), dtype)
    for start in range(0, result.size, _BLOCK):
        checkpoint()
        result[start : start + _BLOCK] = cast(block_of(min(_BLOCK, result.size - start)), dtype)
    return result.reshape(shape)


def _normal(key: Array, *, shape: Ints, dtype: DType, mean: float, scale: float, seed: float | None = None) -> Array:
    source = generator(key, seed)
    return _in_blocks(shape, dtype, lambda count: source.standard_normal(count) * scale + mean)


def _uniform(key: Array, *, shape: Ints, dtype: DType, low: float, high: float, seed: float | None = None) -> Array:
    source = generator(key, seed)
    sample = _in_blocks(shape, dtype, lambda count: source.random(count) * (high - low) + low)
    first, bound = cast(np.array([low, high]), dtype)
    # Rounding may reach the bound, which the range leaves out.
    return np.minimum(sample, np.nextafter(bound, first), out=sample) if first < bound else sample


def _drawing(name: str, kernel: Callable[..., Array]) -> Op:
    return unlisted(
        f"{name}(key: uint64) -> output",
        kernel,
        shape=lambda key, *, shape: shape,
        dtype=lambda key, *, dtype: dtype,
        work=lambda key, *, shape: WORK_PER_KEY + WORK_PER_DRAW * math.prod(shape),
        scratch=lambda key: 48 * _BLOCK,
    )


_NORMAL, _UNIFORM = _drawing("NormalDraw", _normal), _drawing("UniformDraw", _uniform)


def _checked_dtype(dtype: DType, allowed: frozenset[DType]) -> DType:
    names = ", ".join(name for known, name in NAMES.items() if known in allowed)
    require(dtype in allowed, "dtype", f"needs dtype to be one of {names}, but it is {NAMES[dtype]}.")
    return dtype


def _shaped(doc: str) -> dict[str, Any]:
    return {
        "doc": doc,
        "onnx": True,
        "shape": lambda *, shape: checked_sizes(shape, "shape"),
        "dtype": lambda *, dtype: _checked_dtype(dtype, FLOATS),
        "example": Sample(shape=[2, 3], seed=1),
        "samples": lambda draw: Sample(shape=draw.shape(), dtype=draw.choice("float16", "float32", "float64"), seed=1),
        "large": lambda draw: Sample(shape=[1024, 1024]),
    }


def _like(doc: str) -> dict[str, Any]:
    return {
        "doc": doc,
        "types": {"T1": ALL, "T2": FLOATS},
        "onnx": True,
        "moves_data": True,
        "shape_only": ["input"],
        "dtype": lambda x, *, dtype: _checked_dtype(x.dtype if dtype is None else dtype, FLOATS),
        "example": Sample([0.0, 0.0, 0.0], seed=1),
        "samples": lambda draw: Sample(draw.floats(draw.shape()), dtype=draw.choice(None, "float32"), seed=1),
        "large": lambda draw: Sample(np.zeros((1024, 1024))),
    }


@composite(
    "RandomNormal() -> output", **_shaped(f"Normally distributed numbers.\n\n    {_SHAPED_DOC}\n    {_NORMAL_DOC}")
)
def random_normal(
    *, shape: Ints, dtype: DType = FLOAT32, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Lazy:
    return Node(_NORMAL, KEY, shape=shape, dtype=dtype, mean=mean, scale=scale, seed=seed)


@composite(
    "RandomNormalLike(input: T1) -> output: T2",
    **_like(f"Normally distributed numbers in the shape of a tensor.\n\n    {_LIKE_DOC}\n    {_NORMAL_DOC}"),
)
def random_normal_like(
    x: Symbol, *, dtype: DType | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Lazy:
    return random_normal(shape=x.shape, dtype=x.dtype if dtype is None else dtype, mean=mean, scale=scale, seed=seed)


@composite(
    "RandomUniform() -> output", **_shaped(f"Uniformly distributed numbers.\n\n    {_SHAPED_DOC}\n    {_UNIFORM_DOC}")
)
def random_uniform(
    *, shape: Ints, dtype: DType = FLOAT32, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Lazy:
    return Node(_UNIFORM, KEY, shape=shape, dtype=dtype, low=low, high=high, seed=seed)


@composite(
    "RandomUniformLike(input: T1) -> output: T2",
    **_like(f"Uniformly distributed numbers in the shape of a tensor.\n\n    {_LIKE_DOC}\n    {_UNIFORM_DOC}"),
)
def random_uniform_like(
    x: Symbol, *, dtype: DType | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Lazy:
    return random_uniform(shape=x.shape, dtype=x.dtype if dtype is None else dtype, low=low, high=high, seed=seed)


@composite(
    "Bernoulli(input: T1) -> output: T2",
    types={"T1": FLOATS, "T2": ALL},
    onnx=True,
    dtype=lambda p, *, dtype: p.dtype if dtype is None else dtype,
    example=Sample([0.1, 0.5, 0.9], seed=1),
    samples=lambda draw: Sample(draw.floats(draw.shape(), 0, 1), dtype=draw.choice(None, None, "bool"), seed=1),
    large=lambda draw: Sample(draw.floats((1024, 1024), 0, 1)),
)
def bernoulli(p: Symbol, *, dtype: DType | None = None, seed: float | None = None) -> Lazy:
    """For each element, 1 with that probability and otherwise 0. Its gradient is 0.

    input: The probabilities.
    output: The sample.
    dtype: The dtype of the result. By default the input's.
    seed: Gives the same draw in every request that names no `seed` of its own.
    """
    return random_uniform(shape=p.shape, dtype=FLOAT64, seed=seed) < Node("Cast", p, to=FLOAT64)


def _classes(logits: Array, uniform: Array) -> Array:
    highest = logits.max(axis=1, keepdims=True)
    require(np.isfinite(highest).all(), "input", "needs a finite greatest value in every row.", "invalid_value")
    bounds = np.cumsum(np.exp(logits - highest), axis=1, dtype=FLOAT64)
    targets, rows = uniform * bounds[:, -1:], np.arange(len(bounds))[:, None]
    # A bisection of all rows at once, for the number of bounds that each target has reached.
    reached, last = np.zeros(uniform.shape, np.int64), bounds.shape[1] - 1
    for bit in reversed(range(last.bit_length())):
        checkpoint()
        further = np.minimum(reached + (1 << bit), last)
        reached = np.where(bounds[rows, further - 1] <= targets, further, reached)
    return reached


_CLASSES = unlisted(
    "Classes(input, uniform: float64) -> output: int64",
    _classes,
    shape=lambda logits, uniform: uniform.shape,
    gradient=STEP,
    batch=Batching(lanes=lambda site: [Lane([0, 0], [0])]),
    work=lambda logits, uniform: 500 * (logits.size + uniform.size * logits.shape[1].bit_length()),
    scratch=lambda logits, uniform: 24 * logits.size + 56 * uniform.size,
)


def _multinomial_shape(logits: Spec, *, sample_size: int) -> Shape:
    fits = logits.ndim == 2 and logits.shape[1] > 0
    require(fits, "input", f"needs input to be [batch, classes] with a class, but it has {list(logits.shape)}.")
    require(sample_size >= 0, "sample_size", "needs sample_size to be 0 or more.")
    return (logits.shape[0], sample_size)


def _multinomial_samples(draw: Draw) -> Sample:
    logits = draw.floats((draw.size(), draw.size(1)))
    return Sample(logits, sample_size=draw.integer(1, 3), dtype=draw.choice("int32", "int64"), seed=1)


@composite(
    "Multinomial(input: T1) -> output: T2",
    types={"T1": FLOATS, "T2": INDICES},
    onnx=True,
    shape=_multinomial_shape,
    dtype=lambda logits, *, dtype: _checked_dtype(dtype, INDICES),
    no_gradient=["input"],
    example=Sample([[0.0, 1.0, 2.0]], sample_size=5, seed=1),
    samples=_multinomial_samples,
    large=lambda draw: Sample(draw.floats((256, 4096)), sample_size=16),
)
def multinomial(logits: Symbol, *, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None) -> Lazy:
    """Classes drawn with replacement, from one distribution for each row.

    input: [batch, classes]: logarithms of probabilities, which need not add up to 1.
    output: [batch, sample_size]: the classes' numbers.
    dtype: The dtype of the result, int32 or int64.
    sample_size: How many to draw for each row.
    seed: Gives the same draw in every request that names no `seed` of its own.
    """
    return Node(_CLASSES, logits, random_uniform(shape=(logits.shape[0], sample_size), dtype=FLOAT64, seed=seed))
