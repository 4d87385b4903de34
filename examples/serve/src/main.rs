//! Serves embeddings and chats. `worker.rs` is the part to read first.

mod health;
mod metrics;
mod models;
mod openai;
mod placement;
mod queue;
mod routes;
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
use blobmath::{DType, Encoding, Precision};
use blobmath_models::{Bert, weight_format};
use clap::Parser;
use health::Health;
use metrics::Metrics;
use models::Models;
use placement::Placement;
use queue::Jobs;
use routes::Service;
use tokio::{net::TcpListener, sync::oneshot};
use worker::Worker;

/// The maximum number of texts in one request, as in OpenAI's API.
const MAX_TEXTS: u32 = 2048;
/// At shutdown, how long clients have to fetch their answers after the last one is computed.
const GRACE: Duration = Duration::from_secs(5);

/// An OpenAI-compatible server for POST /v1/embeddings and, with --chat-model, POST /v1/chat/completions.
#[derive(Parser)]
struct Options {
    /// The address to listen on; 0.0.0.0 opens it to the network, without any authentication
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The sentence-transformers model for embeddings: a local folder, or a name on the Hugging Face Hub
    #[arg(long, value_name = "DIR", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// Serve only chats, and load no embedding model
    #[arg(long, requires = "chat_model", conflicts_with = "model")]
    no_embeddings: bool,
    /// The chat model, a Llama, Mistral, Qwen2 or Qwen3 with a chat template: a name on the Hugging Face Hub, a local
    /// folder, or a GGUF file
    #[arg(long, value_name = "MODEL")]
    chat_model: Option<String>,
    /// Convert the chat model's weights to this format: f32, f16, bf16, i8, q8, q6k, q5k, q5, q4k or q4 [default: the
    /// file's format]
    #[arg(long, value_name = "FORMAT", value_parser = weight_format, requires = "chat_model")]
    chat_weights: Option<Encoding>,
    /// The maximum number of chats that each worker runs at once; further chats wait in the queue
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=4096))]
    chats: u32,
    /// The capacity of each worker's key-value cache, in tokens; a chat that does not fit into the free part gets
    /// status 503
    #[arg(long, value_name = "TOKENS", default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(16..))]
    cache_tokens: u32,
    /// The dtype of the key-value cache: f32, f16 or i8 [default: f16, or f32 if the weights are f32]
    #[arg(long, value_name = "DTYPE", requires = "chat_model")]
    cache_dtype: Option<DType>,
    /// Run the chat model even if its generation_config.json asks for unsupported decoding, such as beam search
    #[arg(long, requires = "chat_model")]
    ignore_generation_config: bool,
    /// One device per worker thread, each optionally followed by @ and the cores to pin it to: cpu,cpu or
    /// cuda:0,cpu@2-5
    #[arg(long, value_name = "DEVICES", value_delimiter = ',', default_value = "cpu")]
    workers: Vec<Placement>,
    /// The maximum number of texts and chats that are waiting or running; further requests get status 503
    #[arg(long, value_name = "TEXTS", default_value_t = MAX_TEXTS, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    queue: u32,
    /// Stop adding texts to an embedding batch once it has this many tokens; use a few thousand on a GPU
    #[arg(long, value_name = "TOKENS", default_value_t = Bert::BATCH_TOKENS)]
    batch_tokens: usize,
    /// The memory limit of each worker's context in MiB, including its cache [default: no limit]
    #[arg(long, value_name = "MIB")]
    memory_limit: Option<usize>,
    /// The precision of matrix products: f32, tf32, bf16 or int8
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
}

fn main() -> ExitCode {
    match run(Arc::new(Options::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Arc<Options>) -> Result<()> {
    // The blocking threads render and tokenise chat prompts.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(2)
        .enable_all()
        .build()?;
    let listener = runtime.block_on(TcpListener::bind((&options.host[..], options.port)));
    let listener =
        listener.with_context(|| format!("cannot listen on {}:{}", options.host, options.port))?;
    let models = Arc::new(Models::load(&options)?);
    let ((queue, jobs), metrics) = (queue::new(options.queue), Metrics::new()?);
    let health = Arc::new(Health::new(options.workers.len()));
    let workers = start_workers(&options, &models, &jobs, &metrics, &health)?;

    let service =
        Arc::new(Service { models, options, started: openai::now(), queue, metrics, health });
    runtime.block_on(serve(listener, service))?;
    // Dropping the runtime drops the last handler and with it the queue, which makes the workers exit.
    drop(runtime);
    workers
        .into_iter()
        .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a worker panicked")))
}

fn start_workers(
    options: &Arc<Options>,
    models: &Arc<Models>,
    jobs: &Jobs,
    metrics: &Metrics,
    health: &Arc<Health>,
) -> Result<Vec<JoinHandle<()>>> {
    let threads = (thread::available_parallelism()?.get() / options.workers.len()).max(1);
    let memory_limit =
        options.memory_limit.map_or(usize::MAX, |mebibytes| mebibytes.saturating_mul(1 << 20));
    let start = |(index, placement): (usize, &Placement)| {
        let worker = Worker {
            models: models.clone(),
            options: options.clone(),
            jobs: jobs.clone(),
            health: health.clone(),
            metrics: metrics.worker(index, &placement.device)?,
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

/// Serves until a signal says to stop, and returns after it has answered the requests that it had accepted by then.
async fn serve(listener: TcpListener, service: Arc<Service>) -> Result<()> {
    let told_to_stop = termination()?;
    println!("listening on http://{}", listener.local_addr()?);
    let (stop, stopping) = oneshot::channel();
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let server = axum::serve(listener, routes::router(service.clone()));
    let server = server.with_graceful_shutdown(async { stopping.await.unwrap_or(()) });
    // Without this deadline, the server would wait for ever on a client that stalls in mid-request.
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
