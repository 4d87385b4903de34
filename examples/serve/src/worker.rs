//! A thread that is pinned to one context, and embeds whatever waits as one batch.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use anstream::eprintln;
use anyhow::{Context as _, Result, anyhow};
use blobmath::{ContextBuilder, current};

use crate::{
    health::Health,
    metrics::WorkerMetrics,
    model::Model,
    queue::{Embedding, Job, Jobs},
};

pub struct Worker {
    pub model: Arc<Model>,
    pub jobs: Jobs,
    pub health: Arc<Health>,
    pub metrics: WorkerMetrics,
    /// A batch takes no further text once it has this many.
    pub batch_tokens: usize,
}

impl Worker {
    /// Returns once the worker has shown that it can embed, with what its device is.
    pub fn start(self, name: String, context: ContextBuilder) -> Result<(JoinHandle<()>, String)> {
        let (report, outcome) = mpsc::channel();
        let thread = thread::Builder::new().name(name).spawn(move || {
            let prepared = self.prepare(context);
            let is_ready = prepared.is_ok();
            if report.send(prepared).is_ok() && is_ready {
                self.serve();
            }
        })?;
        Ok((thread, outcome.recv().context("its thread has ended")??))
    }

    /// The first batch packs or uploads the weights and compiles kernels, which no client should wait for.
    fn prepare(&self, context: ContextBuilder) -> Result<String> {
        context.build()?.pin()?;
        self.embed(&[self.model.tokens("ready")?])?;
        self.metrics.record_stats(&current::stats()?);
        Ok(current::describe()?)
    }

    /// A worker that has lost its device leaves the texts to the others. The last stays, to refuse them.
    fn serve(&self) {
        let mut is_lost = false;
        while let Some((jobs, texts)) = self.next_batch() {
            if jobs.is_empty() {
                continue;
            }
            let outcome = contained(|| self.embed(&texts)).map_err(|error| format!("{error:#}"));
            let mut leaves = false;
            if outcome.is_err()
                && !is_lost
                && let Err(cause) = current::synchronize()
            {
                (is_lost, leaves) = (true, self.health.record_loss(cause.to_string()));
            }
            self.answer(jobs, &texts, outcome);
            if leaves {
                return;
            }
        }
    }

    fn next_batch(&self) -> Option<(Vec<Job>, Vec<Vec<u32>>)> {
        let (mut jobs, mut texts, mut tokens) = (Vec::new(), Vec::new(), 0);
        let is_open = self.jobs.gather(|job| {
            match contained(|| self.model.tokens(&job.text)) {
                Ok(text) => {
                    tokens += text.len();
                    texts.push(text);
                    jobs.push(job);
                }
                Err(error) => job.finish(Err(format!("{error:#}"))),
            }
            tokens < self.batch_tokens
        });
        is_open.then_some((jobs, texts))
    }

    fn answer(&self, jobs: Vec<Job>, texts: &[Vec<u32>], outcome: Result<Vec<f32>, String>) {
        self.metrics.record_batch(texts, outcome.is_ok());
        if let Ok(stats) = current::stats() {
            self.metrics.record_stats(&stats);
        }
        if let Err(error) = &outcome {
            eprintln!("a batch of {} texts has failed: {error}", texts.len());
        }
        let width = self.model.dimensions;
        for (index, (job, text)) in jobs.into_iter().zip(texts).enumerate() {
            let own = |all: &Vec<f32>| Embedding {
                values: all[index * width..][..width].into(),
                tokens: text.len(),
            };
            job.finish(outcome.as_ref().map(own).map_err(String::clone));
        }
    }

    fn embed(&self, texts: &[Vec<u32>]) -> Result<Vec<f32>> {
        Ok(self.model.embed(texts)?.to_vec()?)
    }
}

/// A panic fails this work, and not the worker.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("the worker panicked")))
}
