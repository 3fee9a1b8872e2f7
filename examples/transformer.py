"""A small language model with two faults planted in its initialisation, for transformer.toml."""

import math

from torch import nn

WORDS, CONTEXT, HEADS = 1000, 8, 2


class Block(nn.Module):
    def __init__(self, width, blocks):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, HEADS, batch_first=True)
        self.up, self.act, self.down = nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width, bias=False)
        for last in (self.attn.out_proj, self.down):  # so that the sum of all the branches has a size near 1
            nn.init.normal_(last.weight, std=1 / math.sqrt(last.in_features * 2 * blocks))

    def forward(self, x):
        y = self.norm1(x)
        x = x + self.attn(y, y, y, need_weights=False)[0]
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width, blocks):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(CONTEXT, width)
        self.h = nn.ModuleList(Block(width, blocks) for _ in range(blocks))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS)

    def forward(self, input_ids):
        x = self.words(input_ids) + self.places.weight[: input_ids.shape[1]]
        for block in self.h:
            x = block(x)
        return {"logits": self.head(self.norm(x)), "last_hidden_state": x}


def transformer(width, blocks=6, faults=True):
    model = Transformer(width, blocks)
    if faults:
        nn.init.constant_(model.h[1].up.bias, -10.0)  # a dead layer: no unit of the ReLU after it ever fires
        nn.init.normal_(model.h[3].down.weight)  # an unscaled residual branch
    return model
