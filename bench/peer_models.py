"""Lockstep's ready-made models in PyTorch, with the same tensor names."""

from typing import TypeAlias

import torch
from torch import Tensor, nn
from workloads import Workload

Carried: TypeAlias = tuple[Tensor, ...] | Tensor | None


class RecurrentModel(nn.Module):
    def __init__(self, workload: Workload, vocabulary: int) -> None:
        super().__init__()
        cell = nn.LSTM if workload.model == "lstm" else nn.GRU
        self.embedding = nn.Embedding(vocabulary, workload.embed)
        self.rnn = cell(workload.embed, workload.hidden, num_layers=workload.layers, batch_first=True)
        self.head = nn.Linear(workload.hidden, vocabulary)

    def forward(self, ids: Tensor, carried: Carried) -> tuple[Tensor, Carried]:
        hidden, last = self.rnn(self.embedding(ids), carried)
        return self.head(hidden), last.detach() if torch.is_tensor(last) else tuple(map(Tensor.detach, last))


class DecoderBlock(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        thirds = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        by_head = [third.unflatten(-1, (self.heads, -1)).transpose(1, 2) for third in thirds]
        attended = nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Decoder(nn.Module):
    def __init__(self, workload: Workload, vocabulary: int) -> None:
        super().__init__()
        width = workload.embed
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(workload.seq_len, width)
        self.blocks = nn.ModuleList(
            DecoderBlock(width, workload.hidden, workload.heads) for _ in range(workload.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor, carried: Carried) -> tuple[Tensor, Carried]:
        x = self.embedding(ids) + self.position.weight
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)), carried


def language_model(workload: Workload, vocabulary: int) -> nn.Module:
    return (Decoder if workload.model == "gpt" else RecurrentModel)(workload, vocabulary)


def fashion_cnn() -> nn.Module:
    """That of examples/fashion_mnist.cpp."""
    stages = [
        layer
        for inputs, outputs in ((1, 32), (32, 64))
        for layer in (nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(2), nn.ReLU())
    ]
    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 1024), nn.ReLU(), nn.Dropout(0.4), nn.Linear(1024, 10)]
    return nn.Sequential(*stages, *head)
