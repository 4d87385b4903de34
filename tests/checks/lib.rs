//! Checks that take any bytes as their input. The suite gives them seeded bytes, and `tests/fuzz` gives them libFuzzer's.
#![allow(missing_docs)]

pub mod calls;
#[cfg(feature = "onnx")]
pub mod onnx;
#[cfg(feature = "io")]
pub mod parsers;
