"""As on macOS, where a process that has run BLAS cannot fork workers that run it."""

import os
import signal
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from app import forking
from ops.core.registry import find
from opserve import Client
from tests.command import python
from tests.serving import serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

# Runs the command after `python -m app`. Each call of a plug-in's kernel or of MatMul's prints its process.
AS_ON_MACOS = """
import os, sys
from app import forking
from app.cli import main
from ops.core.registry import find

def watch(frame, event, _):
    if event == "call" and (frame.f_code is product or frame.f_code.co_name == "doubled"):
        os.write(1, f"{'product' if frame.f_code is product else 'plug-in'} ran in {os.getpid()}\\n".encode())

product = find("MatMul").kernel.__code__
forking.BLAS_SURVIVES_FORK = False
sys.argv = ["opserve", *sys.argv[sys.argv.index("serve") :]]
sys.setprofile(watch)
main()
"""
PLUGIN = '''
from ops import pointwise

@pointwise("Doubled(X) -> Y")
def doubled(X, *, out):
    """Twice the input."""
    out[...] = 2 * X
'''
W = np.arange(4, dtype=np.float32).reshape(2, 2)


def test_the_supervisor_runs_no_kernel(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["w", "w"], ["square"]),
        helper.make_node("Gemm", ["x", "square"], ["y"], transB=1),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2]) for name in "xy")
    graph = helper.make_graph(nodes, "folded", [x], [y], [numpy_helper.from_array(W, "w")])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "folded.onnx")
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    with (
        serving("--models", tmp_path, "--plugin", plugin, prefix=[sys.executable, "-c", AS_ON_MACOS]) as server,
        Client(server.url) as client,
    ):
        assert "product ran in" in server.log and "plug-in ran in" in server.log
        assert f"ran in {server.process.pid}\n" not in server.log
        result = client.model("folded").gradient(x=[[1, 2]])
        np.testing.assert_array_equal(result.outputs["y"], [[1, 2]] @ (W @ W).T)
        np.testing.assert_array_equal(result.gradients["x"], [(W @ W).sum(0)])
        assert client.op("Doubled")(3) == 6
        (tmp_path / "folded.onnx").rename(tmp_path / "renamed.onnx")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Reloaded" in server.log)
        np.testing.assert_array_equal(client.model("renamed")([[1, 2]]), result.outputs["y"])
        assert f"ran in {server.process.pid}\n" not in server.log


def test_a_bad_model_still_gets_its_message(tmp_path):
    (tmp_path / "bad.onnx").write_text("This is no model.")
    finished = python("-c", AS_ON_MACOS, "serve", "--models", tmp_path, port=0)
    assert finished.returncode == 1
    assert "bad.onnx" in finished.stderr and "Traceback" not in finished.stderr


def test_arrays_and_ops_come_back_as_they_were(monkeypatch):
    monkeypatch.setattr(forking, "BLAS_SURVIVES_FORK", False)
    frozen = W.copy()
    frozen.flags.writeable = False
    arrays = [frozen, frozen, W.T, W[0, ::2], np.array(True), np.zeros((0, 3), np.int8), W.astype(ml_dtypes.bfloat16)]
    pid, op, returned = forking.before_fork(lambda: (os.getpid(), find("Relu"), arrays))
    assert pid != os.getpid() and op is find("Relu") and returned[0] is returned[1]
    for array, expected in zip(returned, arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.flags.writeable == expected.flags.writeable


def test_a_loader_that_is_killed_is_reported(monkeypatch):
    monkeypatch.setattr(forking, "BLAS_SURVIVES_FORK", False)
    with pytest.raises(ChildProcessError, match="status -9"):
        forking.before_fork(lambda: os.kill(os.getpid(), signal.SIGKILL))
