//! The CUDA host code, against the real NVRTC and the double in `tests/cuda_double`.
#![cfg(all(feature = "cuda", target_os = "linux"))]

mod on_the_double;

use std::{collections::BTreeSet, env, fs, os::unix::fs::symlink, path::Path, process::Command};

use blobmath::{ErrorKind, *};
use tempfile::TempDir;

use crate::{
    common::*,
    environment::{default_context, rerun},
    gpu::FORCED,
};

const USUAL_FILES: [&str; 3] = ["libcuda.so.1", "libcublas.so.12", "libcublas.so.13"];

fn cuda(ordinal: usize) -> Device {
    format!("cuda:{ordinal}").parse().unwrap()
}

/// The double in a folder of its own, which also holds the cache of kernels.
struct Double {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Double {
    fn as_files(files: &[&str]) -> Double {
        let folder = tempfile::tempdir().unwrap();
        let within = |name| folder.path().join(name).display().to_string();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda_double/lib.rs");
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=cdylib", "--deny=warnings", source, "-o"]);
        assert!(rustc.arg(within("double")).status().unwrap().success());
        files.iter().for_each(|file| symlink("double", within(file)).unwrap());
        let path = format!("{}:{}", within(""), env::var("LD_LIBRARY_PATH").unwrap_or_default());
        let variables = vec![
            ("LD_LIBRARY_PATH", path),
            ("BLOBMATH_KERNEL_CACHE", within("kernels")),
            ("DOUBLE_FAULT", within("fault")),
        ];
        Double { folder, variables }
    }

    /// `None`, and a skip, unless this version of NVRTC is there.
    fn with_nvrtc(major: u32) -> Option<Double> {
        let double = Double::as_files(&USUAL_FILES);
        let shown = double.describe(&[("DOUBLE_DRIVER", &format!("{major}990"))]);
        let is_present = shown.contains(&format!("NVRTC {major}."));
        if !is_present {
            skip(&format!("NVRTC {major} is not installed: {shown}"));
        }
        is_present.then_some(double)
    }

    fn variables<'a>(&'a self, more: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        self.variables
            .iter()
            .map(|(name, value)| (*name, &value[..]))
            .chain(more.to_vec())
            .collect()
    }

    fn describe(&self, more: &[(&str, &str)]) -> String {
        default_context(&self.variables(&[&[("BLOBMATH_DEVICE", "cuda")], more].concat()))
    }

    /// Runs these tests of `on_the_double` in a process of their own.
    fn run(&self, more: &[(&str, &str)], tests: &str) -> String {
        rerun(&self.variables(more), &["--ignored", &format!("on_the_double::{tests}")])
    }

    fn run_without_leaks(&self, more: &[(&str, &str)], tests: &str) {
        let output = self.run(more, tests);
        assert!(output.contains("the double ends with 0 objects alive"), "{output}");
    }

    /// A cached kernel starts with its source.
    fn compiled_sources(&self) -> Vec<String> {
        let source = |file: &Path| {
            let bytes = fs::read(file).unwrap();
            String::from_utf8(bytes.split(|&byte| byte == 0).next().unwrap().into()).unwrap()
        };
        let files = fs::read_dir(self.folder.path().join("kernels")).unwrap();
        files.map(|file| source(&file.unwrap().path())).collect()
    }
}

