//! Kernels stay within their operands, memory stays flat, and positions have more than 32 bits.

use std::sync::atomic::Ordering::Relaxed;

use blobmath::{DType::*, Reducer::*, *};

use crate::{
    common::*,
    environment::rerun,
    heap::{HELD, LARGEST},
};

#[cfg(target_os = "linux")]
mod guard_pages {
    use std::{env, os::unix::process::ExitStatusExt, process::Command};

    use super::*;

    #[test]
    #[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
    fn no_kernel_touches_one() {
        let levels =
            if cfg!(target_arch = "x86_64") { &["sse2", "avx2", "avx512"][..] } else { &[""] };
        for (level, side) in levels.iter().flat_map(|level| [(level, "end"), (level, "start")]) {
            let variables = [("GUARD", side), ("BLOBMATH_SIMD", level), ("ROUNDS", "40")];
            rerun(
                &variables,
                &["--include-ignored", "random_calls_on_the_cpu", "each_length_beside_one"],
            );
        }
    }

    /// A blob from a `Vec` has no slack.
    fn tight(shape: [usize; 2], dtype: DType) -> Result<Blob> {
        let len = shape[0] * shape[1];
        match dtype {
            F32 => Blob::from_vec(shape, vec![1f32; len]),
            F64 => Blob::from_vec(shape, vec![1f64; len]),
            _ => Blob::from_vec(shape, vec![f16::ONE; len]),
        }
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn each_length_beside_one() -> Result<()> {
        for (n, dtype) in (1..=130).flat_map(|n| [F32, F64, F16].map(|dtype| (n, dtype))) {
            let (m, k) = (1 + n * 5 % 17, 1 + n * 3 % 37);
            let [a, b, turned, mut c, mut row, mut column] =
                [[m, k], [k, n], [n, k], [m, n], [1, n], [m, 1]]
                    .map(|it| tight(it, dtype).unwrap());
            gemm(1, 0, &a, &b, &mut c)?;
            gemm(1, 1, &a, turned.t(), &mut c)?;
            assert_values(&c, vec![2.0 * k as f64; m * n]);
            gemv(1, 0, &c, &row, &mut column)?;
            gemv(1, 1, c.t(), &column, &mut row)?;
            copy(b.t(), &mut tight([n, k], dtype)?)?;
            softmax(1, &b, &mut tight([k, n], dtype)?)?;
            mv_sum_row(1, 0, &b, &mut row)?;
            update(&mut c, |c| (c * 0.5 + &row).tanh().layer_norm(1.0))?;
            axpy(2, row.clone(), &mut row)?;
            assert_values(&row, vec![3.0 * k as f64; n]);
        }
        Ok(())
    }

    #[test]
    fn a_stray_read_does() {
        for side in ["end", "start"] {
            let mut reader = Command::new(env::current_exe().unwrap());
            let output =
                reader.args(["--ignored", "read_outside"]).env("GUARD", side).output().unwrap();
            assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
        }
    }

    #[test]
    #[ignore = "the other tests here run it"]
    #[allow(unsafe_code)]
    fn read_outside() {
        let Ok(side) = env::var("GUARD") else { return };
        let values = std::hint::black_box(vec![0f32; 5]);
        // SAFETY: there is none: the process is meant to die here.
        unsafe {
            values.as_ptr().wrapping_offset(if side == "end" { 5 } else { -1 }).read_volatile()
        };
    }
}

#[test]
fn a_kernel_without_memory_for_its_scratch_writes_nothing() {
    type Call = fn(&Blob, &mut Blob) -> Result<()>;
    let calls: [Call; 5] = [
        |x, y| gemm(1, 1, x, x, y),
        |x, y| update(y, |y| (dot(x.t(), x) * y).relu()),
        |x, y| assign(y, dot(x, x.t()).cast(y.dtype())),
        |x, y| assign(y, x.t().expr().layer_norm(1.0)),
        |x, y| assign(y, (0..200).fold(x.expr(), |sum, _| sum + x.t())),
    ];
    for (call, dtype) in calls.into_iter().flat_map(|it| [(it, F32), (it, F16)]) {
        let (x, mut y, mut refusals) = (noise([300, 300], dtype), noise([300, 300], dtype), 0);
        // A new thread has no scratch yet, and gets a little more memory each time.
        for largest in (17..26).map(|power| 1 << power) {
            let before = bits(&y);
            let starved = || {
                on(&Device::cpu(), 2, || {
                    LARGEST.set(largest);
                    let outcome = call(&x, &mut y);
                    LARGEST.set(usize::MAX);
                    Ok(outcome)
                })
            };
            let outcome = std::thread::scope(|scope| scope.spawn(starved).join().unwrap());
            if outcome.is_ok() {
                break;
            }
            assert_error(outcome, ErrorKind::OutOfMemory, &[]);
            assert_eq!(bits(&y), before);
            refusals += 1;
        }
        assert!(refusals < 9 && (refusals > 0 || call as usize != calls[0] as usize));
    }
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn a_million_operations_on_changing_shapes_leave_memory_flat() {
    rerun(&[], &["--ignored", "run_a_million_operations"]);
}

/// A size from 1 to `end` that changes with each round. Each `shift` gives another sequence.
fn size_for(round: usize, shift: u32, end: u64) -> usize {
    1 + (((round as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) % end) as usize
}

#[test]
#[ignore = "the other tests here run it, alone in a process"]
fn run_a_million_operations() -> Result<()> {
    let (mut kept, mut peaks) = (Blob::zeros([1], F32)?, [0; 4]);
    for round in 0..200_000usize {
        let draw = |shift, end| size_for(round, shift, end);
        let shape = if round % 1000 == 0 {
            [draw(20, 500), draw(40, 500)]
        } else {
            [draw(20, 24), draw(40, 100)]
        };
        let x = Blob::full(shape, 1f32)?;
        kept.resize([shape[0]; 2])?;
        gemm(1, 0, &x, x.t(), &mut kept)?;
        update(&mut kept, |it| (it.t() * round).softmax(0))?;
        assert_eq!(x.expr().reduce_all(Sum).item()?, x.len() as f64);
        // These take more plans than a context keeps.
        assert_eq!(x.expr().cumsum(1).reduce_all(Max).item()?, shape[1] as f64);
        // Leave out the buffer cache, which has its own limit and fills up as new sizes occur.
        let stats = current::stats()?;
        let peak = &mut peaks[round / 50_000];
        *peak = (HELD.load(Relaxed) - (stats.bytes_cached + stats.bytes_live) as usize).max(*peak);
    }
    let stats = current::stats()?;
    println!("{peaks:?} bytes beside the buffers\n{stats}");
    assert!(peaks[3] < peaks[0] + (256 << 10), "{peaks:?}");
    assert!(
        stats.allocations < 1000 && stats.bytes_cached + stats.bytes_live < 32 << 20,
        "{stats}"
    );
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo test --release training_steps_on -- --ignored --nocapture"]
fn a_hundred_thousand_training_steps_on_changing_batches_leave_memory_flat() -> Result<()> {
    let mut model = [nn::Linear::new(8, 16)?, nn::Linear::new(16, 4)?];
    let (mut adamw, mut peaks) = (optim::Optimizer::adamw(&model, 1e-3)?.clip_norm(1.0)?, [0; 5]);
    for step in 0..100_000usize {
        // More shapes than a context keeps plans for.
        let draw = |shift, end| size_for(step, shift, end);
        let mut x = Blob::zeros([draw(20, 64), draw(40, 64), 8], F32)?;
        sample_gaussian(0, 1, &mut x)?;
        adamw.step(&mut model, |[hidden, out]| {
            out.forward(hidden.forward(&x).gelu())
                .cross_entropy(-1, x.expr().slice(-1, ..4).argmax(-1))
        })?;
        peaks[step / 20_000] = peaks[step / 20_000].max(HELD.load(Relaxed));
    }
    let stats = current::stats()?;
    println!("{peaks:?} bytes on the heap\n{stats}");
    assert!(stats.plans > 10_000 && peaks[4] < peaks[0] + peaks[0] / 20, "{peaks:?}");
    Ok(())
}

#[test]
#[ignore = "takes 9 GiB: cargo test --release past_32_bits -- --ignored"]
#[cfg(target_pointer_width = "64")]
fn sums_copies_and_indices_reach_past_32_bits() -> Result<()> {
    const WIDTH: usize = 65_537;
    const LEN: usize = WIDTH * WIDTH;
    let marks = [(5, 2u8), ((1 << 31) + 1, 3), ((1 << 32) + 5, 7), (LEN - 1, 9)];
    let mut x = Blob::full([LEN], 1u8)?;
    marks.into_iter().try_for_each(|(at, mark)| x.as_mut_slice().map(|x| x[at] = mark))?;
    let sum = |x: Expr| x.reduce_all(Sum).item();
    assert_eq!(sum(x.expr())?, (LEN + 17) as f64);
    assert_eq!(x.expr().reduce_all(ArgMax).item()?, (LEN - 1) as f64);
    let square = x.reshape([WIDTH; 2])?;
    for axis in [0, 1] {
        let sums = square.clone().expr().reduce(Sum, &[axis]).eval()?.into_vec::<u64>()?;
        assert_eq!((sums[WIDTH - 1], sums.iter().sum()), (WIDTH as u64 + 8, LEN as u64 + 17));
    }

    let (positions, mut picked) = (marks.map(|(at, _)| at as u64), [0u8; 4]);
    take(Bounds::Check, positions, &x, &mut picked)?;
    assert_eq!(picked, [2, 3, 7, 9]);
    assert_eq!(x.view().index(0, (1 << 32) + 5)?.item()?, 7.0);

    let mut y = x.to_blob()?;
    assert!(y.as_slice::<u8>()? == x.as_slice::<u8>()?);
    copy(x.view().step(0, -1)?, &mut y)?;
    take(Bounds::Check, positions.map(|at| LEN as u64 - 1 - at), &y, &mut picked)?;
    assert_eq!((picked, sum(y.expr())?), ([2, 3, 7, 9], (LEN + 17) as f64));
    copy(square.t()?, &mut y)?;
    take(
        Bounds::Check,
        marks.map(|(at, _)| (at % WIDTH * WIDTH + at / WIDTH) as u64),
        &y,
        &mut picked,
    )?;
    assert_eq!((picked, sum(y.expr())?), ([2, 3, 7, 9], (LEN + 17) as f64));

    index_fill([1u64 << 32], [40u8], &mut x)?;
    add_take_grad(Bounds::Wrap, [-1i64], [10u8], &mut x)?;
    let x = x.as_slice::<u8>()?;
    assert_eq!([x[0], x[1 << 32], x[LEN - 1]], [1, 40, 19]);
    Ok(())
}
