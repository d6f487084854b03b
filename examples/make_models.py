"""Write the two small models that saliency.py and inverse_design.py use: python make_models.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

# Scores a grey picture for vertical stripes (class 0) and horizontal ones (class 1), by the energy of its edges.
STRIPES = """
<ir_version: 8, opset_import: ["" : 17]>
stripes (float[batch, 1, height, width] image) => (float[batch, 2] scores) {
    edges = Conv(image, filters)
    energy = Mul(edges, edges)
    mean = GlobalAveragePool(energy)
    scores = Flatten(mean)
}
"""

# Where the hand of a planar arm is, given the angles of its three joints.
ARM = """
<ir_version: 8, opset_import: ["" : 17]>
arm (double[3] angles) => (double[2] hand) {
    headings = CumSum(angles, axis)
    across = Cos(headings)
    up = Sin(headings)
    x = MatMul(lengths, across)
    y = MatMul(lengths, up)
    hand = Concat<axis = 0>(x, y)
}
"""


def write(path: Path, text: str, **weights: np.ndarray) -> None:
    model = parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "models")
folder.mkdir(parents=True, exist_ok=True)
sobel = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)
write(folder / "stripes.onnx", STRIPES, filters=np.stack([sobel, sobel.T])[:, None])
write(folder / "arm.onnx", ARM, axis=np.array(0, np.int64), lengths=np.array([[1.0, 0.8, 0.5]]))
print(f"Now run: opserve serve --models {folder}")
