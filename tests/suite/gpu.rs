//! The GPU kernels under tools that watch them, and the GPU tables' faults.

use std::{fs, path::Path};

use blobmath::{DType::*, ErrorKind, Reducer::*, *};

use crate::{common::*, environment::rerun};

/// A small case of each kernel, with ragged sizes. It reads no value back.
pub fn each_kernel(dtype: DType) -> Result<Vec<Blob>> {
    let (x, y, long) = (noise([35, 18], dtype), noise([18, 5], dtype), noise([9001], dtype));
    let (mut grad, mut table, mut gaussian) = (x.clone(), y.clone(), y.clone());
    let (mut keys, mut order) = (noise([70], dtype), Blob::zeros([70], I32)?);
    let (mut best, mut positions) = (Blob::zeros([35, 2], dtype)?, Blob::zeros([35, 2], I64)?);
    let (labels, options) =
        (range(-1, 34, 1, 1).eval()?, Loss::default().ignore_label(-1).bounds(Bounds::Wrap));
    let loss = cross_entropy(options.smoothing(0.1), &x, &labels, &mut grad)?;
    add_take_grad(Bounds::Wrap, &labels, x.slice(1, 2..7)?, &mut table)?;
    take(Bounds::Clip, labels.slice(0, ..9)?, &y, &mut gaussian.slice_mut(0, ..9)?)?;
    sample_gaussian(0, 1, &mut gaussian.slice_mut(0, 9..)?)?;
    sample_permutation(&mut order)?;
    sort_by_key(Order::Descending, &mut keys, &mut order)?;
    top_k(2, &x, &mut best, &mut positions)?;
    // These axes cannot be merged, so their layout takes more words than fit in a kernel's argument.
    let cube = long.slice(0, ..1024)?.reshape([2; 10])?.permute(&[9, 8, 7, 6, 5, 4, 3, 2, 1, 0])?;
    let expressions = [
        (&long * 2).gelu().gt(0.5).select(&long, 1),
        (0..10).fold(cube.clone().expr(), |sum, _| sum + &cube),
        x.t() + 1,
        (dot(&x, &y) + y.view().index(0, 0)?).relu(),
        dot(&x, y.view().step(1, -2)?),
        dot(&long, &long) / 9001,
        long.expr().reduce_all(ArgMin),
        x.expr().square().reduce(Mean, &[0]),
        long.expr().log_softmax(0),
        x.expr().softmax(0).softmax_grad(options, &labels),
        x.expr().layer_norm(0.1),
    ];
    let mut values = expressions.into_iter().map(Expr::eval).collect::<Result<Vec<_>>>()?;
    let (image, weights) = (noise([2, 5, 4, 3], dtype), noise([6, 5, 2, 2], dtype));
    let (thin, tall) = (image.slice(1, ..2)?, noise([517, 17], dtype));
    let narrow = thin.conv(weights.slice(0, ..3)?.slice(1, ..2)?, Slide::new()).square().mean(..);
    let row = y.expr().softmax(1).log_softmax(1).layer_norm(0.1).rms_norm(0.1).exp().mean(..);
    values.extend(eval_all([
        narrow.grad(&image),
        narrow.grad(&weights),
        row.grad(&y),
        tall.expr().softmax(0),
    ])?);
    values.extend(eval_all(long.expr().slice(0, ..1100).top_k(0, 3))?);
    let features = image.conv(&weights, Slide::new().padding(1)).max_pool([2, 2]).avg_pool([1, 2]);
    let rows = x.expr().slice(0, ..5) / 4;
    let both = features.sum(..) / 16
        + rows.clone().attention(&rows, &rows, Attend::new().causal()).mean(..);
    values.extend(eval_all([both.grad(&image), both.grad(&weights), both.grad(&x), both])?);
    let (weights, inputs) = (Expr::from(noise([3, 256], F32)) / 16, noise([2, 256], F32));
    for encoding in [Encoding::F16, Encoding::BF16, Encoding::Q5_K, Encoding::Q6_K] {
        let weights = Quantized::new(weights.clone().eval()?, encoding)?;
        values.extend(eval_all([weights.linear(&inputs).relu(), weights.take(&[2])])?);
    }
    let history = long.slice(0, ..260 * 9)?.reshape([260, 9])?;
    values.push(
        (x.expr().slice(0, ..2).slice(1, ..9) / 4)
            .attention(&history, &history, Attend::new().causal())
            .eval()?,
    );
    let tokens = noise([20, 2, 5], F32);
    for cache_dtype in [F16, I8] {
        let mut cache = nn::KvCache::new(1, [1, 5], cache_dtype, 64)?;
        let (mut first, mut second) = (cache.sequence(&[]), cache.sequence(&[]));
        values.extend(cache.step(
            &mut [(&mut first, &[0; 18]), (&mut second, &[1; 2])],
            |step| {
                let keys = tokens.expr().slice(1, ..1);
                Ok([step.attend(&tokens, &keys, &keys, Some(17))])
            },
        )?);
    }
    Ok(values
        .into_iter()
        .chain([loss, grad, table, gaussian, keys, order, best, positions])
        .collect())
}

