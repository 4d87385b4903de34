use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc,
    thread,
};

use blobmath::{DType::*, ErrorKind::*, *};

use crate::common::*;

fn reference() -> Context {
    Context::new("reference".parse().unwrap()).unwrap()
}

fn device_name() -> String {
    current::device().unwrap().to_string()
}

#[test]
fn devices_parse_print_and_describe_themselves() {
    assert_eq!(" CPU:0\n".parse::<blobmath::Device>().unwrap().to_string(), "cpu");
    assert!(blobmath::Device::all().contains(&"auto".parse().unwrap()));
    assert!(on(&blobmath::Device::cpu(), 3, current::describe).ends_with(", 3 threads"));
    assert_error(
        "tpu".parse::<blobmath::Device>(),
        Device,
        &["\"tpu\"", "present: cpu, reference"],
    );
    assert_error("cpu:x".parse::<blobmath::Device>(), Device, &["whole number"]);
    assert_error(Context::new("cpu:1".parse().unwrap()), Device, &["cpu:1", "present: cpu"]);
    let builder = || Context::builder(blobmath::Device::cpu());
    assert_error(builder().threads(0).build(), Argument, &["thread budget"]);
    assert_error(builder().cores(&[]).build(), Argument, &["cores"]);
}

#[test]
fn a_pin_holds_for_its_thread_alone() -> Result<()> {
    let context = reference();
    let pinned = thread::spawn(|| context.pin().map(|()| device_name())).join().unwrap()?;
    assert_eq!([pinned, device_name()], ["reference", "cpu"]);
    Ok(())
}

#[test]
fn runs_nest_and_a_panic_restores_the_outer_context() -> Result<()> {
    let mut inner = Context::new(blobmath::Device::cpu())?;
    reference().run(|| {
        assert_eq!(inner.run(device_name), "cpu");
        assert!(
            catch_unwind(AssertUnwindSafe(|| inner.run(|| resume_unwind(Box::new(()))))).is_err()
        );
        assert_eq!(device_name(), "reference");
        assert_error(reference().pin(), Argument, &["pin", "inside"]);
    });
    assert_eq!(inner.run(device_name), "cpu");
    reference().pin()
}

#[test]
#[cfg_attr(windows, ignore = "Windows drops thread-locals in another order")]
fn a_call_after_the_threads_context_is_gone_is_an_error() {
    struct Late(mpsc::Sender<Result<()>>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.0.send(scale(2, &mut [1.0])).unwrap();
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    let (sender, outcome) = mpsc::channel();
    // Thread-locals are dropped in the reverse order of their first use.
    thread::spawn(|| (LATE.set(Some(Late(sender))), device_name()));
    assert_error(outcome.recv().unwrap(), Device, &["scale", "destroyed"]);
}

#[test]
fn blobs_outlive_their_context_and_its_thread() {
    for device in PRESENT.iter() {
        let blob = thread::spawn(|| on(device, 1, || (&m(F32) * 2).eval())).join().unwrap();
        assert_values(blob, [2, 4, 6, 8, 10, 12]);
    }
}

#[test]
fn a_warm_loop_allocates_no_buffer() {
    on_every_device(|| {
        let x = noise([40, 40], F32);
        let round = || {
            let _value = (dot(&x, &x).softmax(1) - x.expr().reduce(Reducer::Mean, &[0])).eval()?;
            current::stats().map(|stats| stats.allocations)
        };
        assert_eq!(round()?, round()?);
        Ok(())
    });
}

#[test]
fn the_cache_empties_itself_before_memory_runs_out() -> Result<()> {
    Context::builder(blobmath::Device::cpu()).memory_limit(10_000).build()?.run(|| {
        drop(Blob::zeros([6000], U8)?);
        let mut kept = Blob::full([2000], 1f32)?;
        assert_eq!(current::stats()?.bytes_cached, 0);
        assert_error(Blob::zeros([6000], U8), OutOfMemory, &["6000 bytes", "10000"]);
        let turn = |x: Expr<'static>| x.reshape([40, 50]).t().reshape([2000]);
        assert_error(update(&mut kept, turn), OutOfMemory, &["update"]);
        assert_eq!(kept.as_slice::<f32>()?, [1.0; 2000]);
        Ok(())
    })
}

#[test]
fn a_profile_lists_each_kernel_with_its_shapes_and_its_line_or_label() -> Result<()> {
    let x = m(F32);
    Context::builder(blobmath::Device::cpu()).profile(true).build()?.run(|| {
        drop(filled([1000], F64, 0));
        current::reset_stats()?;
        let first = line!();
        (0..3).try_for_each(|_| scale(2, &mut [1.0]))?;
        let product = dot(&x, x.t());
        current::label("head", || product.softmax(1)).eval()?;
        x.var(1, 0).eval()?;
        assert!(scale(0.5, &mut [1]).is_err());

        let stats = current::stats()?;
        let (table, at) = (stats.to_string(), |line| format!("{}:{}", file!(), first + line));
        let rows = table.lines().skip_while(|line| !line.starts_with("operation")).skip(1);
        let without_times = |line: &str| {
            let words: Vec<&str> = line.split_whitespace().collect();
            [&words[..3], &words[6..]].concat().join(" ")
        };
        let rows = Vec::from_iter(rows.map(without_times));
        for row in [
            format!("scale eval 3 GB/s f64 (1,) {}", at(1)),
            format!("eval matmul 1 GFLOP/s f32 (2,3) (3,2) {}", at(2)),
            "eval softmax 1 GB/s f32 (2,2) head".into(),
            format!("eval reduce 1 GB/s f32 (2,3) to (2,1) {}", at(4)),
            format!("eval sum_squares 1 GB/s f32 (2,3) to (2,1) {}", at(4)),
        ] {
            assert!(rows.contains(&row), "{row} is not in\n{table}");
        }
        assert!(
            rows.len() == 5 && (stats.bytes_live + 1..8000).contains(&stats.bytes_peak),
            "{table}"
        );
        Ok(())
    })
}

/// The worked example in the header of the engine's `fuse.rs`.
#[test]
fn a_linear_layer_with_normalised_rows_takes_four_kernel_calls() -> Result<()> {
    let (x, w, b) = (noise([64, 128], F32), noise([128, 256], F32), noise([256], F32));
    Context::builder(blobmath::Device::cpu()).profile(true).build()?.run(|| {
        let h = (dot(&x, &w) + &b).relu();
        (&h / h.clone().square().sum(keepdims(1)).sqrt()).eval()?;

        let stats = current::stats()?;
        let table = stats.to_string();
        let rows = table.lines().skip_while(|line| !line.starts_with("operation")).skip(1);
        let mut kernels = Vec::from_iter(rows.flat_map(|row| row.split_whitespace().nth(1)));
        kernels.sort();
        assert_eq!(kernels, ["eval", "eval", "matmul", "reduce"], "{table}");
        assert_eq!(stats.kernel_calls, 4, "{table}");
        Ok(())
    })
}
