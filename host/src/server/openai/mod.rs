//! OpenAI's dialect: `/v1/chat/completions`, `/v1/completions`, and the objects for models and
//! errors.

mod chat;
mod format;
mod logprobs;
mod offsets;
mod request;
mod response;
mod unsupported;

use serde_json::{Value, json};

use super::api_error::ApiError;
use super::completion::Route;
use super::fields::Fields;
use super::shared::Server;

pub(super) static ROUTES: [Route; 2] = [
    Route {
        path: "/v1/chat/completions",
        parse: |body, settings| request::parse(Endpoint::Chat, body, settings),
        json_trees: 2,
    },
    Route {
        path: "/v1/completions",
        parse: |body, settings| request::parse(Endpoint::Text, body, settings),
        json_trees: 1,
    },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Endpoint {
    Chat,
    Text,
}

/// For another dialect: refuses the fields of this one that a client might expect it to obey.
pub(super) fn refuse_own_fields(fields: &Fields) -> Result<(), ApiError> {
    fields.refuse_unless_neutral(unsupported::EVERYWHERE)?;
    fields.refuse_unless_neutral(unsupported::IN_A_CHAT)?;
    fields.refuse_unless_neutral(unsupported::IN_OTHER_DIALECTS)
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
