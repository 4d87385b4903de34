//! One row of the results table: several contenders that do the same work, timed in interleaved rounds.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    hint::black_box,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use blobmath::{Blob, current, io};
use blobmath_benches::Timer;
use serde_json::json;

use crate::{limits, python::Python, values};

const ROUNDS: usize = 11;
const SAMPLE: Duration = Duration::from_millis(8);
/// A pause long enough for the spinning threads of OpenMP and OpenBLAS to park. Rayon's threads need less.
const PARKING: Duration = Duration::from_millis(60);

pub struct Bench {
    pub threads: usize,
    python: RefCell<Python>,
    filters: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ours,
    Peer,
    /// A baseline that is not another library, such as a hardware limit or our own `f32` path.
    Yardstick,
}

struct Contender<'a> {
    name: String,
    role: Role,
    is_python: bool,
    /// The result of the contender's first call, if it must agree with ours.
    result: Option<Vec<f64>>,
    timer: Timer<'a>,
}

pub struct Row<'a> {
    bench: &'a Bench,
    name: String,
    contenders: Vec<Contender<'a>>,
    /// The speed-ups that we aim for, each over a named contender or over `best`, the fastest peer.
    targets: Vec<(&'static str, f64)>,
    agreement: Agreement,
}

/// How the contenders' results must agree.
#[derive(Clone, Copy)]
enum Agreement {
    /// Element by element, within this fraction of our largest absolute value.
    Elements(f64),
    /// In their first two moments, within this fraction of the larger moment.
    Moments(f64),
    /// Roughly in direction. Each result's cosine similarity to our `f32` result is printed.
    Cosine,
}

impl Bench {
    pub fn new(python: &str, threads: usize, filters: Vec<String>) -> Result<Bench> {
        Ok(Bench { threads, python: Python::start(python)?.into(), filters })
    }

    /// Downloads a model from the hub if needed, and returns its folder.
    pub fn model_folder(&self, name: &str) -> Result<PathBuf> {
        self.python.borrow_mut().model_folder(name)
    }

    /// Loads the weights and the input that `precisions.py` exports for a network.
    pub fn exported(&self, case: &str) -> Result<BTreeMap<String, Blob>> {
        Ok(io::load_safetensors(self.export(case)?)?)
    }

    /// Has `precisions.py` export a network, and returns the file's path. The file holds the weights and the input,
    /// unless the name ends in `.pth` (a state dict) or `.onnx`.
    pub fn export(&self, case: &str) -> Result<PathBuf> {
        self.python.borrow_mut().export(case)
    }

    /// Checks, without timing, that each of our values is within `most` of the result of a Python case.
    pub fn compare(&self, case: &str, operands: &[&Blob], ours: &[f64], most: f64) -> Result<()> {
        for (peer, theirs) in self.python.borrow_mut().prepare(case, operands)? {
            let gaps = ours.iter().zip(&theirs).map(|(x, y)| (x - y).abs());
            let [gap, largest] =
                [gaps.max_by(f64::total_cmp), ours.iter().map(|x| x.abs()).reduce(f64::max)]
                    .map(Option::unwrap_or_default);
            eprintln!(
                "{} {case}: within {gap:.1e} of {peer}, where the largest is {largest:.2e}",
                self.threads
            );
            ensure!(
                ours.len() == theirs.len() && gap <= most,
                "{case}: the result of {peer} differs from ours"
            );
        }
        Ok(())
    }

    /// Starts a row, or returns `None` if the filters exclude it.
    pub fn row(&self, name: impl ToString) -> Option<Row<'_>> {
        let name = name.to_string();
        let is_kept =
            self.filters.is_empty() || self.filters.iter().any(|part| name.contains(part));
        is_kept.then_some(Row {
            bench: self,
            name,
            contenders: vec![],
            targets: vec![],
            agreement: Agreement::Elements(1e-4),
        })
    }
}

