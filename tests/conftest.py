import httpx
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from tests.serving import serving


@pytest.fixture(scope="session")
def models_folder(tmp_path_factory):
    """One model, `dense`: y = tanh(x @ [[1, 2], [3, 4], [5, 6]] / 10), for x of shape [batch, 3]."""
    weights = numpy_helper.from_array(np.arange(1, 7, dtype=np.float32).reshape(3, 2) / 10, "w")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["hidden"]), helper.make_node("Tanh", ["hidden"], ["y"])],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 2])],
        [weights],
    )
    folder = tmp_path_factory.mktemp("models")
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "dense.onnx")
    return folder


@pytest.fixture(scope="session")
def server(models_folder):
    """A service with its default settings, one worker and the `dense` model."""
    with serving(models=models_folder) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client
