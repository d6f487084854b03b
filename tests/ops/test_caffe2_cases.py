"""Outputs that Caffe2 gave, as shipped in PyTorch 1.10.2."""

import json
from pathlib import Path

import numpy as np
import pytest

from ops.inprocess import run

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/caffe2_cases.jsonl").read_text().splitlines()]


def array_of(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["op"])
def test_case(case):
    results = run(case["op"], *map(array_of, case["inputs"]), output_count=len(case["outputs"]), **case["attrs"])
    for result, expected in zip(results, case["outputs"], strict=True):
        np.testing.assert_allclose(result, array_of(expected), rtol=1e-5, atol=1e-6, strict=True)
