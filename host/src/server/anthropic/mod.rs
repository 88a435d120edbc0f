//! Anthropic's dialect: `/v1/messages`, `/v1/messages/count_tokens`, and the object for errors.

mod messages;
mod request;
mod response;
mod tools;

use serde_json::{Value, json};

use super::api_error::{ApiError, Detail};
use super::completion::Route;
use crate::ContextOverflow;

pub(super) static ROUTES: [Route; 2] = [
    Route { path: "/v1/messages", parse: request::parse, json_trees: 2 },
    Route { path: "/v1/messages/count_tokens", parse: request::parse_count, json_trees: 2 },
];

/// The form from which Anthropic's clients make their exceptions.
pub(super) fn error(error: &ApiError) -> Value {
    let kind = match error.status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 => "timeout_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Claude Code compacts a conversation on these words, by as much as the numbers say.
    let message = match error.detail {
        Detail::Overflow(ContextOverflow { tokens: Some(tokens), context, .. }) => {
            format!("prompt is too long: {tokens} tokens > {context} maximum")
        }
        Detail::Overflow(ContextOverflow { context, .. }) => {
            format!("prompt is too long: it passes the maximum of {context} tokens")
        }
        _ => error.message.clone(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
