"""Exports a case to ONNX, once for inference and once for training."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import torch
from torch.onnx import OnnxExporterError, TrainingMode
from zoo import Case, calibrate

FOLDER = Path(__file__).parent / "target"


@dataclasses.dataclass(frozen=True)
class Files:
    folder: Path

    @staticmethod
    def of(case: Case) -> "Files":
        return Files(FOLDER / f"{case.source}-{case}".replace(" ", "-"))

    def model(self, trains: bool) -> Path:
        return self.folder / ("training.onnx" if trains else "inference.onnx")

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"


def export(case: Case) -> None:
    """The exporter for inference folds batch norms into convolutions. The one for training keeps them."""
    files, model, x = Files.of(case), case.model(), case.input()
    files.folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    calibrate(model, x)
    for trains in (False, True):
        write = functools.partial(
            torch.onnx.export,
            model.train(trains),
            (x,),
            files.model(trains),
            input_names=["x"],
            output_names=["y"],
        )
        # The tracing exporter takes a tenth of the time, but lacks some operators.
        try:
            write(dynamo=False, training=TrainingMode.PRESERVE, do_constant_folding=not trains)
        except OnnxExporterError:
            write(dynamo=True, optimize=not trains)
    # Written last, to mark the export as complete.
    np.savez(files.inputs, x=x.numpy())
