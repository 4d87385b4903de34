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

use crate::{
    base::{Result, ensure},
    context::Device,
    expr::op,
    harness::Harness,
};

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
    conformance_part(device, 0, 1)
}

/// Runs one of `parts` equal samples of the cases of [`conformance`], counted from 0. That suits a device on which
/// most cases compile a kernel: each part can have a process of its own.
///
/// ```
/// # use blobmath::*;
/// assert!(kernels::conformance_part(&Device::cpu(), 3, 100)? > 50);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`conformance`], and `Argument` unless `part` is below `parts`.
pub fn conformance_part(device: &Device, part: usize, parts: usize) -> Result<usize> {
    ensure!(part < parts, Argument, "conformance: the part is {part}, but must be below {parts}");
    let mut harness =
        Harness::new(device, [part, parts]).map_err(|error| error.during("conformance"))?;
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
