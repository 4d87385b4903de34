//! ONNX models, written from text. `tests/onnx` checks each operator against the standard's cases and ONNX Runtime.

mod files;
mod patterns;
mod running;
mod training;

use blobmath::{onnx::Model, *};
use blobmath_tests::onnx::{self as fuzz, text};

const CLASSIFIER: &str = "fixtures/onnx/classifier.onnx";

fn load(lines: &str) -> Result<Model> {
    Model::from_bytes(&text::model(lines, &[]))
}

/// The output `y`, for the input `x`.
fn run(model: &Model, x: &Blob) -> Result<Blob> {
    model.run([("x", x)], ["y"]).map(|[y]| y)
}
