//! Serves sentence embeddings. `bert/mod.rs` and `worker.rs` are the parts to read first.

mod bert;
mod health;
mod hub;
mod metrics;
mod model;
mod modules;
mod openai;
mod placement;
mod pooling;
mod queue;
mod routes;
mod settings;
mod tokenizer;
mod worker;

use std::{
    process::ExitCode,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use anstream::{eprintln, println};
use anyhow::{Context as _, Result, anyhow};
use axum::serve::ListenerExt;
use blobmath::Precision;
use clap::Parser;
use health::Health;
use metrics::Metrics;
use model::Model;
use openai::Limits;
use placement::Placement;
use queue::Jobs;
use routes::Service;
use tokio::{net::TcpListener, sync::oneshot};
use worker::Worker;

/// As OpenAI allows in one request.
const MAX_TEXTS: u32 = 2048;
/// After the last answer is computed, clients have this long to fetch theirs.
const GRACE: Duration = Duration::from_secs(5);

/// Serves sentence embeddings at POST /v1/embeddings, as OpenAI's API defines it.
#[derive(Parser)]
struct Options {
    /// The address to listen on; 0.0.0.0 opens it to the network, without any authentication
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// A sentence-transformers BERT model: its folder, or its name on the hub
    #[arg(long, value_name = "DIR", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// A device for each worker thread, and its cores if you wish: cpu,cpu or cuda:0,cpu@2-5
    #[arg(long, value_name = "DEVICES", value_delimiter = ',', default_value = "cpu")]
    workers: Vec<Placement>,
    /// The texts that may be unanswered at once; requests beyond that get 503
    #[arg(long, value_name = "TEXTS", default_value_t = MAX_TEXTS, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    queue: u32,
    /// A batch takes no further text once it has this many tokens; a GPU wants some thousands
    #[arg(long, value_name = "TOKENS", default_value_t = bert::BATCH_TOKENS)]
    batch_tokens: usize,
    /// What each worker's context may allocate, its cache included [default: no limit]
    #[arg(long, value_name = "MIB")]
    memory_limit: Option<usize>,
    /// What the layers multiply in: f32, tf32, bf16 or int8
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind((&options.host[..], options.port)));
    let listener =
        listener.with_context(|| format!("cannot listen on {}:{}", options.host, options.port))?;
    let first_device = options.workers[0].device.clone();
    let model = Arc::new(Model::load(&options.model, options.precision, first_device)?);
    let ((queue, jobs), metrics) = (queue::new(options.queue), Metrics::new()?);
    let health = Arc::new(Health::new(options.workers.len()));
    let workers = start_workers(&options, &model, &jobs, &metrics, &health)?;

    let limits =
        Limits { texts: options.queue.min(MAX_TEXTS) as usize, dimensions: model.dimensions };
    let service = Arc::new(Service { model_name: options.model, limits, queue, metrics, health });
    runtime.block_on(serve(listener, service))?;
    // The last handler goes with the runtime, the queue with that, and so the workers end.
    drop(runtime);
    workers
        .into_iter()
        .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a worker panicked")))
}

fn start_workers(
    options: &Options,
    model: &Arc<Model>,
    jobs: &Jobs,
    metrics: &Metrics,
    health: &Arc<Health>,
) -> Result<Vec<JoinHandle<()>>> {
    let threads = (thread::available_parallelism()?.get() / options.workers.len()).max(1);
    let memory_limit =
        options.memory_limit.map_or(usize::MAX, |mebibytes| mebibytes.saturating_mul(1 << 20));
    let start = |(index, placement): (usize, &Placement)| {
        let worker = Worker {
            model: model.clone(),
            jobs: jobs.clone(),
            health: health.clone(),
            metrics: metrics.worker(index, &placement.device)?,
            batch_tokens: options.batch_tokens,
        };
        let name = format!("worker {index}");
        let context = placement.context(threads).precision(options.precision);
        let started = worker.start(name.clone(), context.memory_limit(memory_limit));
        let (thread, hardware) = started.with_context(|| format!("{name} cannot start"))?;
        println!("{name} on {}: {hardware}", placement.device);
        Ok(thread)
    };
    options.workers.iter().enumerate().map(start).collect()
}

/// Returns once it has been told to stop, and has answered what it had accepted by then.
async fn serve(listener: TcpListener, service: Arc<Service>) -> Result<()> {
    let told_to_stop = termination()?;
    println!("listening on http://{}", listener.local_addr()?);
    let (stop, stopping) = oneshot::channel();
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let server = axum::serve(listener, routes::router(service.clone()));
    let server = server.with_graceful_shutdown(async { stopping.await.unwrap_or(()) });
    // The server alone would wait for ever on a client that stalls in mid-request.
    let deadline = async {
        told_to_stop.await;
        let _ = stop.send(());
        service.queue.drain().await;
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        outcome = server => Ok(outcome?),
        () = deadline => Ok(()),
    }
}

#[cfg(unix)]
fn termination() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn termination() -> Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
