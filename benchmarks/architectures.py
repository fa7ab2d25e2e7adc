"""The networks that are timed, with random weights, and the patches that they read."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn


class Design(NamedTuple):
    channels: int
    windows: tuple[int, ...]
    filters: tuple[int, int]
    embedding: int
    pooled: bool = False


DESIGNS = {
    "wide": Design(174, (3, 15), (64, 128), 256),
    "lean": Design(174, (3, 15), (32, 64), 128, pooled=True),
    "mid": Design(60, (3, 9), (32, 64), 128),
    "few": Design(12, (3, 9), (32, 64), 128),
}


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(after)
        self.skip = nn.Conv2d(before, after, 1)

    def forward(self, x):
        return nn.functional.silu(self.norm(self.conv(x)) + self.skip(x))


class Branch(nn.Module):
    """Two residual blocks, squeeze-and-excitation and a linear embedding."""

    def __init__(self, design, window):
        super().__init__()
        first, second = design.filters
        self.pooled = design.pooled
        self.blocks = nn.Sequential(Residual(design.channels, first), Residual(first, second))
        self.excite = nn.Sequential(
            nn.Linear(second, second // 8), nn.SiLU(), nn.Linear(second // 8, second), nn.Sigmoid()
        )
        self.embed = nn.Linear(second * (1 if design.pooled else window**2), design.embedding)

    def forward(self, x):
        x = self.blocks(x)
        x = x * self.excite(x.mean((2, 3)))[:, :, None, None]
        return self.embed(x.mean((2, 3)) if self.pooled else x.flatten(1))


class TwoWindows(nn.Module):
    """A branch for each window, a sigmoid gate between them and a three-layer head."""

    def __init__(self, design):
        super().__init__()
        size = design.embedding
        self.small, self.large = (Branch(design, window) for window in design.windows)
        self.gate = nn.Linear(2 * size, size)
        self.head = nn.Sequential(
            nn.Linear(size, 128), nn.SiLU(), nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 1)
        )

    def forward(self, small, large):
        small, large = self.small(small), self.large(large)
        gate = torch.sigmoid(self.gate(torch.cat([small, large], 1)))
        return self.head(gate * small + (1 - gate) * large)


def two_windows_in_keras(design):
    import keras
    from keras import layers

    def residual(x, filters):
        main = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        total = layers.Add()([layers.BatchNormalization()(main), layers.Conv2D(filters, 1)(x)])
        return layers.Activation("silu")(total)

    def branch(x):
        first, second = design.filters
        x = residual(residual(x, first), second)
        squeezed = layers.Dense(second // 8, "silu")(layers.GlobalAveragePooling2D()(x))
        x = x * layers.Reshape((1, 1, second))(layers.Dense(second, "sigmoid")(squeezed))
        x = layers.GlobalAveragePooling2D()(x) if design.pooled else layers.Flatten()(x)
        return layers.Dense(design.embedding)(x)

    keras.utils.set_random_seed(0)
    inputs = [keras.Input((window, window, design.channels)) for window in design.windows]
    small, large = map(branch, inputs)
    gate = layers.Dense(design.embedding, "sigmoid")(layers.Concatenate()([small, large]))
    hidden = layers.Dense(128, "silu")(gate * small + (1 - gate) * large)
    return keras.Model(inputs, layers.Dense(1)(layers.Dense(64, "silu")(hidden)))


def perceptron(channels, window):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(channels * window**2, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, 1),
    )


# `plain_stack` and `Dilated` played no part in tuning.


def plain_stack(channels):
    """Unpadded 5x5 and 3x3 convolutions with max pooling, for 17x17 patches."""
    return nn.Sequential(
        nn.Conv2d(channels, 48, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.3),
        nn.Conv2d(48, 96, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(96 * 16, 100),
        nn.ReLU(),
        nn.Linear(100, 1),
    )


class Attention(nn.Module):
    """A small vision transformer, for 12x12 patches."""

    def __init__(self, channels):
        super().__init__()
        self.tokens = nn.Conv2d(channels, 64, 3, stride=3)
        self.places = nn.Parameter(0.1 * torch.randn(16, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        tokens = self.tokens(x).flatten(2).transpose(1, 2) + self.places
        return self.head(self.encoder(tokens).mean(1))


def attention_in_keras(channels):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    patches = keras.Input((12, 12, channels))
    x = layers.Reshape((16, 64))(layers.Conv2D(64, 3, strides=3)(patches))
    x = x + np.random.default_rng(0).normal(0, 0.1, (16, 64)).astype(np.float32)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
    return keras.Model(patches, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))


class Dilated(nn.Module):
    """Parallel dilated convolutions with group norm, and a skip from the centre of 11x11 cells."""

    def __init__(self, channels):
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.scales = nn.ModuleList(
            nn.Conv2d(channels, 16, 3, padding=gap, dilation=gap, padding_mode="reflect")
            for gap in (1, 2, 4)
        )
        self.mix = nn.Sequential(
            nn.GroupNorm(6, 48), nn.GELU(), nn.Conv2d(48, 32, 3, stride=2), nn.GELU()
        )
        self.head = nn.Sequential(nn.Linear(32 + channels, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, x):
        x = self.norm(x)
        context = self.mix(torch.cat([scale(x) for scale in self.scales], 1)).amax((2, 3))
        return self.head(torch.cat([context, x[:, :, 5, 5]], 1))


def built(architecture, *arguments):
    torch.manual_seed(0)
    return architecture(*arguments).eval()


def random_patches(points, channels, window):
    """Channels that vary between points as well as between cells, with unit variance."""
    rng = np.random.default_rng(0)
    patches = rng.standard_normal((points, channels, window, window), np.float32)
    patches *= 0.6
    patches += 0.8 * rng.standard_normal((points, channels, 1, 1), np.float32)
    return patches


def crops(patches, windows):
    starts = (patches.shape[-1] // 2 - window // 2 for window in windows)
    return [
        np.ascontiguousarray(patches[..., start : start + window, start : start + window])
        for start, window in zip(starts, windows, strict=True)
    ]
