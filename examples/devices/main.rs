//! Lists the devices of this machine, checks one, or times one.

mod bench;

use std::process::ExitCode;

use anstream::{eprintln, println};
use blobmath::{Context, Device, Result, kernels};
use clap::Parser;

/// Lists the devices that are present, and why the others are not.
#[derive(Parser)]
#[command(name = "devices")]
struct Options {
    /// Compare every kernel of this device with the reference
    #[arg(long, value_name = "DEVICE")]
    check: Option<Device>,
    /// Check only one of this many equal samples of the cases
    #[arg(long, default_value_t = 1, requires = "check")]
    parts: usize,
    /// Which of those samples to check, counted from 0
    #[arg(long, default_value_t = 0, requires = "parts")]
    part: usize,
    /// Time products, streaming work, training steps, layers of large models and a launch on this device
    #[arg(long, value_name = "DEVICE")]
    bench: Option<Device>,
    /// Time 4 MiB and 256³ instead of 1 GiB and 4096³, for a slow device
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
        println!("{device} ({}) agrees with reference in all {cases} cases", device.describe());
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
