"""What the tests of the convolution family share."""

import numpy as np
import onnxruntime
from onnx import helper


def onnxruntime_outputs(name, sample):
    names = [f"in{k}" if x is not None else "" for k, x in enumerate(sample.inputs)]
    feeds = {key: x for key, x in zip(names, sample.inputs, strict=True) if key}
    outputs = [f"out{k}" for k in range(sample.output_count or 1)]
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, **sample.attrs)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for key, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(key) for key in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
