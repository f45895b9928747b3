"""Five ordinary `nn.Module`s, each with a batch of inputs and labels."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (-1, 64)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cells = nn.LSTM(width, width, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.cells(x)[0]


def conv(before, after, side=3, stride=1, groups=1):
    return nn.Conv2d(
        before, after, side, stride, side // 2, groups=groups, bias=False
    ), nn.GroupNorm(8, after)


def text(body, batch, length, width, words):
    model = nn.Sequential(
        nn.Embedding(words, width), *body, nn.LayerNorm(width), nn.Linear(width, words)
    )
    return model, torch.randint(words, (batch, length)), torch.randint(words, (batch, length))


def images(stage, batch, side, width):
    layers = [*conv(3, width), nn.ReLU()]
    for w in (width, 2 * width, 4 * width):
        layers += [stage(w), *conv(w, 2 * w, stride=2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10))
    return model, torch.randn(batch, 3, side, side), torch.randint(10, (batch,))


def transformer(batch=16, length=64, width=256, layers=4, words=4096):
    return text([Block(width) for _ in range(layers)], batch, length, width, words)


def long_transformer(batch=2, length=1024, width=256, layers=2, words=512):
    return transformer(batch, length, width, layers, words)


def lstm(batch=32, length=48, width=192, words=1024):
    return text([Recurrent(width)], batch, length, width, words)


def resnet(batch=32, side=32, width=32):
    return images(lambda w: Residual(*conv(w, w), nn.ReLU(), *conv(w, w)), batch, side, width)


def mobilenet(batch=32, side=32, width=16):
    def stage(w):
        wide = 4 * w
        return Residual(
            *conv(w, wide, 1),
            nn.SiLU(),
            *conv(wide, wide, groups=wide),
            nn.SiLU(),
            *conv(wide, w, 1),
        )

    return images(stage, batch, side, width)


MODELS = {f.__name__: f for f in (transformer, long_transformer, lstm, resnet, mobilenet)}
