"""A model for Triton's Python backend, which runs the function that its configuration names, or an ONNX file."""

import json
from pathlib import Path
from typing import Any

import functions
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.function = getattr(functions, config["parameters"]["function"]["string_value"])
        self.inputs, self.outputs = ([tensor["name"] for tensor in config[side]] for side in ("input", "output"))
        for path in Path(__file__).parent.glob("*.onnx"):
            import onnxruntime  # Only here, so that the other models start without it.

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1  # There is an instance for each core.
            session = onnxruntime.InferenceSession(str(path), options)
            self.function = lambda *xs, run=session.run: run(self.outputs, dict(zip(self.inputs, xs, strict=True)))

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            results = self.function(*[backend.get_input_tensor_by_name(request, x).as_numpy() for x in self.inputs])
            responses.append(backend.InferenceResponse([*map(backend.Tensor, self.outputs, results)]))
        return responses
