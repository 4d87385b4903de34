//! The requests, responses and errors of OpenAI's API.

pub mod chat;
pub mod embeddings;

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Map, Value, json};

pub struct Refusal {
    status: StatusCode,
    message: String,
    parameter: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Refusal {
        Refusal { status, message: message.into(), parameter: None }
    }

    fn of(parameter: &str, fault: impl AsRef<str>) -> Refusal {
        let message = format!("`{parameter}` {}", fault.as_ref());
        Refusal { status: StatusCode::BAD_REQUEST, message, parameter: Some(parameter.into()) }
    }

    fn body(&self) -> Value {
        let kind =
            if self.status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": null}})
    }
}

impl From<blobmath_models::Refusal> for Refusal {
    fn from(refusal: blobmath_models::Refusal) -> Refusal {
        match refusal {
            blobmath_models::Refusal::Invalid(fault) => {
                Refusal::new(StatusCode::BAD_REQUEST, fault)
            }
            full => {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format!("{full}: try again later"))
            }
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::SERVICE_UNAVAILABLE)
            .then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, Json(self.body())).into_response()
    }
}

/// The fields of a request's body.
fn fields(body: &[u8]) -> Result<Map<String, Value>, Refusal> {
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).map_err(
        |why| {
            Refusal::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {why}"))
        },
    )
}

/// The Unix time in seconds.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
