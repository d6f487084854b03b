"""Every derivative of a convolutional network and of a transformer, against `torch.func` in float64."""

import numpy as np
import pytest

from ops.inprocess import Function
from ops.onnx.loading import load_model

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")]


def convolutional(nn):
    return (2, 8, 8), nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.GroupNorm(2, 4), nn.ReLU(), nn.Upsample(scale_factor=2)),
        *(nn.ConvTranspose2d(4, 3, 2, 2), nn.Tanh(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 5), nn.LogSoftmax(1)),
    )


def transformer(nn):
    return (4, 8), nn.Sequential(
        *[nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True) for _ in range(2)], nn.Linear(8, 9)
    )


@pytest.fixture(scope="module", params=[(make, new) for make in (convolutional, transformer) for new in (False, True)])
def network(request, tmp_path_factory):
    """Our function, PyTorch's, an input and an upstream gradient."""
    import torch

    from bench import networks
    from bench.inprocess import threads

    make, dynamo = request.param
    with torch.random.fork_rng(), threads(1):
        torch.manual_seed(0)
        shape, module = make(torch.nn)
        x = torch.randn(3, *shape)
        torch.backends.mha.set_fastpath_enabled(False)  # That path can be neither exported nor differentiated.
        wrapped = networks.Network(module.eval(), lambda: {"input": x}, "y", {0: "batch"})
        path = networks.export(wrapped, tmp_path_factory.mktemp("network") / "network.onnx", dynamo)
        module.double().requires_grad_(False)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            yield Function(load_model(path)), module, x.double(), torch.randn(module(x.double()).shape).double()
        torch.backends.mha.set_fastpath_enabled(True)


def narrow(tensor):
    return tensor.float().numpy()


def close(actual, expected):
    np.testing.assert_allclose(actual, narrow(expected), 0, 1e-4 * float(expected.abs().max()), strict=True)


def test_stacked_tangents_of_values_and_gradients(network):
    import torch
    from torch import func

    ours, module, x, seed = network
    directions = torch.randn(2, *x.shape).double()
    result = ours.gradient([narrow(x)], {0: narrow(seed)}, tangents={0: narrow(directions)}, stacked=True)
    gradient = func.grad(lambda at: (module(at) * seed).sum())
    for found, of in ((result.tangents["y"], module), (result.gradient_tangents["input"], gradient)):
        close(found, torch.stack([func.jvp(of, (x,), (v,))[1] for v in directions]))


def test_jacobians(network):
    import torch
    from torch import func

    ours, module, x, _ = network
    whole = func.jacrev(module)(x)
    close(ours.gradient([narrow(x)], jacobian=True).gradients["input"], whole)
    each = torch.stack([whole[n].select(whole.ndim - x.ndim - 1, n) for n in range(len(x))])
    close(ours.gradient([narrow(x)], jacobian=True, per_sample=True).gradients["input"], each)


def test_hessians(network):
    import torch
    from torch import func

    ours, module, x, seed = network
    whole = func.hessian(lambda at: (module(at) * seed).sum())(x)
    each = torch.stack([whole[n].select(x.ndim - 1, n) for n in range(len(x))])
    diagonal = whole.reshape(x.numel(), -1).diagonal().reshape(x.shape)
    for kind, per_sample, expected in (
        ("full", False, whole),
        ("full", True, each),
        ("diagonal", False, diagonal),
        ("diagonal", True, diagonal),
        ("trace", True, diagonal.flatten(1).sum(1)),
    ):
        found = ours.gradient([narrow(x)], {0: narrow(seed)}, hessian=kind, per_sample=per_sample)
        close(found.hessians["input"], expected)
