"""Exports a case to ONNX, once for inference and once for training."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.onnx import OnnxExporterError, TrainingMode
from zoo import Case, batch_norms, calibrate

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

    @property
    def failure(self) -> Path:
        """The file that records a failed export's error, so that later runs do not retry it."""
        return self.folder / "failure.txt"


def export(case: Case) -> None:
    """Writes both files. Batch norms stay as nodes, and only the inference file folds constants."""
    files, model, x = Files.of(case), case.model(), case.input()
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
            # The newer exporter would write batch norms that use their running statistics in training.
            if trains and batch_norms(model):
                raise
            write(dynamo=True, optimize=not trains)
    # Run the file once, because an exporter can write a graph with inconsistent shapes.
    onnxruntime.InferenceSession(files.model(trains=False)).run(None, {"x": x.numpy()})
    # Written last, to mark the export as complete.
    np.savez(files.inputs, x=x.numpy())
