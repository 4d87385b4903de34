//! Times blobmath against other libraries (its peers). The script `run` starts this program once for each thread count.
//!
//! The first argument is the Python interpreter. Any others are filters: only rows whose names contain one of them run.
//! Each row prints a line of JSON to standard output, and a human-readable line to standard error.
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

/// Returns a blob of uniform random values between -1 and 1.
fn noise(shape: impl Into<Shape>, dtype: DType) -> Result<Blob> {
    let mut blob = Blob::zeros(shape, dtype)?;
    sample_uniform(-1, 1, &mut blob)?;
    Ok(blob)
}

fn values(blob: &Blob) -> Vec<f64> {
    blob.expr()
        .cast(DType::F64)
        .eval()
        .and_then(Blob::into_vec)
        .expect("any blob can be cast to f64")
}
