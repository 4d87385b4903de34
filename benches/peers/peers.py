"""Runs the Python peers, each in its fastest variant. `src/python.rs` starts this script and
requests the timings.

A case takes NumPy operands, and returns a call for each peer. Each call returns its result.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import cores

# isort: split
import extensions
import huggingface_hub
import imported
import jobs
import models
import numexpr
import numpy as np
import operators
import precisions
import torch
import torch.nn.functional as F
from common import Array, Peers, jax_steps, onnx_session, tensors

aten = torch.ops.aten


def model_folder(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> str:
    files = ["*.json", "model.safetensors"]
    return str(huggingface_hub.snapshot_download(name, allow_patterns=files))


def minilm(ids: Array) -> Peers:
    import transformers

    model, ids = transformers.BertModel.from_pretrained(model_folder()).eval(), ids.astype(np.int64)
    model.pooler = None
    session = onnx_session(
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}

    def by_pytorch() -> torch.Tensor:
        with torch.inference_mode():
            return F.normalize(model(torch.from_numpy(ids)).last_hidden_state.mean(1))

    def by_onnx_runtime() -> Any:
        means = session.run(None, inputs)[0].mean(1)
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    return {"PyTorch": by_pytorch, "ONNX Runtime": by_onnx_runtime}


def training_step(x: Array, labels: Array, *initial: Array) -> Peers:
    images, classes = tensors(x, labels)

    def loss_of(weights: list[torch.Tensor]) -> torch.Tensor:
        hidden = torch.addmm(weights[1], images, weights[0]).relu_()
        hidden = torch.addmm(weights[3], hidden, weights[2]).relu_()
        return F.cross_entropy(torch.addmm(weights[5], hidden, weights[4]), classes)

    def stepper(forward: Callable[[list[torch.Tensor]], torch.Tensor]) -> Callable[[], Any]:
        weights = [tensor.requires_grad_() for tensor in tensors(*initial)]
        optimizer = torch.optim.Adam(weights, lr=1e-3, fused=True)

        def step() -> torch.Tensor:
            loss = forward(weights)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    peers = {
        "PyTorch": stepper(loss_of),
        "torch.compile": stepper(torch.compile(loss_of, fullgraph=True)),
        "JAX": jax_training_step(x, labels, initial),
    }
    for step in peers.values():
        step()
    return peers


def jax_training_step(x: Array, labels: Array, initial: tuple[Array, ...]) -> Callable[[], Any]:
    import jax

    def loss_of(weights: Any, images: Any, classes: Any) -> Any:
        hidden = jax.nn.relu(images @ weights[0] + weights[1])
        hidden = jax.nn.relu(hidden @ weights[2] + weights[3])
        return models.jax_cross_entropy(hidden @ weights[4] + weights[5], classes)

    return jax_steps(loss_of, list(initial), [x, labels])


def adam(initial: Array, gradient: Array) -> Peers:
    weights = tensors(initial)[0].requires_grad_()
    weights.grad = tensors(gradient)[0]
    optimizer = torch.optim.Adam([weights], lr=1e-3, fused=True)

    def step() -> torch.Tensor:
        optimizer.step()
        return weights.detach()

    return {"PyTorch": step}


def product(a: Array, b: Array) -> Peers:
    c = a @ b
    x, y, z = tensors(a, b, c)
    peers: Peers = {"NumPy": lambda: np.dot(a, b, out=c)}
    if b.shape[1] > 1:
        return peers | {"PyTorch": lambda: torch.mm(x, y, out=z)}
    vector, out = y[:, 0], z[:, 0]
    return peers | {"PyTorch": lambda: torch.mv(x, vector, out=out)}


def fused(formula: str) -> Callable[[Array, Array, Array], Peers]:
    def case(old: Array, a: Array, b: Array) -> Peers:
        # Literals would make numexpr compute in f64.
        scalars = {"b1": 0.9, "c1": 0.1, "b2": 0.999, "c2": 0.001, "eps": 1e-8}
        names = {"old": old, "a": a, "b": b} | {k: np.float32(v) for k, v in scalars.items()}
        return {"numexpr": lambda: numexpr.evaluate(formula, names, out=old)}

    return case


def on_a_matrix(
    with_torch: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any],
    with_numpy: Callable[[Array, Array, Array], Any] | None = None,
) -> Callable[[Array, Array, Array], Peers]:
    def case(x: Array, v: Array, y: Array) -> Peers:
        own = tensors(x, v, y)
        peers: Peers = {"PyTorch": lambda: with_torch(*own)}
        return peers | ({"NumPy": lambda: with_numpy(x, v, y)} if with_numpy else {})

    return case


def cross_entropy(x: Array, *_: Array) -> Peers:
    logits, labels = tensors(x)[0].requires_grad_(), torch.full((len(x),), 7)
    return {"PyTorch": lambda: torch.autograd.grad(F.cross_entropy(logits, labels), logits)[0]}


def swap_axis(x: Array, y: Array) -> Peers:
    source, target = tensors(x, y)
    return {
        "PyTorch": lambda: target.copy_(source.transpose(0, 2)),
        "NumPy": lambda: copy(x.swapaxes(0, 2), y),
    }


def add_take_grad(index: Array, src: Array, dst: Array) -> Peers:
    rows, source, table = tensors(index, src, dst)
    return {"PyTorch": lambda: table.index_add_(0, rows, source)}


def sort(keys: Array) -> Peers:
    unsorted, *out = tensors(keys, keys, np.arange(len(keys)))
    return {"PyTorch": lambda: torch.sort(unsorted, stable=True, out=(out[0], out[1]))[1]}


generator = np.random.default_rng(0)


def copy(x: Array, y: Array) -> Array:
    np.copyto(y, x)
    return y


CASES: dict[str, Callable[..., Peers]] = {
    **{
        f.__name__: f
        for f in (training_step, product, cross_entropy, swap_axis, add_take_grad, sort, minilm)
    },
    **imported.CASES,
    **jobs.CASES,
    **extensions.CASES,
    **operators.CASES,
    **models.CASES,
    **precisions.CASES,
    "rms_norm": on_a_matrix(lambda x, _, y: F.rms_norm(x, x.shape[1:], eps=1e-5)),
    "adam": adam,
    "adam_mean": fused("old * b1 + a * c1"),
    "adam_mean_square": fused("old * b2 + a * a * c2"),
    "adam_weights": fused("old - a / (sqrt(b) + eps) * c2"),
    "copy": on_a_matrix(lambda x, _, y: y.copy_(x), lambda x, _, y: copy(x, y)),
    "transpose": on_a_matrix(lambda x, _, y: y.copy_(x.T), lambda x, _, y: copy(x.T, y)),
    "axpy": on_a_matrix(lambda x, _, y: y.add_(x, alpha=0.5)),
    "add_row": on_a_matrix(lambda _, v, y: y.add_(v), lambda _, v, y: np.add(y, v, out=y)),
    "add_column": on_a_matrix(
        lambda x, _, y: y.add_(x[:, :1]), lambda x, _, y: np.add(y, x[:, :1], out=y)
    ),
    "sum_rows": on_a_matrix(
        lambda x, _, y: torch.sum(x, 0, out=y), lambda x, _, y: x.sum(0, out=y)
    ),
    "sum_columns": on_a_matrix(
        lambda x, _, y: torch.sum(x, 1, out=y), lambda x, _, y: x.sum(1, out=y)
    ),
    "exp": on_a_matrix(lambda x, _, y: torch.exp(x, out=y), lambda x, _, y: np.exp(x, out=y)),
    "tanh": on_a_matrix(lambda x, _, y: torch.tanh(x, out=y), lambda x, _, y: np.tanh(x, out=y)),
    "log": on_a_matrix(lambda x, _, y: torch.log(x, out=y), lambda x, _, y: np.log(x, out=y)),
    "sigmoid": on_a_matrix(lambda x, _, y: torch.sigmoid(x, out=y)),
    "gelu": on_a_matrix(lambda x, _, y: aten.gelu.out(x, out=y)),
    "softmax": on_a_matrix(lambda x, _, y: torch.softmax(x, 1, out=y)),  # type: ignore[call-overload]
    "layer_norm": on_a_matrix(lambda x, _, y: F.layer_norm(x, x.shape[1:])),
    "uniform": on_a_matrix(
        lambda x, _, y: y.uniform_(), lambda x, _, y: generator.random(dtype=y.dtype, out=y)
    ),
    "gaussian": on_a_matrix(
        lambda x, _, y: y.normal_(), lambda x, _, y: generator.standard_normal(dtype=y.dtype, out=y)
    ),
}


def load(index: int, dtype: str, shape: list[int], is_transposed: bool) -> Array:
    numpy_dtype = f"{dtype[0]}{int(dtype[1:]) // 8}"
    return np.fromfile(str(index)).reshape(shape).astype(numpy_dtype, "F" if is_transposed else "C")


def main() -> None:
    peers: Peers = {}
    for request in map(json.loads, sys.stdin):
        if "case" in request:
            operands = (load(index, *it) for index, it in enumerate(request["operands"]))
            peers = CASES[request["case"]](*operands)
            for name, call in peers.items():
                with cores.of_peer(name):
                    result = call()
                is_tensor = isinstance(result, torch.Tensor)
                np.asarray(result.double() if is_tensor else result, np.float64).tofile(name)
            print(json.dumps(list(peers)), flush=True)
        elif "export" in request:
            print(json.dumps(precisions.export(request["export"])), flush=True)
        elif "download" in request:
            print(json.dumps(model_folder(request["download"])), flush=True)
        else:
            with cores.of_peer(request["peer"]):
                call, start = peers[request["peer"]], time.perf_counter()
                for _ in range(request["times"]):
                    call()
                print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
