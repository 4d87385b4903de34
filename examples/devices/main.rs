//! Lists this machine's devices, checks a device's kernels against the reference, or benchmarks a device.

mod bench;

use std::process::ExitCode;

use anstream::{eprintln, println};
use blobmath::{Context, Device, Result, kernels};
use clap::Parser;

/// Lists the available devices, and explains why CUDA or OpenCL is unavailable. Can also check or benchmark a device.
#[derive(Parser)]
#[command(name = "devices")]
struct Options {
    /// Run the conformance cases, which compare every kernel of this device with the reference implementation
    #[arg(long, value_name = "DEVICE")]
    check: Option<Device>,
    /// Split the conformance cases into this many equal shards, and check only one shard
    #[arg(long, default_value_t = 1, requires = "check")]
    parts: usize,
    /// Index of the shard to check, starting at 0
    #[arg(long, default_value_t = 0, requires = "parts")]
    part: usize,
    /// Benchmark this device: matrix products, memory-bound operations, training steps, layers of large models and
    /// launch overhead
    #[arg(long, value_name = "DEVICE")]
    bench: Option<Device>,
    /// Use small sizes for a slow device: 4 MiB arrays and 256³ matrix products instead of 1 GiB and 4096³
    #[arg(long, requires = "bench")]
    small: bool,
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(Options { check, parts, part, bench, small }: Options) -> Result<()> {
    if check.is_none() && bench.is_none() {
        return list();
    }
    if let Some(device) = check {
        let cases = kernels::conformance_part(&device, part, parts)?;
        println!(
            "{device} ({}) agrees with the reference device in all {cases} cases",
            device.describe()
        );
    }
    if let Some(device) = bench {
        Context::new(device.clone())?.pin()?;
        println!("{device} ({})", device.describe());
        bench::run(small)?;
    }
    Ok(())
}

fn list() -> Result<()> {
    let present = Device::all();
    for device in &present {
        println!("{device:<12}{}", device.describe());
    }
    for name in ["cuda", "opencl"] {
        let device: Device = name.parse()?;
        if !present.contains(&device) {
            println!("{device:<12}absent: {}", device.describe());
        }
    }
    println!("{:<12}{}", "auto", "auto".parse::<Device>()?);
    Ok(())
}
