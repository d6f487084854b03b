"""Real networks against the frameworks that made them. These need PyTorch and a download: `make test-models`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from ops.inprocess import Function
from ops.onnx.loading import load_model
from opserve import Client
from tests.ops.graph.building import by_onnxruntime
from tests.serving import serving

pytestmark = pytest.mark.models


@pytest.fixture(autouse=True)
def one_thread():
    """Two pools of spinning threads, BLAS's and PyTorch's, slow each other many times over on a small machine."""
    from bench.inprocess import threads

    with threads(1):
        yield


def assert_close(actual, expected, tolerance=2e-5):
    """To float32 rounding, as a share of the largest element."""
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(), strict=True)


@pytest.fixture(scope="module")
def published_minilm():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def sentences(batch, tokens):
    ids = np.random.default_rng(tokens).integers(1000, 30_000, (batch, tokens))
    mask = np.arange(tokens) < np.linspace(tokens, tokens // 2, batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def test_published_minilm_agrees_with_onnxruntime(published_minilm):
    function, proto = Function(load_model(published_minilm)), onnx.load(published_minilm)
    for inputs in (sentences(1, 1), sentences(1, 16), sentences(3, 200)):
        assert_close(function.run(inputs)["last_hidden_state"], by_onnxruntime(proto, inputs)[0])


def test_published_minilm_has_gradients_of_its_embeddings(published_minilm):
    function, inputs = Function(load_model(published_minilm, expose_internals=True)), sentences(1, 16)
    table, rows = "embeddings.word_embeddings.weight", "/embeddings/word_embeddings/Gather_output_0"
    seed = np.random.default_rng(0).standard_normal((1, 16, 384), np.float32)
    gradients = function.gradient(inputs, {"last_hidden_state": seed}, [table, rows]).gradients
    expected = np.zeros_like(gradients[table])
    np.add.at(expected, inputs["input_ids"], gradients[rows])
    assert np.abs(gradients[rows]).sum(axis=2).min() > 0
    assert_close(gradients[table], expected)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, None), (True, None), (True, 23)])
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_an_exported_network_agrees_with_autograd(name, dynamo, opset, tmp_path):
    import torch

    from bench import networks
    from tests.models.kinks import SameSides, kinked_values

    network = networks.resnet18() if name == "resnet18" else networks.minilm(layers=2)
    path = networks.export(network, tmp_path / "model.onnx", dynamo, opset)
    function, exposed = Function(load_model(path)), load_model(path, expose_internals=True)
    exposed.outputs = kinked_values(exposed)
    # Autograd runs in float64, so that its own rounding does not count against us.
    network.module.double()
    inputs = network.inputs(3) if name == "resnet18" else network.inputs(3, 70)
    if "attention_mask" in inputs:
        inputs["attention_mask"][1, 40:] = 0
    arrays = {key: tensor.numpy() for key, tensor in inputs.items()}
    output = function.run(arrays)[network.output]
    seed = np.random.default_rng(0).standard_normal(output.shape, np.float32)
    result = function.gradient(arrays, {network.output: seed})
    wide = {key: tensor.double() if tensor.is_floating_point() else tensor for key, tensor in inputs.items()}
    with SameSides(Function(exposed).run(arrays).values()):
        value, gradient = networks.value_and_gradient(network, wide, torch.from_numpy(seed).double())
    assert_close(output, value.float().numpy())
    assert_close(result.outputs[network.output], value.float().numpy())
    assert_close(*result.gradients.values(), gradient.float().numpy())


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["mobilenet", "convnext", "unet"])
def test_other_image_networks_agree_with_autograd(name, dynamo, tmp_path):
    import torch

    from bench import networks

    network = getattr(networks, name)()
    function = Function(load_model(networks.export(network, tmp_path / "model.onnx", dynamo)))
    image = network.inputs(3)["image"]
    seed = torch.randn(network.module(image).shape, generator=torch.Generator().manual_seed(0))
    result = function.gradient([image.numpy()], {0: seed.numpy()})
    network.module.double()
    value, gradient = networks.value_and_gradient(network, {"image": image.double()}, seed.double())
    assert_close(result.outputs[network.output], value.float().numpy())
    # Rounding flips a few kinks, so single elements may differ.
    assert np.linalg.norm(result.gradients["image"] - gradient.numpy()) <= 1e-2 * np.linalg.norm(gradient.numpy())


def test_saliency_in_a_flat_border_agrees_with_autograd(tmp_path):
    import torch

    from bench import networks

    network = networks.resnet18()
    function = Function(load_model(networks.export(network, tmp_path / "model.onnx")))
    image = torch.nn.functional.pad(network.inputs(1, 128)["image"], [48] * 4, value=0.7)
    seed = torch.eye(1000)[:1]
    saliency = function.gradient([image.numpy()], {0: seed.numpy()}).gradients["image"]
    _, expected = networks.value_and_gradient(network, {"image": image}, seed)
    border = (..., slice(0, 40), slice(None))
    # One Relu that rounding flips makes about 1%. Ties broken at random make 40%.
    assert np.linalg.norm((saliency - expected.numpy())[border]) <= 5e-2 * np.linalg.norm(expected.numpy()[border])


def test_the_gradient_of_resnet50_at_batch_8_fits_a_default_replica(tmp_path):
    import torch

    from bench import networks

    network = networks.resnet50()
    networks.export(network, tmp_path / "resnet50.onnx")
    inputs = network.inputs(8)
    with serving(models=tmp_path, memory="2GiB", workers=0) as server, Client(server.url) as client:
        result = client.model("resnet50").gradient(inputs["image"].numpy())
    value, gradient = networks.value_and_gradient(network, inputs, torch.ones(result.outputs["logits"].shape))
    assert_close(result.outputs["logits"], value.numpy())
    # Rounding flips a few of Relu's kinks, so single elements may differ.
    assert np.linalg.norm(result.gradients["image"] - gradient.numpy()) <= 1e-2 * np.linalg.norm(gradient.numpy())
