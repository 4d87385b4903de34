//! Checks any kernel table against `reference`, on seeded cases around every tile and lane border.
//!
//! Most operations have their cases in their own files. Those here need the free functions.

mod elementwise;
mod losses;
mod paged;
mod products;
mod quantized;
mod selection;
#[cfg(test)]
mod tests;

use crate::{base::Result, context::Device, expr::op, harness::Harness};

/// Runs several thousand calls on `device` and on `reference`, and returns how many there were.
///
/// They cover every operation, opcode and dtype, with special values and with operands that are
/// transposed, stepped, reversed or broadcast. The memory around each output must stay untouched.
///
/// ```
/// # use blobmath::*;
/// println!("{} cases agree", kernels::conformance(&Device::cpu())?);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// `Device` if it cannot be opened, or if any case fails or differs. The text lists the first few.
pub fn conformance(device: &Device) -> Result<usize> {
    let mut harness = Harness::new(device).map_err(|error| error.during("conformance"))?;
    let own = [
        elementwise::check,
        products::check,
        losses::check,
        selection::check,
        quantized::check,
        paged::check,
    ];
    own.into_iter().chain(op::CASES).for_each(|family| family(&mut harness));
    harness.verdict()
}