pub fn timer<'a, S: 'a>(mut state: S, mut work: impl FnMut(&mut S) + 'a) -> Timer<'a> {
    Box::new(move |times| {
        let start = Instant::now();
        (0..times).for_each(|_| work(black_box(&mut state)));
        start.elapsed()
    })
}

impl<'a> Row<'a> {
    pub fn ours(
        self,
        output: Blob,
        mut work: impl FnMut(&mut Blob) -> blobmath::Result<()> + 'a,
    ) -> Self {
        self.add(
            "blobmath",
            Role::Ours,
            output,
            move |output| work(output).expect("the call is valid"),
            values,
        )
    }

    pub fn ours_in_f32(
        self,
        output: Blob,
        mut work: impl FnMut(&mut Blob) -> blobmath::Result<()> + 'a,
    ) -> Self {
        self.add(
            "f32",
            Role::Yardstick,
            output,
            move |it| work(it).expect("the call is valid"),
            values,
        )
    }

    pub fn peer<S: 'a>(
        self,
        name: &str,
        state: S,
        work: impl FnMut(&mut S) + 'a,
        read: impl Fn(&S) -> Vec<f64>,
    ) -> Self {
        self.add(name, Role::Peer, state, work, read)
    }

    /// Adds the peers that the function `case` of `peers.py` returns for these operands.
    pub fn python(mut self, case: &str, operands: &[&Blob]) -> Result<Self> {
        let python = &self.bench.python;
        for (name, result) in python.borrow_mut().prepare(case, operands)? {
            let peer = name.clone();
            let timer = Box::new(move |times| {
                python.borrow_mut().time(&peer, times).expect("the Python peer returns a timing")
            });
            self.contenders.push(Contender {
                name,
                role: Role::Peer,
                is_python: true,
                result: Some(result),
                timer,
            });
        }
        Ok(self)
    }

    pub fn yardstick(mut self, name: &str, result: Option<Vec<f64>>, timer: Timer<'a>) -> Self {
        self.contenders.push(Contender {
            name: name.into(),
            role: Role::Yardstick,
            is_python: false,
            result,
            timer,
        });
        self
    }

    /// Adds the compute limit of a matrix product: independent multiply-adds over `lane_bytes` bytes of vector lanes.
    pub fn fma_limit(self, lane_bytes: usize) -> Self {
        let timer = limits::multiply_adds(self.bench.threads, lane_bytes);
        self.yardstick("limit", None, timer)
    }

    /// Adds the bandwidth limit of a memory-bound operation: a copy whose reads and writes add up to `bytes`.
    pub fn copy_limit(self, bytes: usize) -> Self {
        let timer = blobmath_benches::copy(self.bench.threads, bytes / 2);
        self.yardstick("limit", None, timer)
    }

    pub fn target(mut self, against: &'static str, ratio: f64) -> Self {
        self.targets.push((against, ratio));
        self
    }

    /// Results need only agree in their first two moments.
    pub fn random(self, tolerance: f64) -> Self {
        Row { agreement: Agreement::Moments(tolerance), ..self }
    }

    pub fn within(self, tolerance: f64) -> Self {
        Row { agreement: Agreement::Elements(tolerance), ..self }
    }

    pub fn by_cosine(self) -> Self {
        Row { agreement: Agreement::Cosine, ..self }
    }

    fn add<S: 'a>(
        mut self,
        name: &str,
        role: Role,
        mut state: S,
        mut work: impl FnMut(&mut S) + 'a,
        read: impl Fn(&S) -> Vec<f64>,
    ) -> Self {
        work(&mut state);
        self.contenders.push(Contender {
            name: name.into(),
            role,
            is_python: false,
            result: Some(read(&state)),
            timer: timer(state, work),
        });
        self
    }

    pub fn run(self) -> Result<()> {
        self.run_for(ROUNDS)
    }

    pub fn run_for(mut self, rounds: usize) -> Result<()> {
        self.check_results()?;
        let times = self.median_times(rounds);
        let named = || self.contenders.iter().zip(&times).skip(1);
        let best =
            named().filter(|(it, _)| it.role == Role::Peer).min_by(|a, b| a.1.total_cmp(b.1));
        let ratios: Vec<_> =
            named().map(|(it, time)| format!("{} {:.2}", it.name, time / times[0])).collect();
        eprintln!(
            "{} {:<44}{:>10.2?}  {}",
            self.bench.threads,
            self.name,
            Duration::from_secs_f64(times[0]),
            ratios.join(", ")
        );
        let record = json!({
            "row": self.name,
            "threads": self.bench.threads,
            "device": current::describe()?,
            "seconds": times[0],
            "others": named().map(|(it, time)| (it.name.clone(), json!(time))).collect::<serde_json::Map<_, _>>(),
            "best": best.map(|(it, _)| &it.name),
            "targets": self.targets,
        });
        println!("{record}");
        Ok(())
    }

    fn check_results(&self) -> Result<()> {
        let (summary, tolerance): (fn(&[f64]) -> _, _) = match self.agreement {
            Agreement::Elements(tolerance) => (<[f64]>::to_vec, tolerance),
            Agreement::Moments(tolerance) => (moments, tolerance),
            Agreement::Cosine => return self.check_cosines(),
        };
        let mut results =
            self.contenders.iter().filter_map(|it| Some((&it.name, summary(it.result.as_ref()?))));
        let (_, ours) = results.next().expect("blobmath is the row's first contender");
        let allowed = tolerance * ours.iter().fold(0.0, |most, x| x.abs().max(most));
        for (name, theirs) in results {
            let agree = ours.len() == theirs.len()
                && ours.iter().zip(&theirs).all(|(x, y)| (x - y).abs() <= allowed);
            ensure!(agree, "{}: the result of {name} differs from ours", self.name);
        }
        Ok(())
    }

    fn check_cosines(&self) -> Result<()> {
        let results =
            || self.contenders.iter().filter_map(|it| Some((&it.name, it.result.as_ref()?)));
        let (_, exact) = results()
            .find(|it| it.0 == "f32")
            .expect("a row that is compared by cosine has an f32 contender");
        let dot = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
        for (name, result) in results().filter(|it| it.0 != "f32") {
            let cosine = dot(result, exact) / (dot(result, result) * dot(exact, exact)).sqrt();
            eprintln!("{} {}: the cosine of {name} is {cosine:.6}", self.bench.threads, self.name);
            ensure!(
                result.len() == exact.len() && cosine > 0.8,
                "{}: the result of {name} differs from our f32 result",
                self.name
            );
        }
        Ok(())
    }

    fn median_times(&mut self, rounds: usize) -> Vec<f64> {
        let mut samples = vec![Vec::new(); self.contenders.len()];
        let mut counts = vec![1u32; self.contenders.len()];
        // The first round only finds how many calls make a sample.
        for round in 0..=rounds {
            for ((contender, samples), count) in
                self.contenders.iter_mut().zip(&mut samples).zip(&mut counts)
            {
                if round == 0 {
                    while (contender.timer)(*count) < SAMPLE {
                        *count *= 2;
                    }
                } else {
                    // An untimed run wakes the contender's threads and brings its data back into the caches.
                    (contender.timer)(count.div_ceil(2));
                    samples.push((contender.timer)(*count).as_secs_f64() / f64::from(*count));
                }
                if self.bench.threads > 1 && contender.role == Role::Peer {
                    thread::sleep(if contender.is_python { PARKING } else { PARKING / 10 });
                }
            }
        }
        // The machine's speed drifts, so each sample is divided by our sample from the same round.
        let median =
            |mut values: Vec<f64>| *values.select_nth_unstable_by(rounds / 2, f64::total_cmp).1;
        let ours = median(samples[0].clone());
        let ratios =
            |theirs: &Vec<f64>| theirs.iter().zip(&samples[0]).map(|(a, b)| a / b).collect();
        samples.iter().map(|theirs| ours * median(ratios(theirs))).collect()
    }
}

fn moments(values: &[f64]) -> Vec<f64> {
    [1, 2]
        .map(|power| values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64)
        .into()
}
