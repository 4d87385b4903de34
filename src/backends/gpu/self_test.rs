//! Checks a device's prelude against known values, once, when the device is first opened.
//!
//! The prelude's instructions differ for each driver and GPU generation, and a wrong instruction would silently corrupt
//! results.

use half::{bf16, f16};

use super::{
    catalogue::text,
    driver::{Driver, THREADS},
    source,
};
use crate::base::{Result, ensure};

/// The name of each check, in the order of the failure bits in `source/self_test.cl`.
const CHECKS: [&str; 7] = [
    "kernel arguments",
    "warp shuffles",
    "conversions to f16",
    "conversions to bf16",
    "conversions from f16",
    "dot products of bytes",
    "the high halves of products",
];

const ARGUMENT: u64 = 0x0123_4567_89ab_cdef;

/// Edge cases: rounding ties in both 16-bit types, the overflow and underflow thresholds of `f16`, and the extremes of
/// `f32`.
const EDGES: [f32; 10] = [
    -0.0,
    1.0 + 1.0 / 2048.0,
    1.0 + 3.0 / 2048.0,
    1.0 + 1.0 / 256.0,
    1.0 + 3.0 / 256.0,
    65519.0,
    65520.0,
    3e-8,
    f32::MAX,
    f32::NEG_INFINITY,
];

pub fn run(driver: &dyn Driver) -> Result<()> {
    let columns = Vec::from_iter((0..THREADS).map(column));
    let rows = (0..columns[0].len()).flat_map(|row| columns.iter().map(move |it| it[row]));
    let (table, mut failures) = (Vec::from_iter(rows), [0u32; THREADS]);
    let kernel = driver.compile(&source::standalone(driver.properties(), text!("self_test")))?;
    let (memory, stream) = (driver.allocate(size_of_val(&table[..]))?, driver.stream()?);
    stream.upload(bytemuck::cast_slice(&table), &*memory)?;
    stream.launch(kernel, 1, &[&*memory], &[ARGUMENT])?;
    stream.download(&*memory, bytemuck::cast_slice_mut(&mut failures))?;

    let has_failed = |bit: &usize| failures.iter().any(|it| it >> bit & 1 == 1);
    let failed = Vec::from_iter((0..CHECKS.len()).filter(has_failed).map(|bit| CHECKS[bit]));
    ensure!(
        failed.is_empty(),
        Device,
        "{} is refused, since it gives wrong results for {}: update its driver, or use another device",
        driver.properties().name,
        failed.join(", ")
    );
    Ok(())
}

/// One thread's column of the table: its failure bits, its two inputs, and its expected results. The failure bits start
/// out set, in case the kernel does not run.
fn column(thread: usize) -> [u32; 8] {
    let [mixed, y] = [0x9e37_79b9u32, 0x85eb_ca6b].map(|it| it.wrapping_mul(thread as u32 + 1));
    let exponent = 100 + thread as u32 % 48;
    let x = EDGES.get(thread).map_or(mixed & 0x807f_ffff | exponent << 23, |it| it.to_bits());
    // The bits of a NaN are unspecified, so make the `f16` in `y` finite.
    let y = if f16::from_bits(y as u16).is_nan() { y ^ 0x0400 } else { y };
    let bytes = x.to_le_bytes().into_iter().zip(y.to_le_bytes());
    let dot: i32 = bytes.map(|(x, y)| i32::from(x as i8) * i32::from(y as i8)).sum();
    [
        u32::MAX,
        x,
        y,
        f16::from_f32(f32::from_bits(x)).to_bits().into(),
        bf16::from_f32(f32::from_bits(x)).to_bits().into(),
        f16::from_bits(y as u16).to_f32().to_bits(),
        (dot + thread as i32).cast_unsigned(),
        ((u64::from(x) * u64::from(y)) >> 32) as u32,
    ]
}
