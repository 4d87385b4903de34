//! Small, simple calls of free functions skip the planner and the `Call`. They must behave like all other calls.

use blobmath::{DType::*, *};

use crate::{common::*, heap::ALLOCATIONS};

#[test]
fn a_warm_small_call_allocates_nothing_on_the_heap() {
    on(&Device::cpu(), 2, || {
        let (x, mut y, mut sums) = (noise([9, 9], F32), noise([9, 9], F32), [0f32; 9]);
        let mut round = || {
            let before = ALLOCATIONS.get();
            axpy(0.5, &x, &mut y)?;
            gemm(1, 0.5, &x, x.t(), &mut y)?;
            update(&mut y, |y| y * 0.9 + x.expr().square() * 0.1)?;
            assign(&mut y, (dot(x.t(), &x) + x.slice(0, ..1)?).relu())?;
            softmax(1, x.t(), &mut y)?;
            mv_sum_row(1, 0, &y, &mut sums).map(|()| ALLOCATIONS.get() - before)
        };
        assert!(round()? > 0);
        round()?;
        assert_eq!(round()?, 0);
        Ok(())
    });
}

#[test]
fn short_calls_give_the_bits_of_a_table_without_a_fast_path() {
    type Call = fn(&Blob, &Blob, &mut Blob) -> Result<()>;
    let calls: [Call; 8] = [
        |x, _, y| axpy(0.3, x, y),
        |_, _, y| scale(0.3, y),
        |_, _, y| zero(y),
        |x, _, y| copy(x, y),
        |x, z, y| div(x, z, y),
        |x, _, y| scalar_sub(0.3, x, y),
        |x, _, y| tanh(x, y),
        |x, _, y| exp(x.slice(0, 1..)?, &mut y.slice_mut(0, ..x.len() - 1)?),
    ];
    for (dtype, len) in
        [F32, F64].into_iter().flat_map(|it| [1, 15, 16, 37, 4096, 4097].map(|len| (it, len)))
    {
        let [x, z, old] = [(); 3].map(|()| noise([len], dtype));
        for (index, call) in calls.iter().enumerate() {
            let [short, long] = [&Device::cpu(), &UNFUSED].map(|device| {
                let mut y = old.clone();
                let calls = on(device, 1, || call(&x, &z, &mut y).and_then(|()| current::stats()))
                    .kernel_calls;
                (bits(y), calls)
            });
            assert_eq!(short, long, "call {index} on {len} of {dtype}");
        }
    }
}

#[test]
fn a_short_call_sees_a_gpus_write_and_the_gpu_sees_its() {
    on_gpus(|gpu| {
        let mut x = m(F32);
        for device in [gpu, &Device::cpu(), &Device::cpu(), gpu, &Device::cpu(), gpu] {
            on(device, 1, || scale(2, &mut x).and_then(|()| x.prefetch()));
            on(gpu, 1, || x.prefetch());
        }
        assert_values(x, (1..=6).map(|value| value * 64));
    });
}
