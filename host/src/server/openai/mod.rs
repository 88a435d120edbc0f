//! OpenAI's dialect: `/v1/chat/completions`, `/v1/completions`, and the objects for models and
//! errors.

mod request;
mod response;

use serde_json::{Value, json};

pub(super) use self::request::{parse_chat, parse_text};
use super::api_error::ApiError;
use super::shared::Server;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Endpoint {
    Chat,
    Text,
}

pub(super) fn model(server: &Server) -> Value {
    json!({
        "id": server.settings.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "forebay",
        "max_model_len": server.context,
    })
}

/// The form from which OpenAI's clients make their exceptions.
pub(super) fn error(ApiError { status, code, param, message, .. }: &ApiError) -> Value {
    let kind = match status {
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
}
