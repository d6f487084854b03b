"""Small PyTorch models that export to Fourier transforms and to sampling by grids."""

import torch
from torch import nn
from torch.nn import functional

from tests.models.control_zoo import Specimen, Wired


def images(variant):
    return (torch.randn((2, 1, 3)[variant], 2, 8, 6),)


class FrontEnd(nn.Module):
    """A log spectrogram through a bank of filters."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(20))
        self.register_buffer("filters", torch.rand(5, 11))
        self.head = nn.Conv1d(5, 3, 3)

    def forward(self, x):
        parts = torch.view_as_real(torch.stft(x, 20, 6, window=self.window, return_complex=True))
        return self.head(torch.log(self.filters @ parts.square().sum(-1) + 1e-3))


def spectral_front_end():
    return Specimen(FrontEnd(), lambda variant: (torch.randn((2, 1, 3)[variant], 64),), [[0]])


class FourierOperator(nn.Module):
    """The lowest modes of each field are mixed across channels."""

    def __init__(self):
        super().__init__()
        self.mixing = nn.Parameter(torch.randn(2, 2, 2, 8, 3) / 2)
        self.skip = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        real, imaginary = torch.view_as_real(torch.fft.rfft2(x))[:, :, :, :3].unbind(-1)

        def mixed(part, k):
            return torch.einsum("bixy,ioxy->boxy", part, self.mixing[k])

        parts = torch.stack([mixed(real, 0) - mixed(imaginary, 1), mixed(real, 1) + mixed(imaginary, 0)], -1)
        modes = torch.view_as_complex(functional.pad(parts, (0, 0, 0, 1)))
        return functional.gelu(torch.fft.irfft2(modes, s=(8, 6)) + self.skip(x))


def fourier_operator():
    return Specimen(FourierOperator(), images, [[0]])


def bilinear(x, grid):
    """grid_sample with zeros outside, in ops that autograd can differentiate twice."""
    sizes = torch.tensor([x.shape[3], x.shape[2]])
    across, down = (((grid + 1) * sizes - 1) / 2).unbind(-1)
    rows = (1 - (down[..., None] - torch.arange(x.shape[2])).abs()).relu()
    columns = (1 - (across[..., None] - torch.arange(x.shape[3])).abs()).relu()
    return torch.einsum("nchw,nijh,nijw->ncij", x, rows, columns)


def spatial_transformer():
    def transformed(x, locate, sample=lambda x, grid: functional.grid_sample(x, grid, align_corners=False)):
        theta = locate(x.flatten(1)).tanh().view(-1, 2, 3)
        return sample(x, functional.affine_grid(theta, x.shape, align_corners=False))

    module = Wired(transformed, locate=nn.Linear(96, 6))
    return Specimen(module, images, [[0]], eager=lambda x: transformed(x, module.layers["locate"], bilinear))


def folded_patches():
    def mixed(x, mix):
        patches = mix(functional.unfold(x, 3, padding=1, stride=2).transpose(1, 2)).tanh().transpose(1, 2)
        return functional.lp_pool2d(functional.fold(patches, (8, 6), 3, padding=1, stride=2), 2, 2)

    return Specimen(Wired(mixed, mix=nn.Linear(18, 18)), images, [[0]])
