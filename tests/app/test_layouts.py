"""Bodies that repeat an earlier one's layout get the answers that they would have got anyway."""

import base64

import msgspec
import numpy as np
import pytest

CODECS = {"application/msgpack": msgspec.msgpack, "application/json": msgspec.json}


def tensor(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


def call(http, media_type, path, **message):
    body = CODECS[media_type].encode(message)
    return http.post(f"/v1/{path}", content=body, headers={"Content-Type": media_type, "Accept": "application/msgpack"})


def results(reply, dtype=np.float32):
    assert reply.status_code == 200, reply.text
    tensors = [x for group in msgspec.msgpack.decode(reply.content).values() for x in group]
    return [np.frombuffer(x["data"], dtype).reshape(x["shape"]) for x in tensors]


@pytest.mark.parametrize("media_type", CODECS)
@pytest.mark.parametrize("size", [1, 7, 20_000])
def test_new_values_attributes_and_shapes_of_the_same_length(http, media_type, size):
    rng = np.random.default_rng(size)
    for turn in range(60):
        x, dy = rng.standard_normal((2, size), np.float32)
        x = dy if turn % 7 == 0 else x
        alpha = (0.25, 0.75)[turn % 3 == 0]
        reply = call(
            http,
            media_type,
            "ops/LeakyRelu/gradient",
            output_grads=[tensor(dy)],
            inputs=[tensor(x)],
            attrs={"alpha": alpha},
        )
        np.testing.assert_array_equal(results(reply), [np.where(x > 0, x, alpha * x), np.where(x > 0, dy, alpha * dy)])
        shape = np.array([1, -1] if turn % 5 else [-1, 1])
        reply = call(http, media_type, "ops/Reshape", inputs=[tensor(x), tensor(shape)])
        np.testing.assert_array_equal(results(reply)[0], x.reshape(shape), strict=True)


@pytest.mark.parametrize("media_type", CODECS)
def test_data_that_also_spells_part_of_the_envelope(http, media_type):
    for data in [b"uint8!", base64.b64decode("shape+++")] * 4 + [b"shape\x91"] * 4 + [b"abcdef"] * 4 + [b"ghijkl"]:
        x = np.frombuffer(data, np.uint8)
        assert results(call(http, media_type, "ops/Identity", inputs=[tensor(x)]), np.uint8)[0].tobytes() == data


@pytest.mark.parametrize("media_type", CODECS)
def test_an_input_whose_bytes_also_stand_inside_another(http, media_type):
    for turn, (a, b) in enumerate(np.random.default_rng(0).standard_normal((8, 2, 9, 3), np.float32)):
        b = (a if turn < 4 else b)[2]
        reply = call(http, media_type, "ops/Sub", inputs=[tensor(b), tensor(a)])
        np.testing.assert_array_equal(results(reply)[0], b - a)


@pytest.mark.parametrize("media_type", CODECS)
def test_a_small_graph_with_a_long_tensor(http, media_type):
    for turn, x in enumerate(np.random.default_rng(0).standard_normal((12, 20_000), np.float32)):
        op, expected = ("Abs", abs(x)) if turn % 5 else ("Neg", -x)
        nodes = [{"op": op, "inputs": ["x"], "outputs": ["y"]}]
        reply = call(http, media_type, "graph", nodes=nodes, outputs=["y"], inputs={"x": tensor(x)})
        np.testing.assert_array_equal(results(reply), [expected])


def test_bad_data_in_a_known_layout(http):
    for divisor in (3, 5, 6, 9, 0):
        inputs = [tensor(np.array([90], np.int32)), tensor(np.array([divisor], np.int32))]
        reply = call(http, "application/json", "ops/Div", inputs=inputs)
    assert (reply.status_code, reply.json()["loc"]) == (422, ["inputs", 1])
    for text in ("AACAPw==", "AAAAQA==", "AABAQA==", "AACAQA==", "AAC!QA=="):
        reply = http.post("/v1/ops/Neg", json={"inputs": [{"dtype": "float32", "shape": [1], "data": text}]})
    assert (reply.json()["code"], reply.json()["loc"]) == ("invalid_base64", ["inputs", 0, "data"])


def test_a_repeated_layout_with_other_headers_gets_the_reply_that_they_ask_for(http):
    for x in np.random.default_rng(0).standard_normal((6, 3), np.float32):
        body = msgspec.json.encode({"inputs": [tensor(x)]})
        as_text = http.post("/v1/ops/Neg", content=body).json()["outputs"][0]["data"]
        assert base64.b64decode(as_text) == (-x).tobytes()
        packed = http.post("/v1/ops/Neg", content=body, headers={"Accept": "application/msgpack"})
        np.testing.assert_array_equal(results(packed), [-x])


def test_v2_calls_that_differ_only_in_a_parameter_or_an_id(http):
    for turn, x in enumerate(np.random.default_rng(0).standard_normal((12, 3))):
        alpha, named = (0.25, 0.75)[turn % 2], {"id": f"{turn:02}"} if turn % 3 else {}
        inputs = [{"name": "X", "datatype": "FP64", "shape": [3], "data": x.tolist()}]
        body = {"inputs": inputs, "parameters": {"alpha": alpha}, **named}
        reply = http.post("/v2/models/LeakyRelu/infer", json=body).json()
        assert (reply.get("id"), reply["outputs"][0]["data"]) == (
            named.get("id"),
            np.where(x > 0, x, alpha * x).tolist(),
        )


@pytest.mark.parametrize("text", ["1234", "Infinity"])
def test_base64_that_reads_as_a_number_is_answered_alike_before_and_after_learning(http, text):
    for data in [text, *["A" * len(text)] * 4, text]:
        given = {"dtype": "int8", "shape": [len(text) // 4 * 3], "data": data}
        assert http.post("/v1/ops/Identity", json={"inputs": [given]}).json()["outputs"][0]["data"] == data


def test_a_repeated_body_of_many_tensors(http):
    for parts in np.random.default_rng(0).random((4, 500, 100)):
        reply = call(http, "application/json", "ops/Concat", inputs=[*map(tensor, parts)], attrs={"axis": 0})
        np.testing.assert_array_equal(results(reply, np.float64)[0], parts.ravel())


def test_number_lists_of_changing_lengths_in_any_order(http):
    rng = np.random.default_rng(0)
    for turn in range(20):
        a, b = rng.standard_normal((2, 2, 3)).round(turn % 7)
        b = a if turn % 6 == 0 else b
        given = {
            name: {"data": x.ravel().tolist(), "shape": [2, 3], "dtype": "float64"}
            for name, x in zip("BA", (b, a), strict=True)
        }
        assert http.post("/v1/ops/Sub", json={"inputs": given}).json()["outputs"][0]["data"] == (a - b).tolist()
        bare = http.post("/v1/ops/Sub", json={"inputs": [a[0].tolist(), given["B"]]})
        assert bare.json()["outputs"][0]["data"] == (a[0] - b).tolist()


def test_numbers_that_also_spell_the_shape_or_an_attribute(http):
    for data in [[2, 1]] * 4 + [[1, 2]] * 4 + [[1, 0]] * 4 + [[7, 8]] * 4 + [[0, 1]]:
        given = {"dtype": "float32", "shape": [2, 1], "data": data}
        reply = http.post("/v1/ops/Transpose", json={"attrs": {"perm": [1, 0]}, "inputs": [given]})
        assert reply.json()["outputs"][0]["data"] == [data]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[-0,2]", ["-Infinity", 0.5]),
        ("[ 4 ,\n1e0 ]", [0.25, 1]),
        ('[Infinity,"NaN"]', [0, "NaN"]),
        ("[[1],[2]]", "size_mismatch"),
        ("[1,true]", "invalid_value"),
        ("[1,1e39]", "invalid_value"),
        ("[1,null]", "invalid_value"),
        ("[1,2e]", "malformed_body"),
        ("[1,2", "malformed_body"),
        ("[1,2]]", "malformed_body"),
    ],
)
def test_odd_lists_in_a_known_layout(http, text, expected):
    for data in ["[1,3]", "[5,7.5]", "[2,4]", "[8,9]", text]:
        body = f'{{"inputs":[{{"dtype":"float32","shape":[2],"data":{data}}}]}}'
        reply = http.post("/v1/ops/Reciprocal", content=body).json()
    assert (reply.get("code") or reply["outputs"][0]["data"]) == expected


def test_a_stated_header_length_is_checked_in_a_known_layout(http):
    def body(number):
        return b'{"inputs":[{"name":"X","datatype":"FP32","shape":[2],"data":[%s,7]}]}' % number

    headers = {"inference-header-content-length": str(len(body(b"1.5")))}
    numbers = [b"1.5"] * 4 + [b"1", b"1.25"]
    replies = [http.post("/v2/models/Relu/infer", content=body(x), headers=headers) for x in numbers]
    assert [reply.status_code for reply in replies] == [200] * 4 + [400] * 2
