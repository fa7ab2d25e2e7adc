"""Small PyTorch networks, put together from the parts that trip the first-layer formula."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.routes.first_layer.harness import CHANNELS, WINDOW


class Net(nn.Module):
    """A function of its layers and its inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def ready(module, *example):
    """In evaluation mode, with batch norms that are far from doing nothing."""
    module.eval()
    with torch.no_grad():
        module(*map(torch.tensor, example))  # sizes the lazy layers
        for part in module.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                for tensor in (part.running_mean, part.running_var, part.weight, part.bias):
                    tensor.uniform_(0.5, 1.5)
    return module


def head():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(6), nn.Tanh(), nn.Linear(6, 1))


def conv(size=3, **options):
    return nn.LazyConv2d(4, size, **options)


GAINS = torch.linspace(0.5, 2, CHANNELS)[:, None, None]
ORDER = torch.tensor([3, 0, 7, 1, 2, 6, 5, 4])

# Steps that treat each channel by itself, so that the layer after them can be reused.
SEPARATE = {
    "scaling": lambda: Net(lambda x: (x - 3) / GAINS.to(x.device)),
    "batch norm": nn.LazyBatchNorm2d,
    "logarithm": lambda: Net(lambda x: torch.log1p(x.abs()) * x.sign()),
    "crop": lambda: Net(lambda x: x[:, :, 1:, :-1]),
    "transpose": lambda: Net(lambda x: x.permute(0, 1, 3, 2)),
    "flip": lambda: Net(lambda x: x.flip(1, 2)),
    "reordering": lambda: Net(lambda x: x[:, ORDER]),
    "padding with a value": lambda: nn.ConstantPad2d(1, 2.0),
    "filling": lambda: Net(lambda x: torch.where(x > 1, 0.0, x)),
    "dropout": nn.Dropout2d,
    "in place": lambda: Net(lambda x: x.clone().mul_(2).relu_()),
}

# These mix a channel's cells, so they commute only with swaps of whole channels.
SPATIAL = {
    "smoothing": lambda: nn.AvgPool2d(3, 1, 1),
    "centring": lambda: Net(lambda x: x - x.mean((2, 3), keepdim=True)),
    "relief": lambda: Net(lambda x: x - x[:, :, 2:3, 2:3]),
    "instance norm": lambda: nn.InstanceNorm2d(CHANNELS),
    "depthwise": lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS),
}

# These mix channels, and not linearly.
MIXING = {
    "group norm": lambda: nn.GroupNorm(2, CHANNELS),
    "layer norm": lambda: Net(lambda x: functional.layer_norm(x, tuple(map(int, x.shape[1:])))),
    "softmax": lambda: nn.Softmax(1),
    "ratio": lambda: Net(lambda x: x / (1 + x[:, :1] ** 2)),
    "grouped": lambda: nn.Conv2d(CHANNELS, CHANNELS, 1, groups=2),
    "attention": lambda: Net(lambda x: x * x.mean(1, keepdim=True).sigmoid()),
}


def residual(size=3, **options):
    skip = conv(1, stride=options.get("stride", 1))
    layers = conv(size, **options), nn.BatchNorm2d(4), skip
    return Net(lambda main, norm, skip, x: norm(main(x)) + skip(x), *layers)


FIRST = {
    "plain": conv,
    "no bias": lambda: conv(padding=1, bias=False),
    "strided": lambda: conv(stride=(2, 1), padding=(2, 0)),
    "dilated": lambda: conv(dilation=2, padding=2),
    "even": lambda: conv((2, 4), padding="same"),
    "reflect": lambda: conv(padding=1, padding_mode="reflect"),
    "replicate": lambda: conv(padding=1, padding_mode="replicate"),
    "circular": lambda: conv(padding=1, padding_mode="circular"),
    "normed": lambda: nn.Sequential(conv(padding=1), nn.BatchNorm2d(4)),
    "residual": lambda: residual(padding=1),
    "strided residual": lambda: residual(padding=2, dilation=2, stride=2),
    "even residual": lambda: residual(4, padding="same"),
    "residual between taps": lambda: residual(2, padding=1, dilation=2),
    "parallel": lambda: Net(lambda a, b, x: torch.cat([a(x), b(x)], 1), conv(1), conv(padding=1)),
    "shared": lambda: Net(lambda a, x: a(x) + a(x.flip(3)), conv()),
    "used twice": lambda: Net(lambda a, b, x: b(z := a(x)) * z, conv(), nn.BatchNorm2d(4)),
    "dense": lambda: Net(lambda a, x: a(x.flatten(1)).view(-1, 3, 2, 2), nn.LazyLinear(12)),
    "dense on cells": lambda: Net(lambda a, x: a(x.permute(0, 2, 3, 1)), nn.LazyLinear(4)),
    "along cells": lambda: Net(lambda a, x: a(x.flatten(2))[..., None], nn.LazyConv1d(4, 5, 3)),
    "across channels": lambda: Net(lambda a, x: a(x[:, None]).flatten(1, 2), nn.Conv3d(1, 2, 3)),
}

LATER = {
    "relu": lambda: nn.ReLU(inplace=True),
    "wide": lambda: nn.Sequential(nn.SiLU(), nn.LazyConv2d(64, 3, padding=1), nn.BatchNorm2d(64)),
    "residual": lambda: nn.Sequential(nn.GELU(), residual(padding=1), nn.LeakyReLU()),
    "excitation": lambda: Net(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "view kept": lambda: Net(
        lambda x: torch.cat([(y := x * 2).transpose(2, 3).flatten(1), y.tanh().flatten(1)], 1)
    ),
}

# Other ways from the input to the output.
BYPASSES = {
    "none": lambda y, x: y,
    "centre skip": lambda y, x: y + x[:, :3, WINDOW // 2, WINDOW // 2].sum(1, keepdim=True),
    "rare gate": lambda y, x: torch.where(x[:, 4, :1, 0] > 50, -y, y),
    "means": lambda y, x: y * x.mean((2, 3)).amax(1, keepdim=True),
    "second output": lambda y, x: (y, x[:, 1, 0, 0]),
}


@st.composite
def designs(draw):
    return {
        "before": draw(st.lists(st.sampled_from([*SEPARATE, *SPATIAL, *MIXING]), max_size=2)),
        "first": draw(st.sampled_from(list(FIRST))),
        "later": draw(st.sampled_from(list(LATER))),
        "bypass": draw(st.sampled_from(list(BYPASSES))),
    }


def build(example, before=(), first="plain", later="relu", bypass="none"):
    torch.manual_seed(0)
    steps = [(SEPARATE | SPATIAL | MIXING)[name]() for name in before]
    body = nn.Sequential(*steps, FIRST[first](), LATER[later](), head())
    return ready(Net(lambda body, x: BYPASSES[bypass](body(x), x), body), example)
