"""Every form of a tensor, read and written."""

import base64
import json
import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.dtypes import BFLOAT16, BY_NAME, FLOAT64, FLOATS, cast
from opserve.numbers import WireError
from opserve.packing import pack_json, pack_msgpack
from opserve.wire import describe_tensor, read_tensor

SIX = struct.pack("<6f", 1, 2, 3, 4, 5, 6)
TEXT = base64.b64encode(SIX).decode()


@pytest.mark.parametrize(
    "fields",
    [
        {"data": TEXT},
        {"data": f"{TEXT[:12]}\r\n{TEXT[12:]}\n"},
        {"data": SIX},
        {"data": [1, 2, 3, 4, 5, 6.0]},
        {"data": [[1, 2, 3], [4, 5, 6]]},
        {"data": [[1, 2, 3], [4, 5, 6]], "shape": None},
        {"data": TEXT, "shape": [2.0, 3], "dtype": "FP32", "name": "Y"},
        {"data": TEXT, "dtype": "Float32"},
    ],
)
def test_forms_of_one_tensor(fields):
    array = read_tensor({"dtype": "float32", "shape": [2, 3]} | fields)
    np.testing.assert_array_equal(array, np.array([[1, 2, 3], [4, 5, 6]], np.float32), strict=True)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ({"dtype": "int64", "data": [2**63 - 1, "-9223372036854775808", 1.0, 1e18]}, [2**63 - 1, -(2**63), 1, 10**18]),
        ({"dtype": "uint64", "data": "18446744073709551615"}, 2**64 - 1),
        ({"dtype": "uint8", "shape": [3], "data": "1234"}, [0xD7, 0x6D, 0xF8]),
        ({"dtype": "bool", "data": [True, 0, 1.0]}, [True, False, True]),
        ({"dtype": "float32", "shape": [], "data": "-Infinity"}, -np.inf),
        ({"dtype": "float32", "shape": [], "data": [0.96]}, struct.unpack("f", struct.pack("f", 0.96))[0]),
        ({"dtype": "float32", "shape": [2, 0, 3], "data": [[], []]}, [[], []]),
        ({"dtype": "float32", "shape": [2, 0], "data": ""}, [[], []]),
        # Just above halfway between 1 and 1 + 2^-7. Rounding to float32 first would land on the tie, and go down.
        ({"dtype": "bfloat16", "data": 1 + 2**-8 + 2**-40}, 1 + 2**-7),
    ],
)
def test_values(tensor, expected):
    assert read_tensor(tensor).tolist() == expected


@pytest.mark.parametrize(
    ("fields", "place", "cause"),
    [
        ({"dtype": "float"}, "dtype", "float32 or float64"),
        ({"dtype": "int"}, "dtype", "int32 or int64"),
        ({"dtype": "complex64"}, "dtype", "The dtypes are"),
        ({"dtype": 1}, "dtype", "a name"),
        ({"shape": [-1]}, "shape", "negative"),
        ({"shape": [1.5]}, "shape", "whole numbers"),
        ({"shape": [True]}, "shape", "whole numbers"),
        ({"shape": [2**62, 2**62, 0]}, "shape", "too large"),
        ({"shape": [1] * 33}, "shape", "rank"),
        ({"shape": [2]}, "data", "holds 2 elements, but the data has 1"),
        ({"shape": [2, 1], "data": [[1, 2]]}, "data", r"nested as \[1, 2\]"),
        ({"shape": [5], "data": TEXT}, "data", "takes 20 bytes, but the data has 24"),
        ({"shape": [6], "data": TEXT[:8] + " " + TEXT[8:]}, "data", "not base64"),
        ({"shape": [6], "data": TEXT[:8] + "é" + TEXT[9:]}, "data", "not base64"),
        ({"shape": [2], "data": "AACAPw==AACAPw=="}, "data", "not base64"),
        ({"data": TEXT}, "shape", "needs a shape"),
        ({"data": None}, "data", "no data"),
        ({"data": [1, None]}, "data", "Element 1 .* null"),
        ({"data": [0.5] * 99 + [True]}, "data", "Element 99 .* true or false"),
        ({"data": [0.5] * 99 + [10**400]}, "data", "Element 99 .* too large"),
        ({"data": [0.5] * 99 + [[0.5]]}, "data", "ragged"),
        ({"data": [[1], [2, 3]]}, "data", "ragged"),
        ({"data": [[1], 2]}, "data", "ragged"),
        ({"data": ["1.5"]}, "data", "is text"),
        ({"data": [True]}, "data", "true or false"),
        ({"data": [1e39]}, "data", "too large for float32"),
        ({"data": [10**400]}, "data", "too large for float32"),
        ({"data": [65520], "dtype": "float16"}, "data", "too large for float16"),
        ({"data": [1.5], "dtype": "int32"}, "data", "not a whole number"),
        ({"data": ["NaN"], "dtype": "int32"}, "data", "not a whole number"),
        ({"data": [float("inf")], "dtype": "int32"}, "data", "not a whole number"),
        ({"data": [300], "dtype": "uint8"}, "data", "0 to 255"),
        ({"data": [2], "dtype": "bool"}, "data", "0 to 1"),
        ({"data": b"\x02", "shape": [1], "dtype": "bool"}, "data", "0 or 1"),
        ({"data": [9007199254740993.0], "dtype": "int64"}, "data", "decimal text"),
        ({"shapes": [1]}, "shapes", "no field"),
    ],
)
def test_refusals(fields, place, cause):
    with pytest.raises(WireError, match=cause) as caught:
        read_tensor({"dtype": "float32", "data": [1]} | fields, ("inputs", 0))
    assert caught.value.loc == ("inputs", 0, place)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from(list(BY_NAME.values())),
    st.sampled_from([(), (0,), (2, 0, 3), (5,), (3, 40), (150, 120)]),
    st.sampled_from([(pack_json, json.loads), (pack_msgpack, msgspec.msgpack.decode)]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_bits_round_trip(dtype, shape, codec, as_lists, finite, seed):
    raw = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    array = raw.view(dtype).reshape(shape).T
    if dtype in FLOATS:
        with np.errstate(invalid="ignore"):
            wide = array.astype(FLOAT64)
        # Text has one NaN, so only that one can come back bit for bit.
        array = np.where(np.isfinite(wide), wide, -0.0 if finite else np.where(np.isnan(wide), np.nan, wide)).astype(
            dtype
        )
    pack, load = codec
    back = read_tensor(load(b"".join(pack(describe_tensor(array), as_lists))))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_bfloat16_is_the_nearest_value():
    values = np.random.default_rng(0).standard_normal(500)
    ties = (values.astype(BFLOAT16).view(np.uint16).astype(np.uint32) << 16 | 0x8000).view(np.float32).astype(float)
    for near in (values, ties * (1 + 1e-12), ties * (1 - 1e-12)):
        rounded = cast(near, BFLOAT16)
        for neighbour in (rounded.view(np.uint16) + 1, rounded.view(np.uint16) - 1):
            assert (abs(rounded.astype(float) - near) <= abs(neighbour.view(BFLOAT16).astype(float) - near)).all()
