"""The PyTorch equivalents of the training jobs in `src/jobs`.

Each call takes one step on every batch, and returns the losses.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import twins
from common import Array, Peers, tensors
from models import loaded
from precisions import network
from torch import Tensor, nn
from torch.nn.utils import rnn


def steps(
    optimizer: torch.optim.Optimizer, loss_of: Callable[[int], Tensor], count: int
) -> Callable[[], Tensor]:
    def step(index: int) -> Tensor:
        loss = loss_of(index)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda: torch.stack([step(index) for index in range(count)])


def tagger(kind: Any, *arrays: Array) -> Peers:
    x, labels, lengths = tensors(*arrays[:3])
    width = x.shape[-1]
    model = nn.ModuleList([kind(width, width, batch_first=True), nn.Linear(width, 10)])
    loaded(model, arrays[3:])
    has_lengths = bool(lengths.min() < x.shape[2])

    def loss_of(index: int) -> Tensor:
        if has_lengths:
            packed = rnn.pack_padded_sequence(x[index], lengths[index], True, enforce_sorted=False)
            y, _ = rnn.pad_packed_sequence(model[0](packed)[0], True)
        else:
            y, _ = model[0](x[index])
        return F.cross_entropy(model[1](y).flatten(0, 1), labels[index, :, : y.shape[1]].flatten())

    return {"PyTorch": steps(torch.optim.Adam(model.parameters(), fused=True), loss_of, len(x))}


class Mixture(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    def forward(self, y: Tensor) -> Tensor:
        x = self.norm(y)
        gates = self.router(x).softmax(1)
        chosen = gates.topk(2, 1).indices
        for index, expert in enumerate(self.experts):
            rows = (chosen == index).any(1).nonzero()[:, 0]
            if len(rows) > 0:
                y = y.index_add(0, rows, expert(x[rows]) * gates[rows, index, None])
        return y


def mixture(batches: Array, *initial: Array) -> Peers:
    [x] = tensors(batches)
    model = loaded(nn.Sequential(*(Mixture(x.shape[-1], 8) for _ in range(16))), initial)
    adam = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    return {"PyTorch": steps(adam, lambda index: model(x[index]).square().mean(), len(x))}


def recommender(*arrays: Array) -> Peers:
    users, items, ratings, *weights = tensors(*arrays)
    tables = nn.ModuleList(nn.Embedding.from_pretrained(it, False, sparse=True) for it in weights)

    def loss_of(index: int) -> Tensor:
        guesses = (tables[0](users[index]) * tables[1](items[index])).mean(1)
        return F.mse_loss(guesses, ratings[index])

    return {
        "SparseAdam": steps(torch.optim.SparseAdam(tables.parameters(), 0.01), loss_of, len(users))
    }


def distilgpt2(dropout: float, *arrays: Array) -> Peers:
    ids, labels, lengths = tensors(*arrays)
    model: Any = copy.deepcopy(network("distilgpt2")[0].model).train()
    for block in model.transformer.h:
        block.attn.attn_dropout.p = dropout
    is_token = torch.arange(ids.shape[1]) < lengths[:, None]

    def loss_of(_: int) -> Tensor:
        logits = model(ids, attention_mask=is_token).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return {"PyTorch": steps(torch.optim.AdamW(model.parameters(), 1e-5, fused=True), loss_of, 1)}


def resnet18(*arrays: Array) -> Peers:
    x, labels = tensors(*arrays)

    def in_layout(layout: torch.memory_format) -> Callable[[], Tensor]:
        model, images = twins.ResNet(), x.to(memory_format=layout)
        model.load_state_dict(torch.load("resnet18.pth"))
        model.to(memory_format=layout)  # type: ignore[call-overload]
        sgd = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
        return steps(sgd, lambda _: F.cross_entropy(model(images), labels), 2)

    return {
        "PyTorch": in_layout(torch.contiguous_format),
        "PyTorch, channels last": in_layout(torch.channels_last),
    }


CASES: dict[str, Callable[..., Peers]] = {
    "LSTM_job": functools.partial(tagger, nn.LSTM),
    "GRU_job": functools.partial(tagger, nn.GRU),
    "mixture_job": mixture,
    "recommender_job": recommender,
    "distilgpt2_loss": functools.partial(distilgpt2, 0.0),
    "distilgpt2_job": functools.partial(distilgpt2, 0.1),
    "resnet18_job": resnet18,
}
