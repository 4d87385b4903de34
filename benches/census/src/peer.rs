//! Drives a `library.py` process. The process is suspended between requests, so that its idle threads cannot occupy a
//! core.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result};
use blobmath::{Blob, DType};
use half::{bf16, f16};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{case::Case, operands::Stored};

/// The approximate number of elements of each result that are compared.
const COMPARED: usize = 251;

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Library {
    NumPy,
    PyTorch,
}

impl Library {
    pub fn name(self) -> &'static str {
        ["NumPy", "PyTorch"][self as usize]
    }
}

/// A case as it is sent to the peers. Its arrays are passed as files.
pub struct Question<'a> {
    case: &'a Case<'a>,
    arrays: Value,
    _folder: TempDir,
}

impl<'a> Question<'a> {
    pub fn new(case: &'a Case, stored: &[Stored], out: &Blob, sends_out: bool) -> Result<Self> {
        let (folder, mut arrays) = (TempDir::new()?, json!({}));
        let operands = stored.iter().map(|it| (it.name, &it.blob, it.python_view(), true));
        for (name, blob, view, is_sent) in
            operands.chain([("out", out, "stored".into(), sends_out)])
        {
            let (file, bytes) = (is_sent.then(|| folder.path().join(name)), bytes_of(blob)?);
            file.iter().try_for_each(|file| fs::write(file, bytes))?;
            arrays[name] = json!({
                "file": file, "bytes": bytes.len(), "view": view,
                "dtype": blob.dtype().to_string(), "shape": blob.shape()[..],
            });
        }
        Ok(Question { case, arrays, _folder: folder })
    }
}

pub struct Peer {
    pub library: Library,
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(library: Library, python: &str, threads: usize) -> Result<Peer> {
        let counts =
            ["OMP", "MKL", "OPENBLAS"].map(|it| (format!("{it}_NUM_THREADS"), threads.to_string()));
        let mut process = Command::new(python)
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/library.py"), library.name()])
            .envs(counts)
            .env("OMP_PROC_BIND", (threads > 1).to_string())
            .env_remove("OPENBLAS_CORETYPE")
            .env_remove("OPENBLAS_L2_SIZE")
            // With these thresholds, malloc reuses freed results, as our buffer cache does, instead of returning them
            // to the system.
            .envs(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"].map(|it| (it, "2000000000")))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers =
            BufReader::new(process.stdout.take().context("the peer's stdout is not piped")?);
        Ok(Peer { library, process, answers })
    }

    /// Has the peer run the case once. Returns whether its result matches `ours`, or `None` if it cannot run the case.
    pub fn prepare(&mut self, question: &Question, ours: &Blob) -> Result<Option<bool>> {
        let (case, step) = (question.case, ours.len().div_ceil(COMPARED) | 1);
        let Some(call) = case.operation.twin(self.library) else { return Ok(None) };
        let answer = self.ask(json!({
            "call": call, "arrays": question.arrays, "step": step, "dtype": case.dtype.to_string(),
            "numbers": {"axis": case.axis, "n": case.n(), "k": case.k, "shape": case.dims},
        }))?;
        let Some(theirs) = answer["sample"].as_array() else {
            eprintln!("     {} refuses: {}", self.library.name(), answer["refusal"]);
            return Ok(None);
        };
        let theirs: Vec<f64> = theirs.iter().filter_map(|it| it.as_str()?.parse().ok()).collect();
        let ours = ours.flatten(0).step(0, step as isize).cast(DType::F64).eval()?.into_vec()?;
        Ok(Some(agree(case, &ours, &theirs)))
    }

    pub fn time(&mut self, times: u32) -> Result<f64> {
        self.ask(json!({"times": times}))?.as_f64().context("the peer's timing is not a number")
    }

    fn ask(&mut self, request: Value) -> Result<Value> {
        let (pid, mut answer) = (Pid::from_child(&self.process), String::new());
        kill_process(pid, Signal::CONT)?;
        writeln!(
            self.process.stdin.as_ref().context("the peer's stdin is not piped")?,
            "{request}"
        )?;
        self.answers.read_line(&mut answer)?;
        kill_process(pid, Signal::STOP)?;
        serde_json::from_str(&answer).with_context(|| {
            format!("the {} process exited or sent invalid JSON", self.library.name())
        })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Compares two results. Random samples only need to have the same length. The tolerances are loose, because the peers
/// round 16-bit floats after every step and their sums accumulate rounding error.
fn agree(case: &Case, ours: &[f64], theirs: &[f64]) -> bool {
    let tolerance = if matches!(case.dtype, DType::F16 | DType::BF16) { 0.05 } else { 1e-3 };
    let largest = ours.iter().filter(|x| x.is_finite()).fold(1e-3, |most, x| x.abs().max(most));
    let is_close = |(x, y): (&f64, &f64)| {
        x == y || x.is_nan() && y.is_nan() || (x - y).abs() <= tolerance * largest
    };
    ours.len() == theirs.len()
        && (case.operation.name.starts_with("sample_") || ours.iter().zip(theirs).all(is_close))
}

fn bytes_of(blob: &Blob) -> Result<&[u8]> {
    macro_rules! first_of {
        ($($type:ty),*) => {
            None$(.or_else(|| blob.as_slice::<$type>().ok().map(bytemuck::cast_slice)))*
        };
    }
    first_of!(f32, f64, f16, bf16, bool, u8, i8, u16, i16, u32, i32, u64, i64)
        .context("the blob is not row-major")
}
