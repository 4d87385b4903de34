use std::{
    env,
    fmt::Debug,
    io::{self, Write},
    sync::LazyLock,
    thread,
};

use blobmath::{
    kernels::{Fusion, Kernels, Query},
    *,
};

pub const NAN: f64 = f64::NAN;
pub const INF: f64 = f64::INFINITY;
pub const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
pub const INTEGERS: [DType; 8] = {
    use DType::*;
    [U8, I8, U16, I16, U32, I32, U64, I64]
};

pub fn all_dtypes() -> impl Iterator<Item = DType> {
    [DType::Bool].into_iter().chain(INTEGERS).chain(FLOATS)
}

/// The devices of this machine, listed before any test registers a table of its own.
pub static PRESENT: LazyLock<Vec<Device>> = LazyLock::new(Device::all);

pub static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    PRESENT.iter().filter(|device| device.to_string().contains(':')).cloned().collect()
});

/// Prints why a test cannot run here, bypassing the harness's output capture. Under `.ci/run`, a skip is a failure.
pub fn skip(reason: &str) {
    assert!(env::var_os("BLOBMATH_NO_SKIPS").is_none(), "cannot run: {reason}");
    let test = thread::current();
    let _ = writeln!(io::stderr(), "{} skipped: {reason}", test.name().unwrap_or_default());
}

#[cfg(feature = "io")]
/// What a script in `tests` printed, or `None` after a skip.
pub fn python(script: &str, task: &str, folder: &std::path::Path) -> Option<String> {
    let imports = std::process::Command::new("python3")
        .args(["-c", "import gguf, ml_dtypes, safetensors.numpy"])
        .output();
    if !imports.is_ok_and(|output| output.status.success()) {
        skip("python3 lacks numpy, gguf, ml_dtypes or safetensors");
        return None;
    }
    let script = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(script);
    let output =
        std::process::Command::new("python3").arg(script).arg(task).arg(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(String::from_utf8(output.stdout).unwrap())
}

pub fn on_gpus(body: impl FnMut(&Device)) {
    if GPUS.is_empty() {
        skip("there is no CUDA or OpenCL device");
    }
    GPUS.iter().for_each(body);
}

pub fn register<K: Kernels + 'static>(
    name: &str,
    factory: impl Fn(&kernels::Setup) -> Result<K> + Send + Sync + 'static,
) -> Result<Device> {
    LazyLock::force(&PRESENT);
    kernels::register(name, factory)
}

/// A device with the CPU's kernels, but with no fusion, and on which every operation that has a decomposition is
/// decomposed.
pub static UNFUSED: LazyLock<Device> = LazyLock::new(|| {
    struct Unfused(Box<dyn Kernels>);
    impl Kernels for Unfused {
        fn base(&self) -> Option<&dyn Kernels> {
            Some(&*self.0)
        }
        fn fusion(&self) -> Fusion {
            Fusion::NONE
        }
        fn supports(&self, _: Query) -> bool {
            false
        }
    }
    register("unfused", |setup| Ok(Unfused(kernels::open(&Device::cpu(), setup)?))).unwrap()
});

pub fn on<R>(device: &Device, threads: usize, body: impl FnOnce() -> Result<R>) -> R {
    let mut context = Context::builder(device.clone()).threads(threads).seed(1).build().unwrap();
    context.run(body).unwrap_or_else(|error| panic!("on {device}: {error}"))
}

pub fn on_present_devices(body: impl Fn() -> Result<()>) {
    for device in PRESENT.iter() {
        println!("on {device}");
        on(device, 2, &body);
    }
}

pub fn on_every_device(body: impl Fn() -> Result<()>) {
    on_present_devices(&body);
    println!("on {}", *UNFUSED);
    on(&UNFUSED, 2, body);
}

/// Runs `body` for `f32` and `f64` on every device.
pub fn for_floats(body: impl Fn(DType) -> Result<()>) {
    on_every_device(|| [DType::F32, DType::F64].into_iter().try_for_each(&body));
}

