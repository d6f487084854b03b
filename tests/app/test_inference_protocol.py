"""/v2, through the real tritonclient."""

import gzip
import json

import httpx
import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.serving import serving

X = np.array([[0.5, -1.0, 2.0], [0.0, 0.25, -3.0]], np.float32)
WEIGHTS = np.arange(1, 7).reshape(3, 2) / 10


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connected:
        yield connected


def tensor(name, array, binary=True):
    return triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
        array, binary
    )


def test_health_and_server_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    # model_repository would promise load and unload.
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration", "parameters"]
    assert client.is_model_ready("Tanh")
    assert client.is_model_ready("dense.gradient", "1")
    assert not client.is_model_ready("dense", "2")
    assert not client.is_model_ready("Nothing")


def test_model_metadata_config_and_index(client):
    metadata = client.get_model_metadata("dense.gradient")
    assert [(x["name"], x["datatype"], x["shape"]) for x in metadata["inputs"]] == [
        ("x", "FP32", [-1, 3]),
        ("y_grad", "FP32", [-1, 2]),
    ]
    assert [y["name"] for y in metadata["outputs"]] == ["y", "x_grad"]
    config = client.get_model_config("dense", "1")
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 3], "optional": False}]
    assert [y["name"] for y in client.get_model_metadata("Gather.gradient")["outputs"]] == ["output", "data_grad"]
    names = {entry["name"] for entry in client.get_model_repository_index()}
    assert {"dense", "dense.gradient", "Tanh", "Tanh.gradient", "TanhGradient.gradient", "Greater"} <= names
    assert "Greater.gradient" not in names
    assert {"name": "dense", "version": "1", "state": "READY", "reason": ""} in client.get_model_repository_index()


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_infer(client, binary_in, binary_out, coding):
    result = client.infer(
        "dense",
        [tensor("x", X, binary_in)],
        model_version="1",
        outputs=[triton.InferRequestedOutput("y", binary_out)],
        request_id="call 7",
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
        priority=1,
        timeout=10**6,
    )
    np.testing.assert_allclose(result.as_numpy("y"), np.tanh(X @ WEIGHTS), rtol=1e-5)
    assert result.get_response()["id"] == "call 7"
    assert ("data" in result.get_output("y")) != binary_out


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int64, np.uint8, np.bool_])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (700_001,)])
def test_dtypes_and_shapes_round_trip(client, dtype, shape):
    array = (np.arange(np.prod(shape, dtype=int)) % 7).astype(dtype).reshape(shape)
    np.testing.assert_array_equal(
        client.infer("Identity", [tensor("input", array)]).as_numpy("output"), array, strict=True
    )


def test_non_finite_values_in_json(client):
    special = np.array([np.nan, np.inf, -np.inf], np.float32)
    result = client.infer("Neg", [tensor("X", special, False)], outputs=[triton.InferRequestedOutput("Y", False)])
    np.testing.assert_array_equal(result.as_numpy("Y"), -special)


def test_attributes_travel_as_parameters(client):
    result = client.infer("LeakyRelu", [tensor("X", X)], parameters={"alpha": 0.5})
    np.testing.assert_array_equal(result.as_numpy("Y"), np.where(X > 0, X, X / 2))
    result = client.infer("Transpose", [tensor("data", X)], parameters={"perm": "[1, 0]"})
    np.testing.assert_array_equal(result.as_numpy("transposed"), X.T)
    result = client.infer("Split", [tensor("input", X)], parameters={"num_outputs": 3, "axis": 1})
    np.testing.assert_array_equal(result.as_numpy("outputs_2"), X[:, 2:])


def test_naming_an_optional_output_asks_for_it(client):
    outputs = [triton.InferRequestedOutput("Indices")]
    result = client.infer("MaxPool", [tensor("X", X[None])], outputs=outputs, parameters={"kernel_shape": "[3]"})
    assert result.as_numpy("Indices").tolist() == [[[2], [4]]]
    assert result.as_numpy("Y") is None


