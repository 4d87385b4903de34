//! The process that runs the Python peers. Requests and answers are lines of JSON.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use blobmath::Blob;
use bytemuck::{cast_slice, pod_collect_to_vec};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::values;

pub struct Python {
    process: Child,
    answers: BufReader<ChildStdout>,
    /// The folder through which arrays are passed, as files of `f64`s.
    folder: TempDir,
}

impl Python {
    pub fn start(interpreter: &str) -> Result<Python> {
        let folder = TempDir::new()?;
        let mut process = Command::new(interpreter)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers.py"))
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers =
            BufReader::new(process.stdout.take().context("Python's stdout is not piped")?);
        Ok(Python { process, answers, folder })
    }

    /// Sets up a case, and returns the name of each of its peers with the result of a first call.
    pub fn prepare(&mut self, case: &str, operands: &[&Blob]) -> Result<Vec<(String, Vec<f64>)>> {
        let mut described = Vec::new();
        for (index, operand) in operands.iter().enumerate() {
            fs::write(self.folder.path().join(index.to_string()), cast_slice(&values(operand)))?;
            described.push(json!([
                operand.dtype().to_string(),
                operand.shape()[..],
                operand.is_transposed()
            ]));
        }
        let peers: Vec<String> =
            serde_json::from_value(self.ask(json!({"case": case, "operands": described}))?)?;
        let result = |peer: String| {
            Ok((peer.clone(), pod_collect_to_vec(&fs::read(self.folder.path().join(peer))?)))
        };
        peers.into_iter().map(result).collect()
    }

    pub fn time(&mut self, peer: &str, times: u32) -> Result<Duration> {
        let seconds = self.ask(json!({"peer": peer, "times": times}))?.as_f64();
        Ok(Duration::from_secs_f64(seconds.context("the peer's timing is not a number")?))
    }

    pub fn model_folder(&mut self, name: &str) -> Result<PathBuf> {
        Ok(serde_json::from_value(self.ask(json!({"download": name}))?)?)
    }

    /// Has `precisions.py` export a network, and returns the file's path.
    pub fn export(&mut self, case: &str) -> Result<PathBuf> {
        Ok(serde_json::from_value(self.ask(json!({"export": case}))?)?)
    }

    fn ask(&mut self, request: Value) -> Result<Value> {
        writeln!(self.process.stdin.as_ref().context("Python's stdin is not piped")?, "{request}")?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        serde_json::from_str(&answer).context("the Python peers have stopped")
    }
}

impl Drop for Python {
    /// Kills the process, because its normal shutdown would take a core from the next run.
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
