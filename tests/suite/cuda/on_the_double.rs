//! Tests that run with the CUDA test double loaded. The double aborts on any misuse, copies memory and multiplies
//! matrices, but runs no kernel.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_char},
    fs, thread,
    time::{Duration, Instant},
};

use blobmath::{DType::*, ErrorKind, nn::*, optim::Optimizer, *};
use libloading::Library;

use super::cuda;
use crate::{
    common::*,
    gpu::{each_forced_kernel, each_kernel},
};

/// How often this thread has called a function of the double.
fn calls(function: &CStr) -> u64 {
    // SAFETY: that is the double's function and its type.
    unsafe {
        let double = Library::new("libcuda.so.1").unwrap();
        double.get::<extern "C" fn(*const c_char) -> u64>("double_calls").unwrap()(
            function.as_ptr(),
        )
    }
}

/// Counts how often `work` calls each of `functions`.
fn count<const N: usize>(functions: [&CStr; N], work: impl FnOnce() -> Result<()>) -> [u64; N] {
    let before = functions.map(calls);
    work().unwrap();
    std::array::from_fn(|at| calls(functions[at]) - before[at])
}

/// Widened on the CPU, since the double runs no kernel.
fn values(of: impl AsView) -> Vec<f64> {
    on(&Device::cpu(), 1, || Ok(crate::common::values(of)))
}

/// Returns small integers, whose matrix products are exact in any dtype.
fn whole(shape: impl Into<Shape>, dtype: DType) -> Blob {
    on(&Device::cpu(), 1, || (noise(shape, dtype).expr() * 2).round().eval())
}

#[test]
#[ignore = "needs the double"]
fn every_kernel_for_f32() {
    assert!(cuda(0).describe().starts_with("Test Double, sm_90"));
    on(&cuda(0), 1, || each_kernel(F32).and_then(|_| current::synchronize()));
}

#[test]
#[ignore = "needs the double"]
fn every_kernel_for_f64() {
    on(&cuda(0), 1, || each_kernel(F64).and_then(|_| current::synchronize()));
}

#[test]
#[ignore = "needs the double"]
fn every_forced_kernel() {
    on(&cuda(0), 1, || {
        let (mut cache, tokens) = (KvCache::new(1, [1, 5], F16, 512)?, noise([260, 1, 5], F32));
        let mut sequence = cache.sequence(&[]);
        // With this few queries, the keys are split into chunks.
        cache.step(&mut [(&mut sequence, &[0; 260])], |it| {
            Ok([it.attend(&tokens, &tokens, &tokens, None)])
        })?;
        each_forced_kernel().and_then(|_| current::synchronize())
    });
}

#[test]
#[ignore = "needs the double"]
fn a_large_launch_waits_for_its_own_kernel_alone() {
    let is_specialised = |file: std::io::Result<fs::DirEntry>| {
        let text = String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).into_owned();
        text.contains("\"convolve.cl\"").then(|| text.contains("#define IS_SPECIALISED 1"))
    };
    let (x, w) = (whole([4, 32, 32, 32], F32), whole([16, 32, 3, 3], F32));
    on(&cuda(0), 1, || x.conv(&w, Slide::new()).eval());
    let files = fs::read_dir(env::var("BLOBMATH_KERNEL_CACHE").unwrap()).unwrap();
    assert_eq!(Vec::from_iter(files.filter_map(is_specialised)), [true]);
}

