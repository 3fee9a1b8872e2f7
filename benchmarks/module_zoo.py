"""Torch models as users write them, each with its inputs."""

import torch
from torch import nn


def mlp(width=64, depth=3, inputs=16, outputs=1):
    sizes = [inputs, *[width] * depth]
    hidden = [each for size in sizes[:-1] for each in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class BasicBlock(nn.Module):
    def __init__(self, before, channels, stride):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(before, channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(channels),
        )
        self.skip = nn.Identity()
        if (before, stride) != (channels, 1):
            self.skip = nn.Sequential(nn.Conv2d(before, channels, 1, stride, bias=False), nn.BatchNorm2d(channels))

    def forward(self, x):
        return torch.relu(self.branch(x) + self.skip(x))


def resnet(channels=(8, 8, 16), classes=10):
    strides = [1 if before == after else 2 for before, after in zip((channels[0], *channels), channels, strict=False)]
    model = nn.Sequential(
        nn.Conv2d(3, channels[0], 3, padding=1, bias=False),
        nn.BatchNorm2d(channels[0]),
        nn.ReLU(),
        *map(BasicBlock, (channels[0], *channels), channels, strides),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels[-1], classes),
    )
    for each in model.modules():
        if isinstance(each, nn.Conv2d):
            nn.init.kaiming_normal_(each.weight, mode="fan_out", nonlinearity="relu")
    return model


class Transformer(nn.Module):
    def __init__(self, width=32, blocks=2, words=50, heads=4):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        block = nn.TransformerEncoderLayer(width, heads, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(block, blocks)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


class Recurrent(nn.Module):
    def __init__(self, width=16, kind=nn.LSTM):
        super().__init__()
        self.layers = kind(4, width, 2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.layers(x)[0][:, -1])


def gpt2(width=16, blocks=2, words=50):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": width, "n_layer": blocks, "n_head": 2, "n_positions": 16, "vocab_size": words}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def numbers(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def tokens(*shape):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(0))


ZOO = {
    "MLP": (mlp, numbers(4, 16)),
    "ResNet": (resnet, numbers(2, 3, 8, 8)),
    "transformer": (Transformer, tokens(2, 8)),
    "LSTM": (Recurrent, numbers(2, 8, 4)),
    "GPT-2": (gpt2, tokens(2, 8)),
}
