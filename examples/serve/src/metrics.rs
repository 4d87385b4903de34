//! The Prometheus metrics that `GET /metrics` reports.

use std::time::Duration;

use blobmath::{Device, Stats};
use blobmath_models::Generator;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result,
    TextEncoder, core::Collector,
};

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    seconds: Histogram,
    queued: IntGauge,
}

pub struct WorkerMetrics {
    batches: IntCounter,
    failed_batches: IntCounter,
    texts: IntCounter,
    tokens: IntCounter,
    chats: IntGauge,
    chat_tokens: IntCounter,
    cache_room: IntGauge,
    kernel_calls: IntCounter,
    allocations: IntCounter,
    uploaded: IntCounter,
    downloaded: IntCounter,
    live: IntGauge,
    cached: IntGauge,
}

fn registered<M: Collector + Clone + 'static>(registry: &Registry, metric: Result<M>) -> Result<M> {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    pub fn new() -> Result<Metrics> {
        let registry = Registry::new();
        let requests =
            Opts::new("serve_requests_total", "Requests for embeddings and chats, by status");
        let seconds = HistogramOpts::new(
            "serve_request_seconds",
            "Seconds to answer a request with status 200, or to start its stream",
        );
        Ok(Metrics {
            requests: registered(&registry, IntCounterVec::new(requests, &["status"]))?,
            seconds: registered(&registry, Histogram::with_opts(seconds))?,
            queued: registered(
                &registry,
                IntGauge::new("serve_queued_texts", "Texts and chats not yet answered"),
            )?,
            registry,
        })
    }

    pub fn worker(&self, index: usize, device: &Device) -> Result<WorkerMetrics> {
        let options = |name: &str, help: &str| {
            Opts::new(name, help)
                .const_label("worker", index.to_string())
                .const_label("device", device.to_string())
        };
        let counter =
            |name, help| registered(&self.registry, IntCounter::with_opts(options(name, help)));
        let gauge =
            |name, help| registered(&self.registry, IntGauge::with_opts(options(name, help)));
        Ok(WorkerMetrics {
            batches: counter("serve_batches_total", "Embedding batches")?,
            failed_batches: counter("serve_failed_batches_total", "Embedding batches that failed")?,
            texts: counter("serve_texts_total", "Texts in all batches")?,
            tokens: counter("serve_tokens_total", "Tokens in all batches")?,
            chats: gauge("serve_chats", "Chats in the running batch, or paused")?,
            chat_tokens: counter("serve_chat_tokens_total", "Tokens generated for chats")?,
            cache_room: gauge(
                "serve_cache_free_tokens",
                "Tokens that the key-value cache has room for",
            )?,
            kernel_calls: counter("blobmath_kernel_calls_total", "Calls of the kernel table")?,
            allocations: counter(
                "blobmath_allocations_total",
                "Allocations that missed the buffer cache",
            )?,
            uploaded: counter("blobmath_uploaded_bytes_total", "Bytes sent to the device")?,
            downloaded: counter(
                "blobmath_downloaded_bytes_total",
                "Bytes fetched from the device",
            )?,
            live: gauge("blobmath_live_bytes", "Bytes in use between batches")?,
            cached: gauge("blobmath_cached_bytes", "Bytes in the buffer cache")?,
        })
    }

    pub fn record_request(&self, status: u16, time: Duration) {
        self.requests.with_label_values(&[status.to_string()]).inc();
        if status == 200 {
            self.seconds.observe(time.as_secs_f64());
        }
    }

    pub fn text(&self, queued: usize) -> Result<String> {
        self.queued.set(queued as i64);
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

impl WorkerMetrics {
    pub fn record_batch(&self, texts: &[Vec<u32>], has_succeeded: bool) {
        self.batches.inc();
        self.failed_batches.inc_by((!has_succeeded).into());
        self.texts.inc_by(texts.len() as u64);
        self.tokens.inc_by(texts.iter().map(|text| text.len() as u64).sum());
    }

    pub fn record_chats(&self, chats: &Generator<impl Clone>, new_tokens: usize) {
        self.chats.set(chats.len() as i64);
        self.chat_tokens.inc_by(new_tokens as u64);
        self.cache_room.set(chats.available() as i64);
    }

    /// A context's stats can only be read on its own thread, so the worker copies them here after each batch.
    pub fn record_stats(&self, stats: &Stats) {
        let raise = |counter: &IntCounter, total: u64| counter.inc_by(total - counter.get());
        raise(&self.kernel_calls, stats.kernel_calls);
        raise(&self.allocations, stats.allocations);
        raise(&self.uploaded, stats.bytes_uploaded);
        raise(&self.downloaded, stats.bytes_downloaded);
        self.live.set(stats.bytes_live as i64);
        self.cached.set(stats.bytes_cached as i64);
    }
}
