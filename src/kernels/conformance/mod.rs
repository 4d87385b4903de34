//! The conformance suite: checks any kernel table against `reference`, on seeded cases with sizes around every tile and
//! vector width.
//!
//! Most operations define their cases in their own files. The cases here are the ones that need the free functions.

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

/// Checks the kernels of `device` against `reference` on several thousand cases, and returns the number of cases.
///
/// The cases cover every operation, opcode and dtype, with special values and with operands that are transposed,
/// strided, reversed or broadcast. The memory around each output must stay untouched.
///
/// ```no_run
/// # use blobmath::*;
/// println!("{} cases agree", kernels::conformance(&Device::cpu())?);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// `Device` if the device cannot be opened, or if any case fails or gives a different result. The message lists the
/// first few failures.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(kernels::conformance(&"cpu:1".parse()?).unwrap_err().kind(), ErrorKind::Device);
/// # Ok::<(), Error>(())
/// ```
pub fn conformance(device: &Device) -> Result<usize> {
    conformance_part(device, 0, 1)
}

/// Splits the cases of [`conformance`] into `parts` equal shards, and runs shard number `part`, counting from 0.
///
/// This is useful on a device where most cases compile a kernel, since each shard can run in its own process.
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