#[test]
#[ignore = "needs the double"]
fn large_calls_reach_cublas() {
    let (x, image, filters) =
        (whole([73, 32], F32), whole([1, 48, 16, 16], F32), whole([48, 48, 3, 3], F32));
    let (weights, heads) = on(&Device::cpu(), 1, || {
        Ok((Quantized::new(&x, Encoding::Q4_0)?, whole([4, 128, 64], BF16)))
    });
    on(&cuda(0), 1, || {
        let products = |result: Expr| {
            // In the double, the plain GEMM calls the strided batched GEMM, so this counts both.
            count([c"cublasGemmStridedBatchedEx"], || result.eval().map(drop))[0]
        };
        assert_eq!(products(weights.linear(&x)), 1);
        assert_eq!(products(weights.linear(x.slice(0, ..72)?)), 0);
        assert_eq!(products(image.conv(&filters, Slide::new().padding(1))), 1);
        assert_eq!(products(image.conv(filters.slice(0, ..8)?, Slide::new())), 0);
        assert_eq!(products(heads.attention(&heads, &heads, Attend::new())), 2);
        Ok(())
    });
}

#[test]
#[ignore = "needs the double"]
fn no_step_waits_for_the_device() {
    on(&cuda(0), 1, || {
        let (mut weights, rows, mut state) =
            (noise([3, 3], F32), noise([4, 2, 3], F32), noise([8, 3], F32));
        let (mut sgd, tokens) =
            (Optimizer::sgd(&weights, 0.1)?.clip_norm(1.0)?, noise([5, 1, 32], F32));
        let packed = on(&Device::cpu(), 1, || {
            let matrix = |encoding| Quantized::new(noise([3, 32], F32), encoding);
            Ok([
                matrix(Encoding::Q5_0)?,
                matrix(Encoding::I8)?,
                Quantized::from_bytes([1, 32], Encoding::IQ4_NL, &[0; 18])?,
            ])
        });
        let mut cache = KvCache::new(1, [1, 32], I8, 128)?;
        let (mut first, mut second) = (cache.sequence(&[]), cache.sequence(&[]));
        let mut step = |at: usize| {
            sgd.step(&mut weights, |w| {
                let ([last], []) = scan([rows.expr().index(0, 0)], [&rows], |[h], [x]| {
                    ([(h.matmul(w) + x).tanh()], [])
                });
                last.sum(..)
            })?;
            update(&mut state, |state| state.slice_scatter(0, at, &weights))?;
            cache
                .step(&mut [(&mut first, &[0; 3]), (&mut second, &[1; 2])], |step| {
                    let attended = step.attend(&tokens, &tokens, &tokens, None);
                    Ok(packed.each_ref().map(|it| it.linear(&attended)))
                })
                .map(drop)
        };
        step(0)?;
        // An update's check for NaN is read four updates later, so these three steps have nothing to wait for.
        let waits = [c"cuStreamSynchronize", c"cuCtxSynchronize", c"cuEventSynchronize"];
        assert_eq!(count(waits, || (1..4).try_for_each(&mut step)), [0; 3]);
        Ok(())
    });
}

#[test]
#[ignore = "needs the double"]
fn one_launch_updates_all_parameters() {
    on(&cuda(0), 1, || {
        let mut model = Vec::from_iter((2..152).map(|len| noise([len], F32)));
        let mut adam = Optimizer::adam(&model, 0.1)?;
        let mut launches = 0;
        for _ in 0..2 {
            adam.backward(&model, concat(0, &model).square().sum(..))?;
            [launches] = count([c"cuLaunchKernel"], || adam.update(&mut model));
        }
        // The check for NaN takes one launch for each gradient, and a few more.
        assert!(launches < model.len() as u64 + 10, "{launches}");
        Ok(())
    });
}

#[test]
#[ignore = "needs the double"]
fn the_precision_picks_the_compute_type() {
    let fine = 1.0 + 0.5f32.powi(9) + 0.5f32.powi(20);
    let [a, b] = [fine, 1.0].map(|value| Blob::from_vec([2, 2], vec![value; 4]).unwrap());
    for (precision, factor) in
        [(Precision::F32, fine), (Precision::Tf32, 1.0 + 0.5f32.powi(9)), (Precision::Bf16, 1.0)]
    {
        let mut context = Context::builder(cuda(0)).precision(precision).build().unwrap();
        assert_eq!(
            values(context.run(|| dot(&a, &b).eval()).unwrap()),
            [2.0 * f64::from(factor); 4]
        );
    }
}

