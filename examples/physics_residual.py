"""Find where a served surrogate can be trusted, from how far it is from obeying its differential equation.

python physics_residual.py

The network `heat` of make_models.py gives the temperature u(x, t) in a rod, and was fitted for t from 0 to 1. The heat
equation says that ∂u/∂t - 0.1 ∂²u/∂x² is 0. One request gives both derivatives at every point.
"""

import argparse
import os

import numpy as np

from opserve import Client, OpserveError

DIFFUSIVITY = 0.1
PLACES, TIMES = np.linspace(0, 1, 101), np.linspace(0, 2, 9)


def residuals(client: Client) -> np.ndarray:
    """A row for each time, and a column for each place."""
    points = np.stack(np.meshgrid(PLACES, TIMES), axis=-1).reshape(-1, 2)
    result = client.model("heat").gradient(points, hessian="diagonal", per_sample=True)
    du_dt, d2u_dx2 = result.gradients["points"][:, 1], result.hessians["points"][:, 0]
    return (du_dt - DIFFUSIVITY * d2u_dx2).reshape(len(TIMES), len(PLACES))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default="http://127.0.0.1:8000")
options = parser.parse_args()

try:
    with Client(options.url, api_key=os.environ.get("OPSERVE_API_KEY")) as client:
        found = residuals(client)
except OpserveError as error:
    raise SystemExit(error) from None
print("time  root mean square of the residual")
for time, row in zip(TIMES, found, strict=True):
    print(f"{time:4.2f}  {np.sqrt(np.mean(row**2)):.3e}")