def test_gradient_models(client):
    result = client.infer("Mul.gradient", [tensor("B", X[0]), tensor("A", X), tensor("C_grad", 2 * X, False)])
    np.testing.assert_array_equal(result.as_numpy("C"), X * X[0])
    np.testing.assert_array_equal(result.as_numpy("A_grad"), 2 * X * X[0])
    np.testing.assert_array_equal(result.as_numpy("B_grad"), (2 * X * X).sum(0))
    result = client.infer("dense.gradient", [tensor("x", X)], outputs=[triton.InferRequestedOutput("x_grad")])
    np.testing.assert_allclose(result.as_numpy("x_grad"), np.cosh(X @ WEIGHTS) ** -2 @ WEIGHTS.T, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "name", "options", "message"),
    [
        ("Tnah", "input", {}, "Did you mean 'Tanh'"),
        ("Tanh", "x", {}, "Its inputs are input"),
        ("LeakyRelu", "X", {"parameters": {"alpah": 1.0}}, "Did you mean 'alpha'"),
        ("Transpose", "data", {"parameters": {"perm": "1 0"}}, "JSON text"),
        ("Tanh", "input", {"outputs": [triton.InferRequestedOutput("Y")]}, "The outputs are 'output'"),
        ("Tanh", "input", {"outputs": [triton.InferRequestedOutput("output", class_count=2)]}, "classification"),
        ("dense", "x", {"parameters": {"alpha": 1.0}}, "no parameter 'alpha'"),
        ("dense", "x", {"model_version": "3"}, "has version 1"),
        ("ArgMax.gradient", "data", {}, "ArgMax has no gradient"),
    ],
)
def test_errors_reach_the_client(client, model, name, options, message):
    with pytest.raises(InferenceServerException, match=message):
        client.infer(model, [tensor(name, X)], **options)


@pytest.mark.parametrize(("tail", "claimed"), [(7, None), (9, None), (8, "9999"), (8, "-1"), (8, "x")])
def test_lengths_that_do_not_add_up(http, tail, claimed):
    given = {"name": "input", "shape": [2], "datatype": "FP32", "parameters": {"binary_data_size": 8}}
    head = json.dumps({"inputs": [given]}).encode()
    headers = {"Inference-Header-Content-Length": claimed or str(len(head))}
    reply = http.post("/v2/models/Tanh/infer", content=head + bytes(tail), headers=headers)
    assert (reply.status_code, list(reply.json())) == (400, ["error"])


def test_a_body_is_limited_by_its_inflated_size():
    with serving(max_body="1MiB") as server:
        bomb = gzip.compress(b" " * (2 << 20))
        reply = httpx.post(f"{server.url}/v2/models/Tanh/infer", content=bomb, headers={"Content-Encoding": "gzip"})
    assert reply.status_code == 413
    assert "inflated" in reply.json()["error"]


def test_a_loaded_model_wins_a_clash(models_folder, tmp_path):
    (tmp_path / "Tanh.onnx").write_bytes((models_folder / "dense.onnx").read_bytes())
    with serving(models=tmp_path) as server, triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.infer("Tanh", [tensor("x", X)]).as_numpy("y").shape == (2, 2)


@pytest.mark.parametrize(("model", "name"), [("Relu", "X"), ("dense", "x")])
def test_mlservers_hint_is_no_attribute(client, model, name):
    assert client.infer(model, [tensor(name, X)], parameters={"content_type": "np"}).get_response()["outputs"]


@pytest.mark.parametrize("headers", [None, {"x-request-id": "7"}])
@pytest.mark.parametrize(("model", "name", "output"), [("Neg", "X", "Y"), ("dense", "x", "y")])
def test_a_request_as_mlserver_writes_it(http, model, name, output, headers):
    hints = {"content_type": "np", "headers": headers}
    given = {"name": name, "shape": [1, 3], "datatype": "FP32", "parameters": hints, "data": [None, 0.0, 2.0]}
    request = {"id": None, "parameters": hints, "inputs": [given], "outputs": [{"name": output, "parameters": hints}]}
    (result,) = http.post(f"/v2/models/{model}/infer", json=request).json()["outputs"]
    np.testing.assert_array_equal(np.array(result["data"], float), [np.nan, 0, -2] if model == "Neg" else [np.nan] * 2)


def test_null_is_no_integer(http):
    given = {"name": "X", "shape": [2], "datatype": "INT32", "data": [1, None]}
    reply = http.post("/v2/models/Neg/infer", json={"inputs": [given]})
    assert reply.status_code == 422
    assert "is null, not a number" in reply.json()["error"]


@pytest.mark.parametrize(
    ("inputs", "parameters", "place"),
    [
        ([tensor("X", X)], {"alpha": "half"}, "parameters.alpha"),
        ([tensor("X", X), tensor("Y_grad", X[0])], None, "inputs.Y_grad"),
        ([tensor("X", np.array([b"text"], object))], None, "inputs.X.datatype"),
    ],
)
def test_an_error_names_its_place_in_the_protocols_words(client, inputs, parameters, place):
    with pytest.raises(InferenceServerException, match=rf"\(at {place}\)"):
        client.infer("LeakyRelu.gradient", inputs, parameters=parameters)