/// The kernels that small calls reach only under [`FORCED`]: those around plain GEMMs, and the multi-tensor update.
pub fn each_forced_kernel() -> Result<Vec<Blob>> {
    let (image, weights, rows) =
        (noise([2, 3, 4, 3], F32), noise([5, 3, 2, 2], F32), noise([2, 5, 3], F32));
    let (features, keys) =
        (image.conv(&weights, Slide::new().padding(1)), rows.expr().slice(0, ..1));
    let loss =
        features.square().mean(..) + rows.attention(&keys, &keys, Attend::new().causal()).mean(..);
    let mut values =
        Vec::from(eval_all([loss.grad(&image), loss.grad(&weights), loss.grad(&rows), loss])?);
    // The weights and the input hold only -127, 0 and 127, which neither bf16 nor rounding to bytes changes.
    let [weights, x] = [3, 73].map(|rows| (noise([rows, 32], F32).sign() * 127).eval());
    let packed = Quantized::new(weights?, Encoding::Q8_0)?;
    values.push(packed.linear(x?).eval()?);
    let mut vectors = [1030, 7, 16].map(|len| noise([len], F32));
    let factor = filled([1], F32, 3);
    update_all(vectors.each_mut(), |all| all.map(|it| it * &factor + 1))?;
    Ok(values.into_iter().chain(vectors).collect())
}

pub const FORCED: [(&str, &str); 2] =
    [("BLOBMATH_VIA_GEMM", "always"), ("BLOBMATH_SPECIALIZE", "always")];

fn compare_on_opencl(kernels: fn() -> Result<Vec<Blob>>) {
    let results = |device: &str| on(&device.parse().unwrap(), 1, kernels);
    println!("{}", "opencl".parse::<Device>().unwrap().describe());
    for (got, expected) in results("opencl").into_iter().zip(results("reference")) {
        println!(
            "bits {:x}",
            bits(&got).into_iter().fold(0, |hash: u64, bits| hash.rotate_left(7) ^ bits)
        );
        assert_close(got, values(expected), 1e-5);
    }
}

#[test]
#[ignore = "the other tests here run it"]
fn each_kernel_on_opencl() {
    compare_on_opencl(|| each_kernel(F32));
}

