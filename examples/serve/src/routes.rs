//! The HTTP handlers. They compute nothing, so they never block the runtime's thread.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, Request, State},
    http::{Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use crate::{
    Options,
    health::Health,
    metrics::Metrics,
    models::Models,
    openai::{
        self, Refusal,
        embeddings::{self, Limits},
    },
    queue::{Chat, Client, Queue},
};

const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_BODY_TIME: Duration = Duration::from_secs(30);

pub struct Service {
    pub models: Arc<Models>,
    pub options: Arc<Options>,
    /// When the server started, in seconds since 1970.
    pub started: u64,
    pub queue: Queue,
    pub metrics: Metrics,
    pub health: Arc<Health>,
}

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route(
            "/v1/embeddings",
            post(async |service: State<Arc<Service>>, request| {
                timed(&service, embed(&service, request)).await
            }),
        )
        .route(
            "/v1/chat/completions",
            post(async |service: State<Arc<Service>>, request| {
                timed(&service, chat(&service, request)).await
            }),
        )
        .route("/v1/models", get(models))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| {
            Refusal::new(StatusCode::NOT_FOUND, format!("there is no endpoint at {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not accept the method {method}", uri.path()),
            )
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(service)
}

async fn timed(
    service: &Service,
    handling: impl Future<Output = Result<Response, Refusal>>,
) -> Response {
    let start = Instant::now();
    let response = handling.await.into_response();
    service.metrics.record_request(response.status().as_u16(), start.elapsed());
    response
}

fn full() -> Refusal {
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the queue is full: try again later")
}

async fn embed(service: &Service, request: Request) -> Result<Response, Refusal> {
    let missing = || {
        Refusal::new(
            StatusCode::NOT_FOUND,
            "no embedding model is served: the server was started with --no-embeddings",
        )
    };
    let dimensions = service.models.embedding.as_ref().ok_or_else(missing)?.dimensions();
    let limits = Limits { texts: service.options.queue.min(crate::MAX_TEXTS) as usize, dimensions };
    let (texts, encoding) = embeddings::parse(&body(request).await?, &limits)?;
    let mut embeddings = Vec::new();
    for answer in service.queue.offer_texts(texts).ok_or_else(full)? {
        let answer = answer.await.unwrap_or_else(|_| Err("the worker has stopped".into()));
        let failed = |why| {
            Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, format!("embedding failed: {why}"))
        };
        embeddings.push(answer.map_err(failed)?);
    }
    Ok(embeddings::answer(&service.options.model, embeddings, encoding))
}

async fn chat(service: &Service, request: Request) -> Result<Response, Refusal> {
    let missing = || {
        Refusal::new(
            StatusCode::NOT_FOUND,
            "no chat model is served: the server was started without --chat-model",
        )
    };
    let stopped = || {
        Refusal::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the thread that handled this chat has stopped",
        )
    };
    let name = service.options.chat_model.as_ref().ok_or_else(missing)?;
    let (body, models, cache) =
        (body(request).await?, service.models.clone(), service.options.cache_tokens as usize);
    let place = service.queue.places(1).ok_or_else(full)?;
    // The closure owns the queue place, because parsing continues even if the client disconnects.
    let parse = move || {
        let model = models.chat.as_ref().ok_or_else(missing)?;
        openai::chat::parse(&body, model, model.network().context().min(cache))
            .map(|parsed| (parsed, place))
    };
    let ((request, form), place) =
        tokio::task::spawn_blocking(parse).await.map_err(|_| stopped())??;

    let ((events, receiver), (verdict, taken)) = (mpsc::unbounded_channel(), oneshot::channel());
    service.queue.offer_chat(Chat {
        request,
        client: Arc::new(Client { _place: place, events }),
        verdict,
    });
    taken.await.map_err(|_| stopped())??;
    openai::chat::answer(name, form, receiver).await
}

async fn models(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let Options { chat_model, model, no_embeddings, .. } = &*service.options;
    let names = chat_model.iter().chain((!no_embeddings).then_some(model));
    let item = |name| json!({"id": name, "object": "model", "created": service.started, "owned_by": "blobmath"});
    Json(json!({"object": "list", "data": Vec::from_iter(names.map(item))}))
}

async fn body(request: Request) -> Result<Bytes, Refusal> {
    let too_large = || {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request body is over the limit of {MAX_BODY_BYTES} bytes"),
        )
    };
    match tokio::time::timeout(MAX_BODY_TIME, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(fault)) if fault.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(fault)) => Err(Refusal::new(fault.status(), fault.body_text())),
        Err(_) => Err(Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the request body did not arrive within {MAX_BODY_TIME:?}"),
        )),
    }
}

async fn health(State(service): State<Arc<Service>>) -> Result<impl IntoResponse, Refusal> {
    match service.health.first_loss() {
        None => Ok(Json(json!({"status": "ok"}))),
        Some(cause) => Err(Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("a worker has lost its device: {cause}"),
        )),
    }
}

async fn metrics(State(service): State<Arc<Service>>) -> Result<impl IntoResponse, Refusal> {
    let text = service.metrics.text(service.queue.len());
    let text =
        text.map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
