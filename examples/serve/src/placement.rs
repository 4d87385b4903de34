//! Parses `--workers`, which says where each worker runs.

use std::str::FromStr;

use anyhow::{Context as _, Error, Result, ensure};
use blobmath::{Context, ContextBuilder, Device};

/// A device, optionally followed by `@` and the cores for its thread: `cuda:0`, `cpu@2`, `cpu@0-3+8-11`.
#[derive(Clone)]
pub struct Placement {
    pub device: Device,
    cores: Option<Vec<usize>>,
}

impl Placement {
    /// The builder of the worker's context. It uses `threads` threads if the placement names no cores.
    pub fn context(&self, threads: usize) -> ContextBuilder {
        let builder = Context::builder(self.device.clone());
        match &self.cores {
            Some(cores) => builder.cores(cores),
            None => builder.threads(threads),
        }
    }
}

impl FromStr for Placement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Placement> {
        let (device, cores) =
            text.split_once('@').map_or((text, None), |(device, cores)| (device, Some(cores)));
        Ok(Placement { device: device.parse()?, cores: cores.map(parse_cores).transpose()? })
    }
}

fn parse_cores(text: &str) -> Result<Vec<usize>> {
    let core = |text: &str| {
        text.trim().parse::<u16>().with_context(|| format!("{text:?} is not a core number"))
    };
    let mut cores = Vec::new();
    for range in text.split('+') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        ensure!(core(first)? <= core(last)?, "the cores {range} run backwards");
        cores.extend((core(first)?..=core(last)?).map(usize::from));
    }
    cores.sort_unstable();
    cores.dedup();
    Ok(cores)
}
