"""Features scaled, filled in, picked and joined."""

import math
from typing import Any, Literal

import numpy as np

from ops import Array, Draw, DType, Floats, Ints, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from opserve.dtypes import ALL, FLOAT32, FLOAT64, FLOATS, NUMBERS, cast

LARGE_TABLE = (16384, 64)


def float_of(x: Spec | Symbol, *others: Spec) -> DType:
    return x.dtype if x.dtype in FLOATS else FLOAT32


def table(draw: Draw) -> Array:
    return draw.floats((draw.size(), draw.size(1)))


def _as_float(x: Symbol) -> Lazy:
    return x if x.dtype in FLOATS else Node("Cast", x, to=FLOAT64)


def _require_per_feature(x: Spec, numbers: tuple[Any, ...], at: str) -> None:
    features = x.shape[-1] if x.ndim else 1
    fits = len(numbers) in (1, features)
    require(fits, at, f"needs {at} to hold one number or one for each of {features} features, not {len(numbers)}.")


@np.errstate(all="ignore")
def _per_feature(numbers: tuple[Any, ...], dtype: DType) -> Array:
    return cast(np.array(numbers[0] if len(numbers) == 1 else numbers), dtype)


def _check_scaler(x: Spec, *, offset: Floats, scale: Floats) -> None:
    _require_per_feature(x, offset, "offset")
    _require_per_feature(x, scale, "scale")


def _scaler_samples(draw: Draw) -> Sample:
    x = table(draw)
    offset, scale = draw.floats((2, draw.choice(1, x.shape[1]))).tolist()
    return Sample(x, offset=offset, scale=scale)


