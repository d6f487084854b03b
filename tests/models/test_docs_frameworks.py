"""The example on the page about PyTorch and JAX, which needs both installed."""

import pytest

from tests.command import python
from tests.serving import ROOT
from tests.test_docs import BLOCK

pytestmark = pytest.mark.models


def test_the_example_runs(server):
    blocks = BLOCK.findall((ROOT / "docs/frameworks.md").read_text())
    (code,) = [code for _, _, title, code in blocks if title == "frameworks.py"]
    finished = python("-c", code.replace("http://127.0.0.1:8000", server.url))
    assert finished.returncode == 0, finished.stderr
