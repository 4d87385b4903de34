//! [`Container`], the interface of the formats that hold several arrays.

use std::collections::BTreeMap;

use super::value::Value;
use crate::{
    base::{DType, Encoding, Result, Shape, error},
    blob::Blob,
    quantized::Quantized,
};

/// One open file, whose members are identified by their position in it. Errors name the member.
pub trait Container: Send {
    fn shape(&mut self, position: usize) -> Result<Shape>;
    /// `fp8` is the dtype that 8-bit floats are widened to, if any.
    fn dtype(&mut self, position: usize, fp8: Option<DType>) -> Result<DType>;
    fn load(&mut self, position: usize, fp8: Option<DType>) -> Result<Blob>;

    /// The typed metadata, if the format has any.
    fn values(&mut self) -> Result<BTreeMap<String, Value>> {
        Ok(BTreeMap::new())
    }

    fn encoding(&mut self, position: usize, fp8: Option<DType>) -> Result<Encoding> {
        encoding_of(self.dtype(position, fp8)?)
    }

    /// The default loads the whole array first. Safetensors and GGUF override it to read a few rows at a time.
    fn load_quantized(
        &mut self,
        position: usize,
        fp8: Option<DType>,
        encoding: Encoding,
    ) -> Result<Quantized> {
        Quantized::of(self.load(position, fp8)?.view(), encoding)
    }
}

pub fn encoding_of(dtype: DType) -> Result<Encoding> {
    Encoding::of_floats(dtype).ok_or_else(|| {
        error!(DType, "the array is {dtype}, but only f32, f16 and bf16 have an encoding")
    })
}
