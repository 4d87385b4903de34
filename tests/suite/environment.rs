//! Environment variables are read in a new process: these tests start their own binary again.

use std::{env, process::Command};

use blobmath::*;

/// Runs the tests whose names hold one of `filters` under these variables, and returns their output.
pub fn rerun(variables: &[(&str, &str)], filters: &[&str]) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    let output =
        command.args(filters).arg("--nocapture").envs(variables.iter().copied()).output().unwrap();
    let text =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()).concat();
    assert!(output.status.success() && !text.contains("running 0 tests"), "{variables:?}: {text}");
    text
}

pub fn default_context(variables: &[(&str, &str)]) -> String {
    let text = rerun(variables, &["--ignored", "show_the_default_context"]);
    text.split("<<").nth(1).unwrap().split(">>").next().unwrap().into()
}

#[test]
#[ignore = "the other tests here run it"]
fn show_the_default_context() {
    match scale(2, &mut [1.0]).and_then(|()| current::describe()) {
        Ok(description) => println!("<<{description}>>"),
        Err(error) => println!("<<{error}>>"),
    }
}

#[test]
fn the_default_context_follows_the_environment() {
    for (name, value, expected) in [
        ("BLOBMATH_THREADS", "5", ", 5 threads"),
        ("BLOBMATH_DEVICE", "reference", "plain loops"),
        ("BLOBMATH_THREADS", "0", "scale: BLOBMATH_THREADS is \"0\""),
        ("BLOBMATH_THREADS", "many", "scale: BLOBMATH_THREADS is \"many\""),
        ("BLOBMATH_DEVICE", "abacus", "scale: BLOBMATH_DEVICE: device: \"abacus\""),
        ("BLOBMATH_SIMD", "mmx", "BLOBMATH_SIMD is \"mmx\""),
    ] {
        let shown = default_context(&[(name, value)]);
        assert!(shown.contains(expected), "{name}={value}: {shown}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn each_lower_simd_level_conforms() {
    let best = default_context(&[("BLOBMATH_SIMD", "")]);
    let levels = [("sse2", ", SSE2, "), ("avx2", ", AVX2, ")];
    for (level, name) in levels.into_iter().take_while(|(_, name)| !best.contains(name)) {
        let cap = [("BLOBMATH_SIMD", level)];
        assert!(default_context(&cap).contains(name));
        rerun(&cap, &["cpu_conforms", "sampled_errors", "repeatable::", "kernel_choices::"]);
    }
}
