"""Where the docs say that an exported model's gradient differs from PyTorch's, and other kinks where it does not."""

import warnings

import numpy as np
import pytest

from ops.inprocess import Function
from ops.onnx.loading import load_model

pytestmark = pytest.mark.models


def cases(dynamo):
    """A function, a point, and the exported model's gradient there, or None if it is PyTorch's."""
    import torch
    from torch.nn import functional

    shared = [0.5, 0.5]
    return [
        (lambda x: x * x.detach(), [3, 1], [6, 2]),
        (lambda x: x + (x.round() - x).detach(), [0.3, 1.2], [0, 0]),
        (functional.leaky_relu, [0, 1], [1, 1]),
        (lambda x: functional.prelu(x, torch.tensor([0.25])), [0, 1], [1, 1]),
        (lambda x: functional.elu(x, 0.5), [0, 1], [1, 1]),
        (functional.hardtanh, [-1, 1], [1, 1]),
        (functional.relu6, [0, 6], [1, 1]),
        (functional.hardsigmoid, [-3, 3], [1 / 6, 1 / 6]),
        (lambda x: x.clamp(torch.zeros(2), torch.ones(2)), [0, 1], shared),
        (lambda x: x.clamp(min=0), [0, 0], shared if dynamo else None),
        (lambda x: x.max(0)[0], [1, 1], shared),
        (lambda x: x.min(0)[0], [1, 1], shared),
        (lambda x: functional.adaptive_max_pool2d(x[None, None, None], 1), [1, 1], shared if dynamo else None),
        (lambda x: (x * x).sqrt(), [0, 1], [0, 1]),
        (lambda x: torch.where(x > 0, x.sqrt(), 0), [-1, 1], [0, 0.5]),
        *((f, [0, 0], None) for f in (functional.relu, functional.selu, torch.abs, torch.norm, torch.prod)),
        *((f, [1, 1], None) for f in (torch.max, torch.std, lambda x: functional.max_pool1d(x[None, None], 2))),
        (lambda x: x.clamp(0, 1), [0, 1], None),
        (functional.hardswish, [-3, 3], None),
    ]


@pytest.mark.parametrize("dynamo", [False, True])
def test_gradients_at_kinks(dynamo, tmp_path):
    import torch

    functions, points, documented = zip(*cases(dynamo), strict=True)

    class All(torch.nn.Module):
        def forward(self, rows):
            return sum(function(rows[k]).sum() for k, function in enumerate(functions))

    x = torch.tensor(points, dtype=torch.float32, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(All().eval(), (x.detach(),), tmp_path / "kinks.onnx", dynamo=dynamo)
    (ours,) = Function(load_model(tmp_path / "kinks.onnx")).gradient([x.detach().numpy()]).gradients.values()
    (theirs,) = torch.autograd.grad(All()(x), x)
    for actual, usual, expected in zip(ours, theirs.numpy(), documented, strict=True):
        np.testing.assert_allclose(actual, usual if expected is None else expected, 1e-6)
        assert expected is None or not np.allclose(actual, usual)
