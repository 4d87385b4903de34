//! Times blobmath beside its peers. `run` starts it once for each thread count.
//!
//! Arguments: the Python interpreter, then parts of row names to keep. Each row is a line of JSON on
//! standard output, and a line for people on standard error.
#![cfg_attr(not(feature = "crates"), allow(dead_code))]

#[cfg(feature = "crates")]
mod elementwise;
mod extensions;
mod imported;
mod jobs;
mod layers;
mod limits;
#[cfg(feature = "crates")]
mod minilm;
mod models;
mod networks;
mod operators;
mod precisions;
#[cfg(feature = "crates")]
mod products;
mod python;
mod row;
#[cfg(feature = "crates")]
mod training;

use anyhow::{Context as _, Result};
use blobmath::{Blob, DType, Shape, current, sample_uniform};
use row::Bench;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let python = arguments.next().context("start this with benches/peers/run")?;
    let bench =
        Bench::new(&python, std::env::var("BLOBMATH_THREADS")?.parse()?, arguments.collect())?;
    current::seed(0)?;
    #[cfg(feature = "crates")]
    for rows in [training::rows, products::rows, elementwise::rows, minilm::rows] {
        rows(&bench)?;
    }
    models::rows(&bench)?;
    layers::rows(&bench)?;
    imported::rows(&bench)?;
    jobs::rows(&bench)?;
    extensions::rows(&bench)?;
    operators::rows(&bench)?;
    precisions::rows(&bench)
}

/// Uniform between -1 and 1.
fn noise(shape: impl Into<Shape>, dtype: DType) -> Result<Blob> {
    let mut blob = Blob::zeros(shape, dtype)?;
    sample_uniform(-1, 1, &mut blob)?;
    Ok(blob)
}

fn values(blob: &Blob) -> Vec<f64> {
    blob.expr().cast(DType::F64).eval().and_then(Blob::into_vec).expect("any blob casts")
}
