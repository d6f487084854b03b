"""Categories, given as numbers, looked up in a list."""

from typing import Any

import numpy as np

from ops import STEP, Array, Draw, Floats, Ints, Lazy, Node, Sample, Spec, Symbol, along, composite, op, require
from ops.core.declare import unlisted
from ops.library.ml.features import LARGE_TABLE
from opserve.dtypes import ALL, FLOAT32, FLOATS, INT64, NUMBERS, cast, widened

_WORK_PER_SEARCH = 3000


def _positions(x: Array, keys: Array) -> Array:
    """Where each element is among the keys, or their count if it is not. NaN finds NaN, and the last match wins."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    last = np.searchsorted(ordered, x, "right") - 1
    nearest = ordered[last]
    return np.where((nearest == x) | ((nearest != nearest) & (x != x)), order[last], len(keys))


@np.errstate(over="ignore")
def _listed(stem: str, attrs: dict[str, Any]) -> Array:
    """The one of `stem`_floats, `stem`_int64s and `stem`_tensor that is given."""
    given = {kind: x for kind in ("floats", "int64s", "tensor") if (x := attrs[f"{stem}_{kind}"]) is not None}
    at = f"{stem}_int64s"
    require(len(given) == 1, at, f"needs exactly one of {stem}_floats, {stem}_int64s and {stem}_tensor.")
    ((kind, numbers),) = given.items()
    return np.asarray(numbers, {"floats": FLOAT32, "int64s": INT64}.get(kind)).ravel()


@np.errstate(all="ignore")
def _mapping(attrs: dict[str, Any]) -> tuple[Array, Array]:
    """The keys, and the values with the default after them."""
    keys, values = _listed("keys", attrs), _listed("values", attrs)
    fits = 0 < len(keys) == len(values)
    require(fits, "keys_int64s", f"needs a value for each of its keys, but has {len(values)} for {len(keys)}.")
    default = attrs["default_tensor"]
    if default is None:
        default = np.array(attrs["default_float" if values.dtype in FLOATS else "default_int64"])
    require(default.size == 1, "default_tensor", "needs default_tensor to hold exactly one element.")
    return keys.astype(widened(keys.dtype)), np.concatenate([values, cast(default.reshape(1), values.dtype)])


def _encoder_samples(draw: Draw) -> Sample:
    x = draw.integers(draw.shape(), 0, 4)
    return draw.choice(
        Sample(x, keys_int64s=[3, 0, 1], values_int64s=[7, 8, 9]),
        Sample(x, keys_int64s=[3, 0, 1], values_floats=[0.5, 1.5, 2.5], default_float=9.0),
        Sample(x + 0.5, keys_floats=[5.0, np.nan], values_tensor=np.array([1.0, 2.0])),
    )


@op(
    "LabelEncoder(X: T1) -> Y: T2",
    types={"T1": NUMBERS, "T2": ALL},
    onnx="ai.onnx.ml.LabelEncoder",
    dtype=lambda x, **attrs: _mapping(attrs)[1].dtype,
    work=lambda x, **attrs: _WORK_PER_SEARCH * (x.size + _listed("keys", attrs).size),
    scratch=lambda x, **attrs: 48 * (x.size + _listed("keys", attrs).size),
    batch=along(),
    gradient=STEP,
    example=Sample([3.0, 7.0, 5.0], keys_floats=[3.0, 5.0], values_floats=[0.25, 0.75]),
    samples=_encoder_samples,
    large=lambda draw: Sample(draw.integers(LARGE_TABLE, 0, 15), keys_int64s=[*range(16)], values_floats=[0.5] * 16),
)
def label_encoder(
    x: Array,
    *,
    keys_floats: Floats | None = None,
    keys_int64s: Ints | None = None,
    keys_tensor: Array | None = None,
    values_floats: Floats | None = None,
    values_int64s: Ints | None = None,
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Array | None = None,
) -> Array:
    """The value that is paired with each element, or a default. Its gradient is 0.

    keys_floats: The keys as float32, among which NaN may be. Give one of the three kinds of keys.
    keys_int64s: The keys as integers.
    keys_tensor: The keys in any dtype.
    values_floats: A float32 for each key. Give one of the three kinds of values.
    values_int64s: An int64 for each key.
    values_tensor: A value of any dtype for each key.
    default_float: What any other element gives, if the values are floats.
    default_int64: The same, if they are integers.
    default_tensor: In place of either, as a tensor of one element.
    """
    keys, values = _mapping(
        {"keys_floats": keys_floats, "keys_int64s": keys_int64s, "keys_tensor": keys_tensor}
        | {"values_floats": values_floats, "values_int64s": values_int64s, "values_tensor": values_tensor}
        | {"default_float": default_float, "default_int64": default_int64, "default_tensor": default_tensor}
    )
    return np.asarray(values[_positions(x, keys)])


def _known(x: Array, categories: Array) -> Array:
    known = np.isin(x, categories).all()
    require(known, "X", "needs every element to be one of the categories, since zeros is off.", "invalid_value")
    return x


_KNOWN = unlisted(
    "Category(X: int64, categories: int64) -> Y: int64",
    _known,
    view=True,
    batch=along(),
    work=lambda x, categories: _WORK_PER_SEARCH * (x.size + categories.size),
    scratch=lambda x, categories: 80 * (x.size + categories.size),
)


def _one_hot_shape(x: Spec, *, cats_int64s: Ints) -> tuple[int, ...]:
    return (*x.shape, len(cats_int64s))


@composite(
    "OneHotEncoder(X) -> Y: float32",
    types={"T": NUMBERS},
    onnx="ai.onnx.ml.OneHotEncoder",
    shape=_one_hot_shape,
    example=Sample([4.0, 1.0, 2.0], cats_int64s=[1, 2, 4]),
    samples=lambda draw: Sample(draw.integers(draw.shape(0, 3), 0, 3) + 0.5, cats_int64s=[2, 0, 1]),
    large=lambda draw: Sample(draw.integers((65536,), 0, 15), cats_int64s=[*range(16)]),
)
def one_hot_encoder(x: Symbol, *, cats_int64s: Ints, zeros: bool = True) -> Lazy:
    """For each element a row of zeros, with a 1 at its category. Floats are rounded towards 0, and have gradient 0.

    cats_int64s: The categories, one for each place along the new last axis.
    zeros: Whether an element of no category gives only zeros. Otherwise it is refused.
    """
    categories = np.array(cats_int64s, INT64)
    whole = Node("Cast", x, to=INT64)
    if x.dtype in FLOATS:  # Cast makes 0 of NaN, which is of no category.
        whole = Node("Where", Node("IsNaN", x), np.array(np.iinfo(INT64).min), whole)
    return Node("Equal", Node("Unsqueeze", whole if zeros else Node(_KNOWN, whole, categories), [-1]), categories)
