import json
import re
import shutil
import subprocess

import mpmath
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from opserve.wire import read_tensor
from tests.command import python
from tests.serving import ROOT, environment, serving

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    assert python(EXAMPLES / "make_models.py", folder).stderr == ""
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with serving(models=folder, api_key="key", expose_internals=True) as server:
        yield server.url


def output_of(*command, cwd=None):
    finished = subprocess.run(command, cwd=cwd, env=environment(api_key="key"), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_curl(url):
    replies = map(json.loads, output_of("sh", EXAMPLES / "curl.sh", url).splitlines())
    values = [[read_tensor(tensor).tolist() for part in reply.values() for tensor in part] for reply in replies]
    assert values == [[[-1, 0, 3]], [[3, 8], [3, 40]], [[0, 2]], [[0, 12], [0, 7]]]


def test_node(url, tmp_path):
    shutil.copytree(EXAMPLES / "node", tmp_path, dirs_exist_ok=True)
    output_of("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline", cwd=tmp_path)
    y = np.tanh([-1, 0, 0.5, 2])
    for script in ("base64.js", "msgpack.js"):
        printed = json.loads(output_of("node", script, url, cwd=tmp_path))
        assert_allclose([printed["y"], printed["dx"]], [y, 1 - y**2], 1e-5)


def test_the_saliency_map_lights_the_stripes_of_its_class(url, tmp_path):
    assert python(EXAMPLES / "saliency.py", "--url", url, cwd=tmp_path, api_key="key").stdout.startswith("Class 0")
    with Image.open(tmp_path / "saliency.png") as picture:
        heat = np.asarray(picture.convert("L"))[:, 224:]
    assert heat[80:144, 24:88].mean() > 100
    assert heat[80:144, 136:200].max() == heat[:60].max() == 0


def test_the_optimiser_brings_the_arm_to_the_point(url):
    finished = python(EXAMPLES / "inverse_design.py", "--url", url, "-0.4", "1.5", api_key="key")
    headings = np.cumsum(json.loads(finished.stdout.splitlines()[-1]))
    assert abs(np.exp(1j * headings) @ [1, 0.8, 0.5] - (-0.4 + 1.5j)) < 1e-4


def test_newtons_method_finds_the_likeliest_decay_and_its_uncertainty(url):
    finished = python(EXAMPLES / "newton.py", "--url", url, api_key="key")
    best, deviations = np.array(re.findall(r"= (\S+) ± (\S+)", finished.stdout), float).T
    counts = json.loads(re.search(r"COUNTS = np.array\((.*\])", (EXAMPLES / "newton.py").read_text())[1])

    def loss(strength, lifetime, background):
        means = [strength * mpmath.exp(-time / lifetime) + background for time in range(len(counts))]
        return sum(mean - count * mpmath.log(mean) for mean, count in zip(means, counts, strict=True))

    point, units = best.tolist(), np.eye(3, dtype=int)
    gradient = np.array([mpmath.diff(loss, point, a.tolist()) for a in units], float)
    hessian = np.array([[mpmath.diff(loss, point, (a + b).tolist()) for a in units] for b in units], float)
    assert_allclose(np.linalg.solve(hessian, gradient), 0, atol=1e-3)
    assert_allclose(deviations, np.sqrt(np.diag(np.linalg.inv(hessian))), 1e-3)


def test_the_physics_residual_grows_where_the_surrogate_was_not_fitted(url, folder):
    finished = python(EXAMPLES / "physics_residual.py", "--url", url, api_key="key")
    times, printed = np.loadtxt(finished.stdout.splitlines(), skiprows=1).T
    (across, along), biases, output = map(onnx.numpy_helper.to_array, onnx.load(folder / "heat.onnx").graph.initializer)
    hidden = np.tanh(np.linspace(0, 1, 101)[:, None] * across + times[:, None, None] * along + biases)
    residuals = ((1 - hidden**2) * (along + 0.2 * hidden * across**2)) @ output
    assert_allclose(printed, np.sqrt(np.mean(residuals**2, axis=1)), 1e-3)
    assert printed[times <= 1].max() < printed[-1] / 10


def test_integrated_gradients_are_the_integrals_along_the_path(url):
    printed = python(EXAMPLES / "integrated_gradients.py", "--url", url, api_key="key").stdout
    difference, total, *shares = map(float, re.findall(r"[-+]?\d\.\d+", printed))

    def score(warmth, negation):
        return mpmath.tanh(warmth * mpmath.cos(negation))

    by_warmth, by_negation = (
        float(mpmath.quad(lambda t, order=order: mpmath.diff(score, (-0.9 * t, 2.5 * t), order), [0, 1]))
        for order in ((1, 0), (0, 1))
    )
    assert_allclose(shares, [0, 0.1 * by_warmth, 0, 2.5 * by_negation, -by_warmth], atol=1e-4)
    assert_allclose([difference, total], float(score(-0.9, 2.5)), atol=1e-4)