@composite(
    "Scaler(X) -> Y: T2",
    types={"T": NUMBERS, "T2": FLOATS},
    onnx="ai.onnx.ml.Scaler",
    dtype=float_of,
    validate=_check_scaler,
    example=Sample([[1.0, 10.0], [3.0, 30.0]], offset=[2.0, 20.0], scale=[1.0, 0.1]),
    samples=_scaler_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TABLE), offset=[0.5] * 64, scale=[2.0] * 64),
)
def scaler(x: Symbol, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Lazy:
    """(X − offset) · scale. Integers give float32.

    offset: One number, or one for each feature along the last axis.
    scale: One number, or one for each feature.
    """
    dtype = x.dtype if x.dtype in FLOATS else FLOAT64
    return (_as_float(x) - _per_feature(offset, dtype)) * _per_feature(scale, dtype)


def _check_imputer(x: Spec, *, imputed_value_floats: Floats, imputed_value_int64s: Ints) -> None:
    if x.dtype in FLOATS:
        _require_per_feature(x, imputed_value_floats, "imputed_value_floats")
    else:
        _require_per_feature(x, imputed_value_int64s, "imputed_value_int64s")


def _imputer_samples(draw: Draw) -> Sample:
    x = table(draw)
    count = draw.choice(1, x.shape[1])
    return Sample(
        x,
        imputed_value_floats=draw.floats((count,)).tolist(),
        imputed_value_int64s=draw.integers((count,), 0, 9).tolist(),
        replaced_value_float=draw.choice(7.0, math.nan),
        replaced_value_int64=1,
    )


@composite(
    "Imputer(X) -> Y",
    types={"T": NUMBERS},
    onnx="ai.onnx.ml.Imputer",
    validate=_check_imputer,
    example=Sample([[1.0, 0.0], [0.0, 4.0]], imputed_value_floats=[2.0, 3.0]),
    samples=_imputer_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TABLE), imputed_value_floats=[0.5] * 64),
)
def imputer(
    x: Symbol,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Lazy:
    """X with its missing values filled in. Their gradient is 0.

    imputed_value_floats: For floats: what to fill in, as one number or one for each feature along the last axis.
    imputed_value_int64s: The same for integers.
    replaced_value_float: For floats: the value that marks a missing one. It may be NaN.
    replaced_value_int64: The same for integers.
    """
    if x.dtype not in FLOATS:
        missing = Node("Equal", Node("Cast", x, to="int64"), replaced_value_int64)
        return Node("Where", missing, _per_feature(imputed_value_int64s, x.dtype), x)
    missing = Node("IsNaN", x) if math.isnan(replaced_value_float) else Node("Equal", x, replaced_value_float)
    return Node("Where", missing, _per_feature(imputed_value_floats, x.dtype), x)


@composite(
    "Binarizer(X) -> Y",
    types={"T": NUMBERS},
    onnx="ai.onnx.ml.Binarizer",
    example=Sample([-1.0, 0.25, 2.0], threshold=0.5),
    samples=lambda draw: Sample(table(draw), threshold=draw.number()),
    large=lambda draw: Sample(draw.floats(LARGE_TABLE)),
)
def binarizer(x: Symbol, *, threshold: float = 0.0) -> Lazy:
    """1 where X is above a threshold, and 0 elsewhere. Its gradient is 0.

    threshold: The greatest value that gives 0.
    """
    return _as_float(x) > threshold


def _rows(x: Spec) -> Shape:
    require(x.ndim > 0, "X", "needs X to have at least one axis.")
    return x.shape


@composite(
    "Normalizer(X) -> Y: T2",
    types={"T": NUMBERS, "T2": FLOATS},
    onnx="ai.onnx.ml.Normalizer",
    shape=_rows,
    dtype=float_of,
    example=Sample([[3.0, 4.0]], norm="L2"),
    samples=lambda draw: Sample(table(draw) + 3, norm=draw.choice("MAX", "L1", "L2")),
    large=lambda draw: Sample(draw.floats(LARGE_TABLE), norm="L2"),
)
def normalizer(x: Symbol, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Lazy:
    """Each row of the last axis divided by its norm, or unchanged if that is 0. Integers give float32.

    norm: The greatest element with its sign, the sum of magnitudes, or the Euclidean length.
    """
    values = _as_float(x)
    divisor = Node("ReduceMax" if norm == "MAX" else f"Reduce{norm}", values, [-1])
    return values / Node("Where", Node("Equal", divisor, 0.0), 1.0, divisor)


def _extracted_shape(x: Spec, indices: Spec) -> Shape:
    return (*(_rows(x)[:-1] or (1,)), indices.size)


def _extractor_samples(draw: Draw) -> Sample:
    x = draw.floats(draw.shape(1, 3, smallest=1))
    return Sample(x, draw.integers(draw.shape(0, 2), 0, x.shape[-1] - 1))


@composite(
    "ArrayFeatureExtractor(X, Y: int64) -> Z",
    types={"T": ALL},
    onnx="ai.onnx.ml.ArrayFeatureExtractor",
    moves_data=True,
    shape=_extracted_shape,
    example=Sample([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [2, 0]),
    samples=_extractor_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TABLE), draw.integers((32,), 0, 63)),
)
def array_feature_extractor(x: Symbol, indices: Symbol) -> Lazy:
    """Some features, picked along the last axis. A vector counts as one row.

    Y: The positions to pick, in any shape.
    """
    return Node("Gather", _as_rows(x), reshaped(indices, (indices.size,)), axis=-1)


def _as_rows(x: Symbol) -> Lazy:
    return x if x.ndim > 1 else reshaped(x, (1, x.size))


def _matrix_shape(x: Spec | Symbol) -> Shape:
    return (x.shape[0], math.prod(x.shape[1:])) if x.ndim > 1 else (1, x.size)


def _vectorized_shape(*parts: Spec, inputdimensions: Ints) -> Shape:
    fits = len(inputdimensions) == len(parts) and min(inputdimensions) >= 0
    require(fits, "inputdimensions", f"needs inputdimensions to hold a width for each of its {len(parts)} inputs.")
    rows = {_matrix_shape(part)[0] for part in parts}
    require(len(rows) == 1, "X", f"needs its inputs to have one number of rows, but they have {sorted(rows)}.")
    return (*rows, sum(inputdimensions))


def _vectorizer_samples(draw: Draw) -> Sample:
    rows, count = draw.size(), draw.integer(1, 3)
    parts = [draw.floats((rows, draw.size(1))) for _ in range(count)]
    return Sample(*parts, inputdimensions=[draw.size(1) for _ in parts])


@composite(
    "FeatureVectorizer(X...) -> Y: T2",
    types={"T": NUMBERS, "T2": FLOATS},
    onnx="ai.onnx.ml.FeatureVectorizer",
    shape=_vectorized_shape,
    dtype=float_of,
    example=Sample([[1.0, 2.0]], [[3.0]], inputdimensions=[2, 1]),
    samples=_vectorizer_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TABLE), draw.floats(LARGE_TABLE), inputdimensions=[64, 64]),
)
def feature_vectorizer(*parts: Symbol, inputdimensions: Ints) -> Lazy:
    """The inputs' rows side by side. Integers give float32.

    inputdimensions: The width of each input, to which its rows are cut or padded with zeros.
    """
    fitted = []
    for part, width in zip(parts, inputdimensions, strict=True):
        shape = _matrix_shape(part)
        rows = reshaped(part, shape)
        fitted.append(rows if width == shape[1] else Node("Pad", rows, [0, 0, 0, width - shape[1]]))
    return Node("Concat", *fitted, axis=1)
