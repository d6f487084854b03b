"""Two published speech synthesizers against onnxruntime. Their lengths come from their own predictions."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.signal import spectrogram

from ops.graph.wanted import Wanted
from ops.inprocess import Function
from ops.onnx.loading import load_model
from tests.ops.graph.building import by_onnxruntime, loaded

pytestmark = pytest.mark.models


def downloaded(repository, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(), strict=True)


@pytest.fixture(scope="module")
def piper():
    return onnx.load(downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))


def phonemes(count, noise):
    ids = np.random.default_rng(count).integers(14, 60, (1, count))
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.float32([noise, 1, noise])}


def test_piper_without_its_noise_agrees_with_onnxruntime(piper):
    function = loaded(piper)
    for inputs in (phonemes(5, noise=0), phonemes(21, noise=0)):
        assert_close(function.run(inputs)["output"], by_onnxruntime(piper, inputs)[0], 1e-3)


def test_piper_speaks_anew_unless_seeded_and_has_a_gradient_for_that_draw(piper):
    fresh, inputs = loaded(piper), phonemes(9, noise=0.7)
    assert not np.array_equal(fresh.run(inputs)["output"], fresh.run(inputs)["output"])
    seeded, step = Function(fresh.graph, seed=1), np.float32([1e-4, 0, 0])
    sound = seeded.run(inputs)["output"]
    result = seeded.gradient(inputs, {"output": sound}, ["scales"], tangents={"scales": step})
    assert_close(result.outputs["output"], sound, 1e-3)
    after, before = (seeded.run(inputs | {"scales": inputs["scales"] + side * step})["output"] for side in (1, -1))
    change = result.tangents["output"]
    assert np.linalg.norm((after - before) / 2 - change) < 0.1 * np.linalg.norm(change)
    assert result.gradients["scales"] @ step == pytest.approx((change * sound).sum(), rel=1e-2)


def test_kokoro_agrees_with_onnxruntime_but_for_the_phases_of_rounding_errors():
    """It takes the phase of every bin of a spectrum, even of those that hold only noise.

    So onnxruntime's own sound changes with its level of optimization. Ours is held to the same spectrum and loudness,
    and to the same sound once it is given onnxruntime's spectrum.
    """
    path = downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    proto, spectrum = onnx.load(path), "/decoder/decoder/generator/STFT_output_0"
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(spectrum))
    inputs = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": (0.1 * np.random.default_rng(0).standard_normal((1, 256))).astype(np.float32),
        "speed": np.float32([1]),
    }
    expected_sound, expected_spectrum = by_onnxruntime(proto, inputs)
    graph = load_model(Path(path), expose_internals=True)
    own = Function(graph).answer(Wanted(outputs=("waveform", spectrum)), inputs).outputs
    assert_close(own[spectrum], expected_spectrum, 1e-2)
    levels = [np.log(spectrogram(x[0], nperseg=512)[2]).ravel() for x in (own["waveform"], expected_sound)]
    assert np.corrcoef(*levels)[0, 1] > 0.95
    # onnxruntime gives the phase −π, and not π, where an imaginary part is exactly 0.
    theirs = np.where(expected_spectrum == 0, np.float32(-1e-30), expected_spectrum)
    assert_close(Function(graph).run(inputs | {spectrum: theirs})["waveform"], expected_sound, 1e-3)
