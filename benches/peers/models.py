"""The Python peers' cases for convolutional networks and transformers."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import huggingface_hub
import torch
import torch.nn.functional as F
import twins
from common import Array, Peers, jax_steps, onnx_session, tensors
from torch import Tensor, nn


def loaded(model: nn.Module, initial: tuple[Array, ...]) -> nn.Module:
    for parameter, values in zip(model.parameters(), tensors(*initial), strict=True):
        parameter.data.copy_(values)
    return model


def loss_of(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, -2), labels.flatten())


def steps(model: nn.Module, x: Tensor, labels: Tensor, is_compiled: bool) -> Callable[[], Tensor]:
    """Returns a training step: AdamW with gradient clipping for a GPT, and Adam for other
    models.
    """
    is_gpt = isinstance(model, twins.Gpt)
    forward = torch.compile(loss_of, fullgraph=True, dynamic=False) if is_compiled else loss_of
    optimizer = (torch.optim.AdamW if is_gpt else torch.optim.Adam)(model.parameters(), fused=True)

    def step() -> Tensor:
        loss = forward(model, x.to(labels.device, non_blocking=True), labels)
        optimizer.zero_grad()
        loss.backward()
        if is_gpt:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


def warmed(peers: Peers) -> Peers:
    for step in peers.values():
        step()
    return peers


def gradients(make: Callable[[], nn.Module]) -> Callable[..., Peers]:
    def case(x: Array, labels: Array, *initial: Array) -> Peers:
        model = loaded(make(), initial)
        each = torch.autograd.grad(loss_of(model, *tensors(x, labels)), list(model.parameters()))
        return {"PyTorch": lambda: torch.cat([gradient.flatten() for gradient in each])}

    return case


def jax_cross_entropy(logits: Any, labels: Any) -> Any:
    import jax

    return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def cnn_step(x: Array, labels: Array, *initial: Array) -> Peers:
    import jax

    def by_jax(weights: Any, x: Any, labels: Any) -> Any:
        for kernel, bias in weights[0:2], weights[2:4]:
            names = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=names)
            n, height, width, channels = x.shape
            x = (
                jax.nn.relu(x + bias)
                .reshape(n, height // 2, 2, width // 2, 2, channels)
                .max((2, 4))
            )
        x = jax.nn.relu(x.transpose(0, 3, 1, 2).reshape(n, -1) @ weights[4] + weights[5])
        return jax_cross_entropy(x @ weights[6] + weights[7], labels)

    def by_pytorch(layout: torch.memory_format, is_compiled: bool) -> Callable[[], Tensor]:
        model = loaded(twins.Cnn(28, 10), initial).to(memory_format=layout)  # type: ignore[call-overload]
        images, classes = tensors(x, labels)
        return steps(model, images.to(memory_format=layout), classes, is_compiled)

    turned = [it.transpose(2, 3, 1, 0) if it.ndim == 4 else it.T for it in initial]
    return warmed(
        {
            "PyTorch": by_pytorch(torch.contiguous_format, False),
            "PyTorch, channels last": by_pytorch(torch.channels_last, False),
            "torch.compile": by_pytorch(torch.channels_last, True),
            "JAX": jax_steps(by_jax, turned, [x.transpose(0, 2, 3, 1), labels]),
        }
    )


def gpt_step(ids: Array, labels: Array, *initial: Array) -> Peers:
    import jax

    def by_jax(weights: Any, ids: Any, labels: Any) -> Any:
        rest = iter(weights[2:])

        def linear(x: Any) -> Any:
            return x @ next(rest) + next(rest)

        def norm(x: Any) -> Any:
            return jax.nn.standardize(x, epsilon=1e-5) * next(rest) + next(rest)

        x = weights[0][ids] + weights[1]
        for _ in range(4):
            q, k, v = jax.numpy.split(linear(norm(x)).reshape(*ids.shape, 12, -1), 3, 2)
            x = x + linear(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
            x = x + linear(jax.nn.gelu(linear(norm(x)), approximate=False))
        return jax_cross_entropy(linear(norm(x)), labels)

    x, classes = tensors(ids, labels)
    turned = [*initial[:2], *(it.T for it in initial[2:])]
    return warmed(
        {
            "PyTorch": steps(loaded(twins.Gpt(65), initial), x, classes, False),
            "torch.compile": steps(loaded(twins.Gpt(65), initial), x, classes, True),
            "JAX": jax_steps(by_jax, turned, [ids, labels], decay=0.01, most=1.0),
        }
    )


def inference(model: nn.Module, x: Array) -> Peers:
    (image,) = tensors(x)
    # Standard output is reserved for the answers to the Rust side.
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(model.eval(), (image,), "model.onnx", input_names=["x"], verbose=False)
    session = onnx_session("model.onnx")
    model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    by_pytorch = torch.inference_mode()(lambda: model(image))
    return {"PyTorch": by_pytorch, "ONNX Runtime": lambda: session.run(None, {"x": x})[0]}


def resnet(x: Array) -> Peers:
    import safetensors.torch

    path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = twins.ResNet()
    model.load_state_dict(safetensors.torch.load_file(path))
    return inference(model, x)


def conv_stack(x: Array, strides: Array, *initial: Array) -> Peers:
    layers, channels = nn.Sequential(), x.shape[1]
    for stride, weight in zip(strides.tolist(), initial[::2], strict=True):
        outputs, each, size, _ = weight.shape
        layers.append(
            nn.Conv2d(channels, outputs, size, stride, size // 2, groups=channels // each)
        )
        layers.append(nn.ReLU(inplace=True))
        channels = outputs
    return inference(loaded(layers.append(nn.AdaptiveAvgPool2d(1)), initial), x)


def attention(q: Array, k: Array, v: Array, dy: Array | None = None) -> Peers:
    queries, keys, values = (it.requires_grad_(dy is not None) for it in tensors(q, k, v))

    def forward() -> Tensor:
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)

    if dy is None:
        return {"PyTorch": forward}
    upstream = tensors(dy)
    return {"PyTorch": lambda: torch.autograd.grad(forward(), (queries, keys, values), upstream)[1]}


def rotary(x: Array, angles: Array) -> Peers:
    rows, turns = tensors(x, angles)

    def turned() -> Tensor:
        (a, b), cos, sin = rows.chunk(2, -1), turns.cos(), turns.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return {"PyTorch": turned, "torch.compile": torch.compile(turned)}


def batch_norm(x: Array, dy: Array) -> Peers:
    image, upstream = tensors(x, dy)
    image.requires_grad_()

    def gradient() -> Tensor:
        return torch.autograd.grad(F.batch_norm(image, None, None, training=True), image, upstream)[
            0
        ]

    return {"PyTorch": gradient}


CASES: dict[str, Callable[..., Peers]] = {
    **{
        f.__name__: f
        for f in (cnn_step, gpt_step, resnet, conv_stack, attention, rotary, batch_norm)
    },
    "cnn_gradients": gradients(lambda: twins.Cnn(28, 10)),
    "gpt_gradients": gradients(lambda: twins.Gpt(65)),
}