#[test]
#[ignore = "needs the double"]
fn idle_caches_make_room() {
    let large = || Blob::zeros([150 << 20], U8).map(drop);
    let mut idle = Context::new(cuda(0)).unwrap();
    idle.run(large).unwrap();
    let mut limited = Context::builder(cuda(0)).memory_limit(1).build().unwrap();
    assert_error(limited.run(large), ErrorKind::OutOfMemory, &["memory limit"]);
    assert!(idle.run(current::stats).unwrap().bytes_cached >= 150 << 20);
    on(&cuda(0), 1, large);
    assert_eq!(idle.run(current::stats).unwrap().bytes_cached, 0);
}

#[test]
#[ignore = "needs the double"]
fn a_launch_does_not_wait_for_its_own_kernel() {
    let kernels = || fs::read_dir(env::var("BLOBMATH_KERNEL_CACHE").unwrap()).unwrap().count();
    on(&cuda(0), 1, || {
        let mut x = m(I16);
        scale(3, &mut x)?;
        let (before, start) = (kernels(), Instant::now());
        let launches = || {
            while kernels() == before {
                assert!(start.elapsed() < Duration::from_secs(600), "nothing was compiled");
                scale(3, &mut x)?;
            }
            (0..300).try_for_each(|_| scale(3, &mut x))
        };
        assert_eq!(count([c"cuModuleLoadData"], launches), [0]);
        Ok(())
    });
}

#[test]
#[ignore = "needs the double"]
fn only_a_sticky_error_loses_the_device() {
    let (fault, mut x) = (env::var("DOUBLE_FAULT").unwrap(), m(F32));
    on(&cuda(0), 1, || {
        let mut fail_with = |status| {
            fs::write(&fault, status).unwrap();
            let outcome = scale(2, &mut x);
            fs::remove_file(&fault).map(|()| outcome).unwrap()
        };
        // No version of CUDA defines this error code.
        assert_error(
            fail_with("12345"),
            ErrorKind::Device,
            &["cuLaunchKernel failed with error 12345"],
        );
        current::synchronize()?;
        let lost = ["lost until the program starts again", "CUDA_ERROR_ILLEGAL_ADDRESS"];
        assert_error(fail_with("700"), ErrorKind::Device, &lost);
        assert_error(current::synchronize(), ErrorKind::Device, &lost);
        assert_error(Context::new(cuda(0)), ErrorKind::Device, &lost);
        Ok(())
    });
    assert_values(x, 1..=6);
}

#[test]
#[ignore = "needs the double"]
fn a_launch_that_was_held_back_fails_its_own_plan() {
    let (fault, x, w) = (env::var("DOUBLE_FAULT").unwrap(), m(F32), whole([3, 3], F32));
    on(&cuda(0), 1, || {
        [&x, &w].into_iter().try_for_each(Blob::prefetch)?;
        // cuBLAS has not run this product before, so the preceding launch is issued in the middle of the plan.
        let step = || dot(x.exp(), &w).eval();
        fs::write(&fault, "12345").unwrap();
        let outcome = step();
        fs::remove_file(&fault).unwrap();
        assert_error(outcome, ErrorKind::Device, &["cuLaunchKernel failed with error 12345"]);
        step().map(drop)
    });
}

/// The tests in this module may share a process.
mod together {
    use super::*;

    #[test]
    #[ignore = "needs the double"]
    fn the_applications_context_stays_current() {
        let x = m(F32);
        let square = on(&cuda(0), 1, || dot(&x, x.t()).eval());
        assert_values(square, [14, 32, 32, 77]);
        let [pushes, pops] = [c"cuCtxPushCurrent_v2", c"cuCtxPopCurrent_v2"].map(calls);
        assert!(pushes > 0 && pushes == pops);
    }