/// Asserts that `sources` include every kernel file, and every value of each setting that selects different code.
fn assert_all_kernels_are_among(sources: &[String]) {
    for file in
        fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../src/backends/gpu/source")).unwrap()
    {
        let name = file.unwrap().file_name().into_string().unwrap();
        let is_prelude = ["cuda.cl", "opencl.cl"].contains(&&name[..]);
        assert!(
            is_prelude || sources.iter().any(|it| it.contains(&format!("\"{name}\""))),
            "{name}"
        );
    }
    for (names, kinds) in [
        (&["TASK", "STAGES"][..], 10),
        (&["STAGE", "REDOES"], 6),
        (&["STAGE", "SCORE_PITCH"], 2),
        (&["JOB"], 5),
        (&["JOINS", "KEYS_ARE_ROWS"], 4),
        (&["FORM", "IS_NARROW"], 6),
    ] {
        let kind = |source: &String| {
            let value = |name| {
                Some(source.split_once(&format!("#define {name} "))?.1.lines().next()?.into())
            };
            names.iter().map(value).collect::<Option<Vec<String>>>()
        };
        let found = BTreeSet::from_iter(sources.iter().filter_map(kind));
        assert_eq!(found.len(), kinds, "{names:?}: {found:?}");
    }
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn every_general_kernel_compiles_to_a_cubin() {
    let Some(double) = Double::with_nvrtc(13) else { return };
    double.run_without_leaks(&[("BLOBMATH_SPECIALIZE", "never")], "every_kernel");
    double.run_without_leaks(&[FORCED[0], ("BLOBMATH_SPECIALIZE", "never")], "every_forced_kernel");
    assert_all_kernels_are_among(&double.compiled_sources());
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn every_specialised_kernel_compiles_to_a_cubin() {
    let Some(double) = Double::with_nvrtc(13) else { return };
    double.run_without_leaks(&[("BLOBMATH_SPECIALIZE", "always")], "every_kernel_for_f32");
    double.run_without_leaks(&FORCED, "every_forced_kernel");
    let sources = double.compiled_sources();
    assert_all_kernels_are_among(&sources);
    assert!(sources.iter().any(|it| it.contains("#define MEMBERS 3\n")));
}

#[test]
fn the_host_code_satisfies_the_double() {
    let Some(double) = Double::with_nvrtc(13) else { return };
    let general = ("BLOBMATH_SPECIALIZE", "never");
    double.run_without_leaks(&[general, ("NVIDIA_TF32_OVERRIDE", "1")], "together::");
    double.run_without_leaks(&[general], "the_precision_picks");
    double.run_without_leaks(&[], "idle_caches_make_room");
    double.run_without_leaks(&[], "a_launch_does_not_wait");
    double.run_without_leaks(&[], "a_large_launch_waits");
    double.run_without_leaks(&[general], "large_calls_reach_cublas");
    double.run_without_leaks(&[general], "no_step_waits");
    double.run_without_leaks(&[FORCED[1]], "one_launch_updates");
    double.run(&[], "only_a_sticky_error_loses_the_device");

    let graphs = [general, ("BLOBMATH_CUDA_GRAPHS", "on")];
    double.run_without_leaks(&graphs, "graphs::");
    double.run_without_leaks(&graphs, "a_launch_that_was_held_back");
    double.run_without_leaks(
        &[&graphs[..], &[("DOUBLE_SPOILS_CAPTURES", "")]].concat(),
        "graphs::give",
    );
    let shown = double.describe(&[("BLOBMATH_CUDA_GRAPHS", "1")]);
    assert!(shown.contains("BLOBMATH_CUDA_GRAPHS is \"1\", but must be on or off"), "{shown}");

    let files = || {
        let files = fs::read_dir(double.folder.path().join("kernels")).unwrap().map(Result::unwrap);
        BTreeSet::from_iter(
            files.map(|file| (file.path(), file.metadata().unwrap().modified().unwrap())),
        )
    };
    let before = files();
    double.run(&graphs, "graphs::");
    assert!(!before.is_empty() && files() == before, "a cached kernel was compiled again");
}

#[test]
fn libraries_are_chosen_for_the_driver_and_the_device() {
    let Some(double) = Double::with_nvrtc(12).and(Double::with_nvrtc(13)) else { return };
    for (driver, capability, parts) in [
        ("13000", "90", &["NVRTC 13.", "for sm_90, cuBLAS 13"][..]),
        ("12040", "90", &["CUDA 12.4, NVRTC 12.", "for sm_90, cuBLAS 12"]),
        ("13000", "70", &["NVRTC 12.", "for sm_70, cuBLAS 12"]),
        ("13000", "99", &["sm_99", "for sm_90"]),
        ("13990", "200", &["NVRTC 13.", "for compute_1"]),
        ("12000", "200", &["no NVRTC suits sm_200", "its PTX needs a newer driver"]),
        ("11080", "90", &["the driver is for CUDA 11.8: update it"]),
    ] {
        let variables = [
            ("DOUBLE_DRIVER", driver),
            ("DOUBLE_CAPABILITY", capability),
            ("BLOBMATH_SPECIALIZE", "always"),
        ];
        let shown = double.describe(&variables);
        assert!(parts.iter().all(|part| shown.contains(part)), "{variables:?}: {shown}");
    }
}

#[test]
fn nvrtc_opens_from_a_wheel_with_no_library_path() {
    let Some(double) = Double::with_nvrtc(13) else { return };
    let shown = double.describe(&[]);
    let found = Path::new(shown.split(", from ").nth(1).unwrap().split(" and ").next().unwrap());
    if !found.is_absolute() {
        return skip("NVRTC is on the library path, and not in a wheel");
    }
    // Opening compiles a kernel, for which NVRTC must find its own second library.
    let (environment, driver) =
        (tempfile::tempdir().unwrap(), double.folder.path().to_str().unwrap());
    let wheel = environment.path().join("lib/python3.99/site-packages/nvidia/cu13");
    fs::create_dir_all(&wheel)
        .and_then(|()| symlink(found.parent().unwrap(), wheel.join("lib")))
        .unwrap();
    let root = environment.path().to_str().unwrap();
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX", "BLOBMATH_CUDA_PATH"] {
        let folders =
            if variable == "BLOBMATH_CUDA_PATH" { format!("{driver}:{root}") } else { root.into() };
        let bare =
            [("LD_LIBRARY_PATH", driver), ("VIRTUAL_ENV", ""), ("BLOBMATH_KERNEL_CACHE", "off")];
        let shown = double.describe(&[&bare[..], &[(variable, &folders)]].concat());
        assert!(shown.contains(&format!("from {}/lib/libnvrtc.so.13", wheel.display())), "{shown}");
    }
    let shown = double.describe(&[("BLOBMATH_CUDA_PATH", "/nowhere:/else")]);
    assert!(
        shown.contains("libnvrtc.so.13 was not found") && shown.contains("under /nowhere, /else"),
        "{shown}"
    );
}

#[test]
fn a_device_that_fails_its_self_test_is_refused() {
    let Some(double) = Double::with_nvrtc(13) else { return };
    let shown = double.describe(&[("DOUBLE_FAILS_CHECKS", "34")]);
    let expected = "Test Double, sm_90 is refused, since it gives wrong results for warp shuffles, dot products of bytes:";
    assert!(shown.contains(expected), "{shown}");
}

#[test]
fn auto_says_why_it_passes_a_gpu_over() {
    let double = Double::as_files(&["libcuda.so.1", "libnvrtc.so.12", "libnvrtc.so.13"]);
    let folder = double.folder.path().to_str().unwrap();
    let variables =
        double.variables(&[("BLOBMATH_DEVICE", "auto"), ("BLOBMATH_CUDA_PATH", folder)]);
    let output = rerun(&variables, &["--ignored", "show_the_default_context"]);
    for part in ["`auto` passes over a GPU", "no NVRTC suits", "too old to have nvrtcVersion"] {
        assert_eq!(output.lines().filter(|line| line.contains(part)).count(), 1, "{output}");
    }
}

#[test]
fn a_missing_driver_is_an_error() {
    match Context::new(cuda(0)) {
        Ok(_) => println!("skipped: this machine has CUDA"),
        refusal => assert_error(refusal, ErrorKind::Device, &["cuda:0", "present: cpu"]),
    }
}
