//! Defines a custom kernel table (a back end). It wraps the CPU's table and counts the multiply-adds of every matrix
//! product.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anstream::println;
use blobmath::{
    Blob, Context, Device, Result, dot,
    kernels::{self, Call, Kernels, op},
};

static MULTIPLY_ADDS: AtomicUsize = AtomicUsize::new(0);

struct Counting(Box<dyn Kernels>);

impl Kernels for Counting {
    /// Forwards every other method, such as `supports`, to the CPU's table, so that no operation loses its kernel.
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.0)
    }

    fn run(&self, mut call: Call) -> Result<()> {
        if call.operation::<op::Matmul>().is_some() {
            let depth = call.inputs()[0].shape().last().unwrap_or(&0);
            MULTIPLY_ADDS.fetch_add(call.output().len() * depth, Relaxed);
        }
        self.0.run(call)
    }
}

fn main() -> Result<()> {
    let device =
        kernels::register("counting", |setup| Ok(Counting(kernels::open(&Device::cpu(), setup)?)))?;
    Context::new(device.clone())?.pin()?;

    let x = Blob::full([8, 100], 0.1f32)?;
    dot(&x, x.t()).relu().eval()?;
    println!("{} multiply-adds", MULTIPLY_ADDS.load(Relaxed));
    println!(
        "{} conformance cases agree with the reference device",
        kernels::conformance(&device)?
    );
    Ok(())
}
