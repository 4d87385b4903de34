//! A worker thread, pinned to one context. It alternates between embedding a batch of texts and running one step of all
//! its chats.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use anstream::eprintln;
use anyhow::{Context as _, Result, anyhow};
use blobmath::{ContextBuilder, current};
use blobmath_models::{Event, Generator, Request, SentenceTransformer};

use crate::{
    Options,
    health::Health,
    metrics::WorkerMetrics,
    models::Models,
    queue::{Chat, Client, Embedding, Jobs},
};

type Chats<'m> = Generator<'m, Arc<Client>>;

pub struct Worker {
    pub models: Arc<Models>,
    pub options: Arc<Options>,
    pub jobs: Jobs,
    pub health: Arc<Health>,
    pub metrics: WorkerMetrics,
}

impl Worker {
    /// Starts the thread, and waits until it has run each model once. Also returns a description of its device.
    pub fn start(self, name: String, context: ContextBuilder) -> Result<(JoinHandle<()>, String)> {
        let (report, outcome) = mpsc::channel();
        let thread =
            thread::Builder::new().name(name).spawn(move || match self.prepare(context) {
                Ok((hardware, chats)) => {
                    report.send(Ok(hardware)).map_or((), |()| self.serve(chats))
                }
                Err(error) => _ = report.send(Err(error)),
            })?;
        Ok((thread, outcome.recv().context("its thread has ended")??))
    }

    /// Warms the models up. The first run packs or uploads the weights and compiles kernels, and no client should wait
    /// for that.
    fn prepare(&self, context: ContextBuilder) -> Result<(String, Option<Chats<'_>>)> {
        context.build()?.pin()?;
        self.models.embedding.iter().try_for_each(|model| model.encode(&["ready"]).map(drop))?;
        let chats = self.models.chat.as_ref().map(|model| {
            let mut request = Request::new(vec![0]);
            request.max_tokens = 1;
            model.generate(request)?;
            Generator::new(model, self.options.cache_tokens as usize, self.options.cache_dtype)
        });
        let chats = chats.transpose()?;
        chats.iter().for_each(|chats| self.metrics.record_chats(chats, 0));
        self.metrics.record_stats(&current::stats()?);
        Ok((current::describe()?, chats))
    }

    /// A worker that has lost its device exits, and leaves the jobs to the other workers. The last worker stays, to
    /// answer jobs with an error.
    fn serve(&self, mut chats: Option<Chats>) {
        let (mut is_lost, mut leaves) = (false, false);
        while !leaves && (chats.as_ref().is_some_and(|it| !it.is_empty()) || self.jobs.wait()) {
            // This runs before clients are told of a failure, so that `/health` already reports it by then.
            let mut explain = |error: anyhow::Error| {
                if !is_lost && let Err(cause) = current::synchronize() {
                    (is_lost, leaves) = (true, self.health.record_loss(cause.to_string()));
                }
                eprintln!("a batch has failed: {error:#}");
                format!("{error:#}")
            };
            self.models.embedding.iter().for_each(|model| self.embed(model, &mut explain));
            chats.iter_mut().for_each(|chats| self.step(chats, &mut explain));
        }
    }

    fn embed(&self, model: &SentenceTransformer, explain: impl FnOnce(anyhow::Error) -> String) {
        let (mut jobs, mut texts, mut tokens) = (Vec::new(), Vec::new(), 0);
        self.jobs.gather(|job| {
            match contained(|| model.tokens(&job.text)) {
                Ok(text) => {
                    tokens += text.len();
                    texts.push(text);
                    jobs.push(job);
                }
                Err(error) => job.finish(Err(format!("{error:#}"))),
            }
            tokens < self.options.batch_tokens
        });
        if jobs.is_empty() {
            return;
        }
        let outcome = contained(|| Ok(model.embed(&texts)?.to_vec::<f32>()?)).map_err(explain);
        self.metrics.record_batch(&texts, outcome.is_ok());
        current::stats().iter().for_each(|stats| self.metrics.record_stats(stats));
        let width = model.dimensions();
        for (index, (job, text)) in jobs.into_iter().zip(texts).enumerate() {
            let own = |all: &Vec<f32>| Embedding {
                values: all[index * width..][..width].into(),
                tokens: text.len(),
            };
            job.finish(outcome.as_ref().map(own).map_err(String::clone));
        }
    }

    fn step(&self, chats: &mut Chats, explain: impl FnOnce(anyhow::Error) -> String) {
        chats.retain(|client| !client.events.is_closed());
        let room = self.options.chats as usize - chats.len();
        for Chat { request, client, verdict } in self.jobs.chats(self.options.workers.len(), room) {
            _ = verdict.send(chats.add(request, client));
        }
        let events = contained(|| chats.step()).unwrap_or_else(|error| {
            let (why, mut failures) = (explain(error), Vec::new());
            chats.retain(|client| {
                failures.push((client.clone(), Event::Failed(anyhow!("{why}"))));
                false
            });
            failures
        });
        self.metrics.record_chats(
            chats,
            events.iter().filter(|(_, it)| matches!(it, Event::Token { .. })).count(),
        );
        current::stats().iter().for_each(|stats| self.metrics.record_stats(stats));
        for (client, event) in events {
            // At a chat's last event, free its queue place first, so that a client that immediately sends another
            // request finds room.
            let sender = client.events.clone();
            drop(client);
            _ = sender.send(event);
        }
    }
}

/// Turns a panic in `work` into an error, so that the worker survives.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("the worker panicked")))
}
