"""The bf16 and int8 cases: published models on PyTorch, OpenVINO and ONNX Runtime."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import imported
import networks
import safetensors.torch
import torch
from common import Array, Peers, onnx_session, openvino_call, tensors
from models import loss_of
from torch import Tensor, nn


@functools.cache
def network(name: str) -> networks.Network:
    with contextlib.redirect_stdout(sys.stderr):
        return networks.ALL[name]()


def export(name: str) -> str:
    if name.endswith(".onnx"):
        return imported.export(name)
    if name.endswith(".pth"):
        torch.save(network(name.removesuffix(".pth"))[0].state_dict(), name)
        return str(Path(name).resolve())
    _, weights, batch = network(name)
    arrays = {key: it.detach().clone().contiguous() for key, it in (weights | batch).items()}
    path = Path(f"{name}.safetensors").resolve()
    safetensors.torch.save_file(arrays, path)
    return str(path)


def to_onnx(name: str, model: nn.Module, x: Tensor) -> str:
    import onnx

    path = f"{name}.onnx"
    if not Path(path).exists():
        # Standard output is reserved for the answers to the Rust side.
        with contextlib.redirect_stdout(sys.stderr):
            torch.onnx.export(model.eval(), (x,), path, input_names=["x"], verbose=False)
        # The quantiser runs shape inference again, and rejects the shapes in the file.
        graph = onnx.load(path)
        del graph.graph.value_info[:]
        onnx.save(graph, path)
    return path


def onnx_int8(path: str, x: Array, is_calibrated: bool = False) -> Callable[[], Any]:
    """Quantises as ONNX Runtime's manual advises: dynamically for transformers, and statically
    for convolutional networks.
    """
    from onnxruntime import quantization

    class Once(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self) -> dict[str, Array] | None:
            return next(self.batches, None)

    with contextlib.redirect_stdout(sys.stderr):
        if is_calibrated:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                path, "int8.onnx", Once(), per_channel=True, activation_type=unsigned
            )
        else:
            quantization.quantize_dynamic(path, "int8.onnx", op_types_to_quantize=["MatMul"])
    session = onnx_session("int8.onnx")
    return lambda: session.run(None, {"x": x})[0]


def serving(name: str, precision: str) -> Peers:
    model, _, batch = network(name)
    x = batch["input"]
    path = to_onnx(name, model, x)
    peers: Peers = {"OpenVINO": openvino_call(path, x.numpy())}
    if precision == "int8":
        return peers | {"ONNX Runtime, int8": onnx_int8(path, x.numpy(), name == "resnet50")}
    narrow = copy.deepcopy(model).bfloat16()
    if x.ndim == 4:
        narrow = narrow.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    narrow_x = x.bfloat16() if x.is_floating_point() else x
    return peers | {"PyTorch": torch.inference_mode()(lambda: narrow(narrow_x))}


def steps(name: str) -> Peers:
    initial, _, batch = network(name)
    x, labels = batch["input"], batch["labels"]
    if x.ndim == 4:
        initial = initial.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.to(memory_format=torch.channels_last)

    def stepper(forward: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> Callable[[], Tensor]:
        model = copy.deepcopy(initial).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step() -> Tensor:
            with torch.autocast("cpu", torch.bfloat16):
                loss = forward(model, x, labels)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            return loss.detach()

        return step

    compiled = torch.compile(loss_of, dynamic=False)
    return {"PyTorch's autocast": stepper(loss_of), "torch.compile": stepper(compiled)}


def linear(x: Array, weights: Array) -> str:
    layer = nn.Linear(weights.shape[1], weights.shape[0], bias=False)
    rows, layer.weight.data = tensors(x, weights)
    Path("linear.onnx").unlink(missing_ok=True)
    return to_onnx("linear", layer, rows[None])


def bf16_product(x: Array, weights: Array) -> Peers:
    a, b = (it.bfloat16() for it in tensors(x, weights))
    out = torch.empty(len(a), len(b), dtype=torch.bfloat16)
    return {
        "PyTorch": lambda: torch.mm(a, b.T, out=out),
        "OpenVINO": openvino_call(linear(x, weights), x[None]),
    }


def int8_product(x: Array, weights: Array) -> Peers:
    return {"ONNX Runtime, int8": onnx_int8(linear(x, weights), x[None])}


CASES: dict[str, Callable[..., Peers]] = {
    "bf16_product": bf16_product,
    "int8_product": int8_product,
    **{
        f"{name}_{precision}": functools.partial(serving, name, precision)
        for name in ("minilm", "dinov2", "whisper", "resnet50")
        for precision in ("bf16", "int8")
    },
    **{
        f"{name}_bf16_step": functools.partial(steps, name)
        for name in ("distilgpt2", "resnet18", "gpt")
    },
}
