//! The speed census: times generated cases of every operation against NumPy, PyTorch and a plain memory copy. The
//! script `run` starts this program once for each thread count.
//!
//! Each case prints a line of JSON to standard output, and a human-readable line to standard error.

mod case;
mod operands;
mod operations;
mod peer;
mod timing;

use std::{cell::RefCell, time::Duration};

use anyhow::{Context as _, Result};
use blobmath::{Context, Device};
use case::Case;
use clap::Parser;
use operands::{Given, Stored};
use peer::{Library, Peer};
use serde_json::json;
use timing::Timer;

#[derive(Parser)]
struct Options {
    /// Run only the cases whose descriptions contain all of these words.
    words: Vec<String>,
    /// Random seed from which the cases are generated.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Number of cases to generate.
    #[arg(long, default_value_t = 1200)]
    cases: u64,
    /// Run only the cases with these numbers.
    #[arg(long, value_delimiter = ',')]
    numbers: Vec<u64>,
    /// Libraries to compare with.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "numpy,pytorch")]
    peers: Vec<Library>,
    /// Minimum duration of one timing sample, in microseconds.
    #[arg(long, default_value_t = 1000)]
    sample: u64,
    /// Number of threads for each library.
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Python interpreter that runs the peer libraries.
    #[arg(long, default_value = "python3")]
    python: String,
}

fn main() -> Result<()> {
    let options = Options::parse();
    Context::builder(Device::cpu()).threads(options.threads).build()?.pin()?;
    let start = |&library| Ok(Peer::start(library, &options.python, options.threads)?.into());
    let peers: Vec<_> = options.peers.iter().map(start).collect::<Result<_>>()?;
    let operations = operations::all();
    for number in 0..options.cases {
        let case = Case::draw(&operations, options.seed, number);
        let text = case.to_string();
        if options.words.iter().all(|word| text.contains(word))
            && (options.numbers.is_empty() || options.numbers.contains(&number))
        {
            measure(&options, &peers, &case, number).context(text)?;
        }
    }
    Ok(())
}

fn measure(options: &Options, peers: &[RefCell<Peer>], case: &Case, number: u64) -> Result<()> {
    let stored = Stored::all(case)?;
    let (given, ours) = (Given::new(case, &stored)?, case.operation.ours);
    let mut out = ours.start(&given)?;
    let question = peer::Question::new(case, &stored, &out, ours.reads_output())?;
    ours.run(&given, &mut out)?;

    let (mut names, mut differing, mut theirs) = (vec![], vec![], vec![]);
    for peer in peers {
        let library = peer.borrow().library;
        let Some(agrees) = peer.borrow_mut().prepare(&question, &out)? else { continue };
        names.push(library.name());
        differing.extend((!agrees).then(|| library.name()));
        theirs.push(Box::new(|times| peer.borrow_mut().time(times)) as Timer);
    }
    let bytes =
        stored.iter().map(Stored::bytes_read).sum::<usize>() + out.len() * out.dtype().size();
    let ours = timing::of(|| Ok(ours.run(&given, &mut out)?));
    let timers = [ours, timing::copy(options.threads, bytes / 2)].into_iter().chain(theirs);
    let times = timing::medians(timers.collect(), Duration::from_micros(options.sample))?;

    let peers = || names.iter().zip(&times[2..]);
    let ratios: String =
        peers().map(|(name, time)| format!(" {name} {:.2}", time / times[0])).collect();
    eprintln!(
        "{number:>4} {:<72}{:>10.2?}{ratios}",
        case.to_string(),
        Duration::from_secs_f64(times[0])
    );
    let peers: serde_json::Map<_, _> =
        peers().map(|(&name, time)| (name.into(), json!(time))).collect();
    let record = json!({
        "number": number, "case": case.to_string(), "size": case.size.name(), "threads": options.threads,
        "seconds": times[0], "copy": times[1], "peers": peers, "differing": differing,
    });
    println!("{record}");
    Ok(())
}
