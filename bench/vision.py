"""Image networks of other kinds than ResNet: depthwise and gated, ConvNeXt, and U-Net."""

import torch
from torch import Tensor, nn


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def as_if_trained(network: nn.Module) -> None:
    """Give weights that keep the signal's size from layer to layer, and norms that do something."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.0)
            nn.init.normal_(module.bias, std=0.1)
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.uniform_(module.running_var, 0.8, 1.2)


def classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


class SqueezeAndExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow, widen = nn.Conv2d(channels, channels // 4, 1), nn.Conv2d(channels // 4, channels, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), narrow, nn.ReLU(), widen, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        activation = nn.ReLU6 if outputs < 48 else nn.Hardswish
        self.branch = nn.Sequential(
            *normed_conv(inputs, inner, 1),
            activation(inplace=True),
            *normed_conv(inner, inner, kernel, stride, groups=inner),
            activation(inplace=True),
            *([SqueezeAndExcite(inner)] if kernel == 5 else []),
            *normed_conv(inner, outputs, 1),
        )
        self.keeps_shape = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) if self.keeps_shape else self.branch(x)


class MobileNet(nn.Module):
    # The inner channels, output channels, kernel and stride of each block.
    BLOCKS = (
        (64, 24, 3, 2), (72, 24, 3, 1), (72, 40, 5, 2), (120, 40, 5, 1), (240, 80, 3, 2), (200, 80, 3, 1),
        (480, 112, 5, 1), (672, 160, 5, 2), (960, 160, 5, 1),
    )  # fmt: skip

    def __init__(self) -> None:
        super().__init__()
        layers, channels = [*normed_conv(3, 16, 3, 2), nn.Hardswish(inplace=True)], 16
        for inner, outputs, kernel, stride in self.BLOCKS:
            layers.append(InvertedResidual(channels, inner, outputs, kernel, stride))
            channels = outputs
        self.layers = nn.Sequential(*layers, *normed_conv(channels, 960, 1), nn.Hardswish(), *classifier(960))
        as_if_trained(self)

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        inner = 4 * width
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.scale = nn.Parameter(torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.scale * self.feed(self.mix(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (48, 96, 192), depth: int = 2) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 4), ChannelNorm(widths[0])]
        for before, width in zip((0, *widths), widths, strict=False):
            layers += [ChannelNorm(before), nn.Conv2d(before, width, 2, 2)] if before else []
            layers += [ConvNeXtBlock(width) for _ in range(depth)]
        self.layers = nn.Sequential(*layers, *classifier(widths[-1]))

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image)


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())
        for channels in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    """Goes down by MaxPool and by a strided Conv, and up by ConvTranspose and by interpolation."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.top = _double_conv(3, width)
        self.middle = nn.Sequential(nn.MaxPool2d(2), _double_conv(width, 2 * width))
        self.bottom = nn.Sequential(
            nn.Conv2d(2 * width, 2 * width, 3, 2, 1),
            _double_conv(2 * width, 4 * width),
            nn.ConvTranspose2d(4 * width, 2 * width, 2, 2),
        )
        self.rise = nn.Sequential(_double_conv(4 * width, width), nn.Upsample(scale_factor=2, mode="bilinear"))
        self.head = nn.Sequential(_double_conv(2 * width, width), nn.Conv2d(width, 3, 1))

    def forward(self, image: Tensor) -> Tensor:
        top = self.top(image)
        middle = self.middle(top)
        risen = self.rise(torch.cat([middle, self.bottom(middle)], 1))
        return self.head(torch.cat([top, risen], 1))
