"""Fit a served model by Newton's method, and take the fit's uncertainty from the same Hessian.

python newton.py

The model `decay` of make_models.py says how unlikely a Geiger counter's readings are, given a source's strength, its
lifetime and the background.
"""

import argparse
import os

import numpy as np

from opserve import Client, OpserveError

NAMES = ["strength", "lifetime", "background"]
TIMES = np.arange(20.0)
# Made up, with a lifetime of about 4.
COUNTS = np.array([221, 178, 130, 117, 88, 81, 60, 58, 44, 43, 30, 35, 25, 28, 27, 19, 24, 22, 17, 23], float)


def fit(client: Client, start: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest parameters, and their covariance in Laplace's approximation."""
    model, parameters = client.model("decay"), np.array(start)
    for step_count in range(100):
        result = model.hessian(parameters, TIMES, COUNTS, wrt="parameters")
        loss, gradient, hessian = result.outputs["loss"], result.gradients["parameters"], result.hessians["parameters"]
        print(f"step {step_count}: loss {loss:.6f}")
        # Far from the minimum a curvature may be negative. Its absolute value still leads downhill.
        curvatures, axes = np.linalg.eigh(hessian)
        step = axes @ (axes.T @ gradient / np.abs(curvatures))
        if gradient @ step < 1e-9:
            return parameters, np.linalg.inv(hessian)
        while not model(parameters - step, TIMES, COUNTS) <= loss:
            step /= 2
        parameters = parameters - step
    raise SystemExit("Newton's method did not converge.")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default="http://127.0.0.1:8000")
options = parser.parse_args()

try:
    with Client(options.url, api_key=os.environ.get("OPSERVE_API_KEY")) as client:
        best, covariance = fit(client, [100.0, 2.0, 5.0])
except OpserveError as error:
    raise SystemExit(error) from None
for name, value, variance in zip(NAMES, best, np.diag(covariance), strict=True):
    print(f"{name} = {value:.4f} ± {np.sqrt(variance):.4f}")
