"""Exports ResNet-18 and MiniLM to ONNX, and computes their gradients with PyTorch."""

from collections.abc import Callable
from typing import Any

import onnx_models
import torch
from common import Array, Peers, tensors

RESNET = "resnet18.a1_in1k"


def export(name: str) -> str:
    """Exports a model and returns the file's path. `name` has the form `MODEL-EXPORTER.onnx`."""
    model, exporter = name.removesuffix(".onnx").split("-")
    if model == "minilm":
        return str(onnx_models.exported_minilm(1, 1, exporter)[0])
    return str(onnx_models.images(RESNET, 1, exporter)[0])


def gradients(build: Callable[[], Any]) -> Callable[..., Peers]:
    """Makes a case for the gradients of the output's dot product with `direction`. The
    parameters are sorted by name.
    """

    def case(direction: Array, *inputs: Array) -> Peers:
        model = build().eval()
        parameters = [it for _, it in sorted(model.named_parameters())]

        def run() -> torch.Tensor:
            loss = (model(*tensors(*inputs)) * torch.from_numpy(direction)).sum()
            all = torch.autograd.grad(loss, parameters, allow_unused=True)
            return torch.cat([it.flatten() for it in all if it is not None])

        return {"PyTorch": run}

    return case


CASES = {
    "resnet18_gradients": gradients(lambda: onnx_models.classifier(RESNET)),
    "minilm_gradients": gradients(onnx_models.encoder),
}
