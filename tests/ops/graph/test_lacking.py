"""Ops that a model needs and opserve lacks: what the message says, and how a plug-in supplies one."""

import subprocess
import sys

import pytest
from onnx import helper

from ops import pointwise
from ops.core.registry import NameClashError, find_exact
from ops.graph.model import ModelError
from tests.ops.graph.building import loaded, model, node, save

PLUGIN = """
from ops import pointwise

@pointwise("ScaledCube(X) -> Y", onnx="com.example.Relu")
def scaled_cube(x, *, alpha: float = 1.0):
    return alpha * x**3
"""
CALLER = """
import pathlib, sys, numpy
from ops.inprocess import Function
from ops.onnx.loading import load_model
print(Function(load_model(pathlib.Path(sys.argv[1]))).run([numpy.float32([-1, 2])])["y"])
"""


def calling(domain, op, **attrs):
    proto = model([node(op, "x", "y", domain=domain, **attrs)], ["x"], ["y"])
    if domain:
        proto.opset_import.append(helper.make_opsetid(domain, 1))
    return proto


def test_a_plugin_supplies_an_op_as_the_message_says(tmp_path):
    proto = calling("com.example", "Relu", alpha=2.0)
    with pytest.raises(ModelError, match=r"plug-in.*onnx='com\.example\.Relu'.*--plugin"):
        loaded(proto)
    command = [sys.executable, "-c", PLUGIN + CALLER, save(proto, tmp_path / "m.onnx")]
    assert subprocess.check_output(command, text=True) == "[-2. 16.]\n"


def test_two_ops_cannot_serve_one_name():
    with pytest.raises(NameClashError, match="'Relu' is served by Relu"):
        pointwise("OtherRelu(X) -> Y", onnx="Relu")(lambda x: x)
    assert find_exact("OtherRelu") is None


@pytest.mark.parametrize(
    ("domain", "op", "words"),
    [
        ("", "StringNormalizer", "no strings"),
        ("", "ImageDecoder", "decodes no images"),
        ("ai.onnx.preview.training", "Adam", "no training graphs"),
        ("com.microsoft.nchwc", "Conv", "ORT_ENABLE_EXTENDED"),
    ],
)
def test_an_op_that_stays_out_gets_advice_of_its_own(domain, op, words):
    with pytest.raises(ModelError, match=f"lacks: .*{op}.*{words}") as raised:
        loaded(calling(domain, op))
    assert "plug-in" not in str(raised.value)