#[test]
#[ignore = "the other tests here run it"]
fn each_forced_kernel_on_opencl() {
    compare_on_opencl(each_forced_kernel);
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn specialised_kernels_give_the_bits_of_the_general_ones() {
    if GPUS.iter().all(|device| device.to_string() != "opencl:0") {
        return skip("there is no OpenCL device");
    }
    let [general, specialised] = ["never", "always"].map(|when| {
        let output =
            rerun(&[("BLOBMATH_SPECIALIZE", when)], &["--ignored", "each_kernel_on_opencl"]);
        output.lines().filter(|line| line.starts_with("bits")).map(String::from).collect::<Vec<_>>()
    });
    assert!(general.len() > 10);
    assert_eq!(general, specialised);
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn oclgrind_finds_no_race_and_no_stray_access() {
    let library = "/usr/lib/oclgrind/liboclgrind-rt-icd.so";
    if !Path::new(library).exists() || cfg!(not(feature = "opencl")) {
        return skip("Oclgrind is not installed");
    }
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    fs::write(folder.path().join("oclgrind.icd"), library).unwrap();
    let variables = [
        ("OCL_ICD_VENDORS", folder.path().to_str().unwrap()),
        ("OCLGRIND_LOG", log.to_str().unwrap()),
        ("OCLGRIND_DATA_RACES", "1"),
        ("OCLGRIND_CHECK_API", "1"),
        // As written: Oclgrind lacks intrinsics that LLVM's optimiser and inliner bring in.
        ("OCLGRIND_BUILD_OPTIONS", "-cl-opt-disable -Dalways_inline=unused"),
    ];
    for (test, more) in
        [("each_kernel_on_opencl", &[][..]), ("each_forced_kernel_on_opencl", &FORCED)]
    {
        let output = rerun(&[&variables[..], more].concat(), &["--ignored", test]);
        assert!(output.contains("Oclgrind Simulator"), "{output}");
        assert_eq!(fs::read_to_string(&log).unwrap(), "", "{test}");
    }
}

#[test]
fn a_multi_tensor_update_reaches_each_element_of_each_array() {
    // There are more arrays than OpenCL's arguments have room for, and enough elements to compile a kernel at once.
    let updated = || {
        let len = |at: usize| if at.is_multiple_of(20) { 1 << 24 } else { 1 + at * at % 1100 };
        let mut all: [_; 60] = std::array::from_fn(|at| filled([len(at)], U8, at as f64));
        update_all(all.each_mut(), |all| all.map(|it| it * 3 + 1))?;
        for (at, array) in all.iter().enumerate() {
            assert!(array.as_slice::<u8>()? == vec![3 * at as u8 + 1; len(at)], "array {at}");
        }
        Ok(())
    };
    on_gpus(|device| on(device, 1, updated));
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn every_gpu_conforms() {
    on_gpus(|device| {
        assert!(kernels::conformance(device).unwrap_or_else(|error| panic!("{error}")) > 5000)
    });
}

#[test]
fn threads_that_take_several_quads_leave_none_out() {
    let result = || {
        let mut x = noise([(1 << 21) + 1027], BF16);
        update(&mut x.slice_mut(0, ..(1 << 21) + 1025)?, |x| x * 3).map(|()| bits(x))
    };
    on_gpus(|device| assert!(on(device, 1, result) == on(&Device::cpu(), 1, result)));
}

#[test]
fn few_long_rows_are_shared_out_in_segments() {
    let rows = || {
        let (x, down, labels) = (noise([2, 20_003], F32), noise([700, 19], F32), [20_002, 7]);
        let forms = [
            x.expr().softmax(1) * 1e4,
            x.expr().log_softmax(1),
            x.expr().layer_norm(1e-5),
            x.expr().rms_norm(1e-5),
        ];
        let mut in_place = down.clone();
        update(&mut in_place, |x| x.log_softmax(0))?;
        let loss = x.expr().cross_entropy(1, &labels);
        let mut results = Vec::from(eval_all([loss.grad(&x) * 1e4, loss])?);
        for form in forms {
            results.extend(eval_all([(&form * x.expr().sin()).sum(..).grad(&x), form])?);
        }
        Ok(results.into_iter().chain([in_place]).collect::<Vec<_>>())
    };
    on_gpus(|device| {
        for (got, expected) in on(device, 1, rows).iter().zip(on(&Device::cpu(), 1, rows)) {
            assert_close(got, values(expected), 1e-4);
        }
    });
}

#[test]
fn top_k_keeps_the_first_of_ties_and_needs_little_scratch() {
    for (rows, len, k) in
        [(700, 1, 1), (300, 5, 5), (3, 1024, 700), (2, 1025, 256), (2, 1500, 257), (3, 50_000, 40)]
    {
        let mut x = (noise([len, rows], F32).expr() * 50).round().eval().unwrap();
        x.as_mut_slice::<f32>().unwrap().iter_mut().step_by(4001).for_each(|x| *x = f32::NAN);
        let best = || {
            let [best, positions] = eval_all(x.t().expr().top_k(1, k))?;
            Ok((current::stats()?.bytes_peak, bits(best), bits(positions)))
        };
        let (_, expected, expected_positions) = on(&Device::cpu(), 1, best);
        on_gpus(|device| {
            let (peak, got, positions) = on(device, 1, best);
            assert!(got == expected && positions == expected_positions, "{rows} x {len}, {k}");
            // The input and a row-major copy each take the input's size. A full sort would take eight times that size
            // more.
            assert!(len < 10_000 || peak < 3 * 4 * x.len() as u64, "{peak} bytes");
        });
    }
}

#[test]
fn no_kernel_uses_a_word_that_opencl_reserves() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../src/backends/gpu/source");
    let Ok(files) = fs::read_dir(folder) else {
        return skip("the sources are not on this machine");
    };
    let reserved = "quad complex imaginary global local constant private generic kernel uniform pipe read_only write_only read_write";
    for file in files.map(|file| file.unwrap().path()) {
        let text = fs::read_to_string(&file).unwrap();
        let code = text.lines().filter_map(|line| line.split("//").next());
        for word in code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_')) {
            assert!(!reserved.split(' ').any(|it| it == word), "{word} in {}", file.display());
        }
    }
}

#[test]
fn a_wrong_ordinal_lists_the_devices() {
    for name in ["cuda:99", "opencl:99"] {
        assert_error(
            Context::new(name.parse().unwrap()),
            ErrorKind::Device,
            &[name, "present: cpu"],
        );
    }
}

#[test]
#[cfg(all(feature = "opencl", target_os = "linux"))]
fn without_a_driver_the_error_says_what_to_install() {
    let no_vendors = tempfile::tempdir().unwrap();
    let variables =
        [("BLOBMATH_DEVICE", "opencl"), ("OCL_ICD_VENDORS", no_vendors.path().to_str().unwrap())];
    let shown = crate::environment::default_context(&variables);
    assert!(
        shown.contains("opening opencl:0") && shown.contains("install your vendor's"),
        "{shown}"
    );
}

#[test]
fn auto_never_picks_an_opencl_device_that_is_the_cpu() {
    let picked = "auto".parse::<Device>().unwrap().describe();
    assert!(!picked.starts_with("pthread") && !picked.starts_with("cpu-"), "{picked}");
}
