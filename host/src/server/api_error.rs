//! Errors in the form from which OpenAI's clients make their exceptions.

use forebay_driver::engine::EngineError;
use serde_json::{Value, json};

use crate::error::{Cause, Error};

#[derive(Clone, Debug)]
pub(super) struct ApiError {
    pub status: u16,
    code: Option<&'static str>,
    param: Option<&'static str>,
    message: String,
}

impl ApiError {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code: Some(code), param: None, message: message.into() }
    }

    pub fn invalid(param: Option<&'static str>, message: impl ToString) -> Self {
        Self { status: 400, code: None, param, message: one_line(&message) }
    }

    /// The request is at fault.
    pub fn refused(error: Error) -> Self {
        match error.cause() {
            Cause::Engine(EngineError::ContextFull { .. }) => {
                Self::new(400, "context_length_exceeded", one_line(&error))
            }
            _ => Self::invalid(None, error),
        }
    }

    /// The server is at fault.
    pub fn failed(error: &Error) -> Self {
        Self::new(500, "generation_failed", one_line(error))
    }

    pub fn stopping() -> Self {
        Self::new(503, "shutting_down", "the server is stopping")
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

fn one_line(message: &impl ToString) -> String {
    message.to_string().lines().map(str::trim).collect::<Vec<_>>().join("; ")
}
