//! What the formats that hold several arrays have in common.

use crate::{
    base::{DType, Result, Shape},
    blob::Blob,
};

/// One open file, whose members go by their positions in it. Errors name the member.
pub trait Container: Send {
    fn shape(&mut self, position: usize) -> Result<Shape>;
    /// `fp8` is the dtype that 8-bit floats are widened to, if any.
    fn dtype(&mut self, position: usize, fp8: Option<DType>) -> Result<DType>;
    fn load(&mut self, position: usize, fp8: Option<DType>) -> Result<Blob>;
}
