"""Find the input for which a served model gives the output that you want, with scipy.optimize and its gradient.

python inverse_design.py 1.2 0.9               (the joint angles that bring the arm of make_models.py to a point)
python inverse_design.py --model NAME 0.5 0.6  (any model of one input and one output)
"""

import argparse
import os

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from opserve import Client, OpserveError


def solve(client: Client, name: str, wanted: list[float]) -> OptimizeResult:
    model = client.model(name)
    (port,) = model.describe()["inputs"]
    shape = [size if isinstance(size, int) else 1 for size in port["shape"]]

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        x = flat.reshape(shape).astype(port["dtype"])
        y = model(x)
        miss = y - np.reshape(wanted, y.shape)
        # The miss is the gradient of half the squared distance at the output. The server carries it back to x.
        gradient = model.gradient(x, output_grads=miss.astype(y.dtype)).gradients[port["name"]]
        return float(np.sum(miss**2) / 2), gradient.astype(float).ravel()

    return minimize(loss_and_gradient, np.full(shape, 0.3).ravel(), jac=True, method="L-BFGS-B")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("wanted", nargs="*", type=float, default=[1.2, 0.9], help="the output's elements")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="arm")
options = parser.parse_args()

try:
    with Client(options.url, api_key=os.environ.get("OPSERVE_API_KEY")) as client:
        found = solve(client, options.model, options.wanted)
except OpserveError as error:
    raise SystemExit(error) from None
print(f"After {found.nfev} gradients the output is {np.sqrt(2 * found.fun):.1e} from the one wanted. The input is:")
print(found.x.tolist())