    #[test]
    #[ignore = "needs the double"]
    fn cublas_takes_strided_heads_grouped_heads_and_vast_batches() {
        let (heads, shared, many) =
            (whole([5, 4, 3, 2], F32), whole([5, 3, 1, 2, 4], F32), whole([70_000, 1, 2], F32));
        let (groups, heads) = (whole([5, 4, 3, 2, 2], F32), heads.view().swap_axes(1, 2).unwrap());
        for (a, b, products) in [
            (heads.clone(), heads.swap_axes(2, 3).unwrap(), 3),
            (groups.view().permute(&[0, 2, 3, 1, 4]).unwrap(), shared.view(), 6),
            (many.view(), many.view().swap_axes(1, 2).unwrap(), 2),
        ] {
            let (product, mut got) = (|| dot(&a, &b).eval(), None);
            let functions = [c"cublasGemmStridedBatchedEx", c"cuLaunchKernel"];
            let counts =
                on(&cuda(0), 1, || Ok(count(functions, || product().map(|it| got = Some(it)))));
            assert_eq!(counts, [products, 0]);
            assert!(values(got.unwrap()) == values(on(&Device::cpu(), 1, product)));
        }
    }

    #[test]
    #[ignore = "needs the double"]
    fn a_narrow_layer_needs_no_wide_scratch() {
        let (x, w, bias) = (whole([64, 2], BF16), whole([2, 64], BF16), whole([64], BF16));
        on(&cuda(0), 1, || {
            let (mut y, functions) =
                (Blob::zeros([64, 64], BF16)?, [c"cublasGemmEx", c"cuLaunchKernel"]);
            [&x, &w, &bias].into_iter().try_for_each(Blob::prefetch)?;
            current::reset_stats()?;
            assert_eq!(count(functions, || assign(&mut y, dot(&x, &w) + &bias)), [1, 1]);
            assert_eq!(count(functions, || assign(&mut y, (dot(&x, &w) + &bias).relu())), [1, 2]);
            assert_eq!(current::stats()?.allocations, 0);
            // The double runs no kernel, so the bias is never written and the product is added to the old contents of
            // `y`.
            assert_eq!(values(y), values(on(&Device::cpu(), 1, || (dot(&x, &w) * 2).eval())));
            Ok(())
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn cublas_gets_every_transpose_right() {
        let sizes = [[2, 5, 4, 3], [1, 1, 4, 3], [1, 5, 1, 3], [3, 5, 4, 1], [1, 1, 1, 6]];
        for ([batch, m, n, k], transposes, dtype) in sizes
            .into_iter()
            .flat_map(|size| (0..8).flat_map(move |bits| FLOATS.map(|dtype| (size, bits, dtype))))
        {
            // Each matrix is padded, so that its leading dimension differs from its size.
            let stored = |bit: u8, [rows, columns]: [usize; 2]| {
                let [rows, columns] =
                    if transposes >> bit & 1 == 1 { [columns, rows] } else { [rows, columns] };
                (noise([batch, rows, columns + 2], dtype).expr() * 4).round().eval().unwrap()
            };
            let swap = |bit: u8| if transposes >> bit & 1 == 1 { 1 } else { 2 };
            let (a, b, c) = (stored(0, [m, k]), stored(1, [k, n]), stored(2, [m, n]));
            let [got, expected] = [cuda(0), Device::cpu()].map(|device| {
                let mut c = c.clone();
                on(&device, 1, || {
                    let (a, b) = (
                        a.slice(2, 2..)?.swap_axes(swap(0), 2)?,
                        b.slice(2, 2..)?.swap_axes(swap(1), 2)?,
                    );
                    batch_gemm(2, -1, a, b, &mut c.slice_mut(2, 2..)?.swap_axes(swap(2), 2)?)
                });
                values(c)
            });
            assert_eq!(
                got, expected,
                "{batch} x {m}x{n}x{k}, transposes {transposes:03b}, {dtype}"
            );
        }
    }

    #[test]
    #[ignore = "needs the double"]
    fn transfers_go_round_the_staging_ring() {
        on(&cuda(0), 1, || {
            let column: Vec<f64> = (0..1_500_001).map(f64::from).collect();
            let mut doubled = vec![0.0; column.len()];
            outer_product(&column, [2.0], &mut doubled)?;
            assert!(column.iter().zip(doubled).all(|(x, doubled)| 2.0 * x == doubled));
            Ok(())
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn each_step_of_a_blobs_life_may_be_on_a_new_thread() {
        fn on_a_new_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
            thread::scope(|scope| scope.spawn(work).join().unwrap())
        }
        let (x, mut context) = (m(F32), on_a_new_thread(|| Context::new(cuda(0)).unwrap()));
        let square = on_a_new_thread(|| context.run(|| dot(&x, x.t()).eval().unwrap()));
        let again = on_a_new_thread(|| on(&cuda(0), 1, || dot(&square, &square).eval()));
        on_a_new_thread(|| drop(context));
        on_a_new_thread(|| assert_values(&again, [1220, 2912, 2912, 6953]));
        on_a_new_thread(|| drop((x, square, again)));
    }

    #[test]
    #[ignore = "needs the double"]
    fn faults_are_errors() {
        assert_error(Context::new(cuda(2)), ErrorKind::Device, &["CUDA has 2 devices", "cuda:0"]);
        assert_error(
            Context::new(cuda(1)),
            ErrorKind::Device,
            &["no NVRTC suits sm_10", "no longer supports this GPU"],
        );
        let refusal = on(&cuda(0), 1, || Ok(Blob::zeros([1 << 30], U8)));
        assert_error(refusal, ErrorKind::OutOfMemory, &["1073741824 bytes", "evict"]);
    }
}

mod graphs {
    use super::*;

    fn power<'a>(x: &'a Blob, w: &'a Blob) -> Expr<'a> {
        (0..4).fold(x.expr(), |x, _| dot(x, w))
    }

    #[test]
    #[ignore = "needs the double"]
    fn give_the_results_of_plain_launches() {
        let (xs, w) = (
            [3, 5, 7].map(|by| on(&Device::cpu(), 1, || (m(F32).expr() * by).eval())),
            whole([3, 3], F32),
        );
        let results = |device: &Device| {
            on(device, 1, || {
                let step = |x| power(x, &w).eval().map(values);
                xs.iter().cycle().take(9).map(step).collect::<Result<Vec<_>>>()
            })
        };
        assert_eq!(results(&cuda(0)), results(&Device::cpu()));
        assert!(calls(c"cuStreamBeginCapture_v2") > 1);
    }

    #[test]
    #[ignore = "needs the double"]
    fn of_a_warm_plan_are_one_launch() {
        let (x, w) = (m(F32), whole([3, 3], F32));
        on(&cuda(0), 1, || {
            let mut y = m(F32);
            let mut steps = |by: i32| {
                (0..5).try_for_each(|_| assign(&mut y, (power(&x, &w).relu() * by).exp()))
            };
            let functions =
                [c"cuGraphLaunch", c"cuGraphExecUpdate_v2", c"cuLaunchKernel", c"cublasGemmEx"];
            steps(2)?;
            assert_eq!(count(functions, || steps(2)), [5, 0, 0, 0]);
            assert_eq!(count(functions, || steps(3)), [5, 1, 1, 4]);
            Ok(())
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn are_safe_beside_threads_that_share_buffers() {
        let (x, w) = (m(F32), whole([3, 3], F32));
        let expected = values(on(&Device::cpu(), 1, || power(&x, &w).eval()));
        let steps = || {
            (0..200).try_for_each(|_| power(&x, &w).eval().map(|y| assert_eq!(values(y), expected)))
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| on(&cuda(0), 1, steps)))));
    }
}