pub fn blob(
    shape: impl Into<Shape>,
    dtype: DType,
    values: impl IntoIterator<Item = impl Into<f64>>,
) -> Blob {
    Blob::from_vec(shape, values.into_iter().map(Into::into).collect::<Vec<f64>>())
        .unwrap()
        .expr()
        .cast(dtype)
        .eval()
        .unwrap()
}

pub fn filled(shape: impl Into<Shape>, dtype: DType, value: impl Into<f64>) -> Blob {
    Blob::full(shape, value.into()).unwrap().expr().cast(dtype).eval().unwrap()
}

/// `[[1, 2, 3], [4, 5, 6]]`
pub fn m(dtype: DType) -> Blob {
    blob([2, 3], dtype, 1..=6)
}

/// Returns uniform values from -1 to 1, which are the same in every run of a test.
pub fn noise(shape: impl Into<Shape>, dtype: DType) -> Blob {
    // Tests use small seeds. A large one came from the operating system, so this context has not been seeded yet.
    let [seed, _] = current::rng_state().unwrap();
    if seed > u32::MAX.into() {
        current::seed(1).unwrap();
    }
    let mut blob = Blob::zeros(shape, dtype).unwrap();
    sample_uniform(-1, 1, &mut blob).unwrap();
    blob
}

pub fn values(of: impl AsView) -> Vec<f64> {
    of.as_view().expr().cast(DType::F64).eval().unwrap().into_vec().unwrap()
}

pub fn bits(of: impl AsView) -> Vec<u64> {
    values(of).into_iter().map(f64::to_bits).collect()
}

/// NaN equals NaN here.
#[track_caller]
pub fn assert_close(
    got: impl AsView,
    expected: impl IntoIterator<Item = impl Into<f64>>,
    tolerance: f64,
) {
    let (got, expected): (_, Vec<f64>) =
        (values(got), expected.into_iter().map(Into::into).collect());
    let agree =
        |(x, y): (&f64, &f64)| x == y || (x - y).abs() <= tolerance || x.is_nan() && y.is_nan();
    assert!(
        got.len() == expected.len() && got.iter().zip(&expected).all(agree),
        "got {got:?}, expected {expected:?}"
    );
}

#[track_caller]
pub fn assert_values(got: impl AsView, expected: impl IntoIterator<Item = impl Into<f64>>) {
    assert_close(got, expected, 0.0);
}

#[track_caller]
pub fn assert_expr(got: Expr, expected: impl IntoIterator<Item = impl Into<f64>>) {
    assert_values(got.eval().unwrap(), expected);
}

/// Checks the kind of an error, and that its text holds each of `parts`.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)),
        "{error:?}"
    );
}

/// Also checks that the failing call leaves its output as it was.
#[track_caller]
pub fn assert_refused<T: Debug>(
    output: &mut Blob,
    call: impl FnOnce(&mut Blob) -> Result<T>,
    kind: ErrorKind,
    parts: &[&str],
) {
    let before = (bits(&*output), current::rng_state().unwrap());
    assert_error(call(output), kind, parts);
    assert_eq!((bits(&*output), current::rng_state().unwrap()), before);
}

/// `a(i, j) = ij + i - j`
pub fn a(side: i32, dtype: DType) -> Blob {
    let element = |at: i32| (at / side) * (at % side) + at / side - at % side;
    blob([side as usize; 2], dtype, (0..side * side).map(element))
}

/// `w(i) = 5i - 2`
pub fn w(len: i32, dtype: DType) -> Blob {
    blob([len as usize], dtype, (0..len).map(|i| 5 * i - 2))
}

/// GGUF's types that floats can be quantised to.
pub const ENCODINGS: [Encoding; 9] = {
    use Encoding::*;
    [F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K, Q5_0, Q5_K]
};
