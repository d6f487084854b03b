import json
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from opserve.wire import read_tensor
from tests.command import python
from tests.serving import ROOT, environment, serving

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    assert python(EXAMPLES / "make_models.py", folder).stderr == ""
    with serving(models=folder, api_key="key") as server:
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
