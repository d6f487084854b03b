"""Media types, and bodies that are large, odd or broken."""

import base64
import codecs
import gzip
import json
import socket

import msgspec
import numpy as np
import pytest

MSGPACK = {"Content-Type": "application/msgpack"}
GZIP = {"Content-Encoding": "gzip"}
BODY = b'{"inputs": [[-1, 2]]}'


def values(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize(
    "media_type",
    [
        None,
        "application/json",
        "Application/JSON; charset=utf-8",
        "text/plain;charset=UTF-8",
        "application/x-www-form-urlencoded",
    ],
)
def test_what_counts_as_json(http, media_type, mark):
    headers = {"Content-Type": media_type} if media_type else {}
    assert values(http.post("/v1/ops/Relu", content=mark + BODY, headers=headers)) == [0, 2]


@pytest.mark.parametrize("media_type", ["application/msgpack", "application/x-msgpack", "application/vnd.msgpack"])
def test_msgpack_is_answered_in_msgpack(http, media_type):
    reply = http.post(
        "/v1/ops/Relu", content=msgspec.msgpack.encode(json.loads(BODY)), headers={"Content-Type": media_type}
    )
    assert reply.headers["content-type"] == "application/msgpack"
    assert msgspec.msgpack.decode(reply.content)["outputs"][0]["data"] == np.array([0.0, 2.0]).tobytes()


@pytest.mark.parametrize(
    ("sent", "accept", "expected"),
    [
        ("json", "application/msgpack", "msgpack"),
        ("json", "application/json;q=0.5, application/x-msgpack", "msgpack"),
        ("json", "application/msgpack;q=0", "json"),
        ("json", "text/html", "json"),
        ("msgpack", "application/json", "json"),
        ("msgpack", "application/json, application/msgpack", "msgpack"),
    ],
)
def test_accept(http, sent, accept, expected):
    body = BODY if sent == "json" else msgspec.msgpack.encode(json.loads(BODY))
    reply = http.post("/v1/ops/Relu", content=body, headers={"Content-Type": f"application/{sent}", "Accept": accept})
    assert reply.headers["content-type"] == f"application/{expected}"


def test_the_reply_follows_the_inputs_unless_told(http):
    text = base64.b64encode(np.array([2.0]).tobytes()).decode()
    as_bytes = {"dtype": "float64", "shape": [1], "data": text}
    assert values(http.post("/v1/ops/Mul", json={"inputs": [as_bytes, [1]]})) == text
    assert values(http.post("/v1/ops/Relu", json={"inputs": [as_bytes], "encoding": "list"})) == [2]
    assert values(http.post("/v1/ops/Relu", json={"inputs": [[2]], "encoding": "base64"})) == text


def test_tokens_that_json_parsers_disagree_on(http):
    body = b'{"inputs": {"NaN -0 ": [NaN, Infinity, -Infinity, -0, -0.0, 1e-0, -0.5]},'
    body += b'"nodes": [], "outputs": ["NaN -0 "]}'
    assert (
        repr(values(http.post("/v1/graph", content=body))) == "['NaN', 'Infinity', '-Infinity', -0.0, -0.0, 1.0, -0.5]"
    )


@pytest.mark.parametrize("size", [5_000, 70_001, 1_500_003])
@pytest.mark.parametrize(
    "form", ["msgpack", "chunked", "gzip", "base64", "wrapped", "escaped", "numbers", "packed numbers"]
)
def test_large_bodies(http, form, size):
    a, b = np.random.default_rng(size).standard_normal((2, size), np.float32)
    write = {
        "base64": lambda x: base64.b64encode(x).decode(),
        "escaped": lambda x: base64.b64encode(x).decode(),
        "wrapped": lambda x: base64.encodebytes(x.tobytes()).decode(),
    }.get(form, lambda x: x.tolist() if "numbers" in form and x is a else x.tobytes())
    inputs = [{"data": write(x), "shape": [size], "dtype": "float32"} for x in (a, b)]
    headers = {"Accept": "application/msgpack"}
    if form in ("base64", "wrapped", "escaped", "numbers"):
        body = msgspec.json.encode({"inputs": inputs})
        body = body.replace(b"/", rb"\/") if form == "escaped" else body
    else:
        body, headers = msgspec.msgpack.encode({"inputs": inputs}), headers | MSGPACK
    if form == "gzip":
        body, headers = gzip.compress(body, 0), headers | {"Content-Encoding": "gzip"}
    reply = http.post(
        "/v1/ops/Add", content=iter([body[:99], body[99:]]) if form == "chunked" else body, headers=headers
    )
    assert msgspec.msgpack.decode(reply.content)["outputs"][0]["data"] == (a + b).tobytes()


@pytest.mark.parametrize("size", [3 << 19, (3 << 19) + 1, 2_000_003])
def test_a_long_reply_in_base64(http, size):
    data = base64.b64encode(np.random.default_rng(size).bytes(size)).decode()
    assert (
        values(http.post("/v1/ops/Identity", json={"inputs": [{"dtype": "uint8", "shape": [size], "data": data}]}))
        == data
    )


@pytest.mark.parametrize("encode", [msgspec.json.encode, msgspec.msgpack.encode])
def test_large_tensor_attributes_are_told_apart(http, encode):
    for number in (1, 2):
        value = {"dtype": "uint8", "shape": [600_000], "data": bytes([number]) * 600_000}
        headers = {"Accept": "application/msgpack"} | (MSGPACK if encode is msgspec.msgpack.encode else {})
        reply = http.post("/v1/ops/Constant", content=encode({"attrs": {"value": value}}), headers=headers)
        assert msgspec.msgpack.decode(reply.content)["outputs"][0]["data"] == value["data"]


def test_long_base64_is_decoded_after_the_limits_are_checked(http):
    def refusal(*shapes):
        inputs = [{"dtype": "uint8", "shape": shape, "data": "!" * 4_000_000} for shape in shapes]
        problem = http.post("/v1/ops/Add", json={"inputs": inputs}).json()
        return problem["code"], problem.get("loc")

    assert refusal([3_000_000, 1], [3_000_000]) == ("memory_limit", None)
    assert refusal([3_000_000], [3_000_000]) == ("invalid_base64", ["inputs", 0, "data"])


def test_long_base64_that_decides_a_shape(http):
    sizes = {"dtype": "int64", "shape": [3000], "data": base64.b64encode(np.ones(3000, np.int64)).decode()}
    reply = http.post("/v1/ops/Split", json={"inputs": [list(range(3000)), sizes], "encoding": "list"})
    assert [part["data"] for part in reply.json()["outputs"]] == [[number] for number in range(3000)]


LARGE = msgspec.msgpack.encode({"inputs": [{"dtype": "uint8", "shape": [10**6], "data": bytes(10**6)}]})
BROKEN = {
    "empty": (b"", {}, 400, "empty"),
    "cut off": (BODY[:-3], {}, 400, "truncated"),
    "trailing": (BODY + b"x", {}, 400, "trailing"),
    "a comment": (b'{\n "inputs": [1]\n // one\n}', {}, 400, "(line 3, byte 18)"),
    "a comment after NaN": (b'{\n "inputs": [NaN]\n // one\n}', {}, 400, "(line 3)"),
    "many unknown fields": (json.dumps(dict.fromkeys(range(2000))).encode(), {}, 422, "unknown fields"),
    "not UTF-8": (b'{"inputs": ["\xff"]}', {}, 400, "UTF-8"),
    "UTF-16": (BODY.decode().encode("utf-16"), {}, 400, "UTF-16"),
    "unlabelled msgpack": (LARGE, {}, 400, "Content-Type: application/msgpack"),
    "half a surrogate": (rb'{"inputs": {"\ud800 is half": 1}}', {}, 400, "JSON"),
    "endless": (b"[" * 100_000, {}, 400, "nested"),
    "deep": (b'{"inputs": [' + b"[" * 50 + b"]" * 50 + b"]}", {}, 413, "rank"),
    "huge number": (b'{"inputs": [[1e999]]}', {}, 422, "too large"),
    "not an object": (b"[1]", {}, 422, "object"),
    "many items": (b'{"inputs": [[' + b"1," * 5_000_001 + b"1]]}", {}, 413, "OPSERVE_MAX_ITEMS"),
    "msgpack cut off": (LARGE[:50], MSGPACK, 400, "truncated"),
    "large msgpack cut off": (LARGE[:-1], MSGPACK, 400, "truncated"),
    "endless msgpack": (b"\x91" * 100_000, MSGPACK, 400, "nested"),
    "boastful msgpack": (b"\xdd\xff\xff\xff\xff" * 500, MSGPACK, 400, "msgpack"),
    "many empty lists": (b"\xdd" + (5 << 20).to_bytes(4) + b"\x90" * (5 << 20), MSGPACK, 413, "OPSERVE_MAX_ITEMS"),
    "extension": (b"\x81\xa6inputs\x91\xd4\x05\x00", MSGPACK, 422, "not a number"),
    "number as key": (b"\x81\x01\x01", MSGPACK, 422, "string"),
    "list as key": (b"\x81\xa6inputs\x81\x90\x01", MSGPACK, 422, "by name"),
    "XML": (BODY, {"Content-Type": "text/xml"}, 415, "text/xml"),
    "brotli": (BODY, {"Content-Encoding": "br"}, 415, "gzip"),
    "bad gzip": (gzip.compress(BODY)[:-4], GZIP, 400, "cut off"),
    "empty gzip": (b"", GZIP, 400, "cut off"),
    "second member cut off": (gzip.compress(BODY) + gzip.compress(b" ")[:-4], GZIP, 400, "cut off"),
    "bytes after gzip": (gzip.compress(BODY) + b"more", GZIP, 400, "after its end"),
    "endless members": (gzip.compress(b"") * 70_000, GZIP, 413, "members"),
}


@pytest.mark.parametrize("size", [7, 16_384 - 23, 40_000])
def test_gzip_of_several_members(http, size):
    """A stored member is 23 bytes longer than its data, so one size ends each where a step of reading ends."""
    numbers = list(range(20_000))
    text = json.dumps({"inputs": [numbers]}).encode()
    members = [gzip.compress(text[start : start + size], 0) for start in range(0, len(text), size)]
    assert values(http.post("/v1/ops/Relu", content=b"".join(members) + gzip.compress(b""), headers=GZIP)) == numbers


@pytest.mark.parametrize("name", BROKEN)
def test_broken_bodies(http, name):
    body, headers, status, cause = BROKEN[name]
    reply = http.post("/v1/ops/Relu", content=body, headers=headers)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    assert cause in reply.json()["detail"]


@pytest.mark.parametrize("framing", [b"Content-Length: 900000\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nfffff\r\n"])
def test_hanging_up_leaves_no_traceback(http, server, framing):
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(b"POST /v1/ops/Relu HTTP/1.1\r\nHost: localhost\r\n" + framing + bytes(200_000))
    assert values(http.post("/v1/ops/Relu", content=BODY)) == [0, 2]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("offset", range(-3, 3))
def test_minus_zero_keeps_its_sign_anywhere_in_a_long_body(http, offset):
    body = b'{"inputs": [[-0.5, 1e-05,'.ljust((1 << 18) + offset) + b"-0]]}"
    data = http.post("/v1/ops/Identity", content=body).json()["outputs"][0]["data"]
    assert list(map(repr, data)) == ["-0.5", "1e-05", "-0.0"]
