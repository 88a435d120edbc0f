//! Why a request gets no answer: a status, a code and a message, which a dialect writes in its own
//! form.

use forebay_driver::engine::EngineError;

use crate::error::{Cause, Error};

#[derive(Clone, Debug)]
pub(super) struct ApiError {
    pub status: u16,
    pub code: Option<&'static str>,
    /// The request's field that is at fault.
    pub param: Option<&'static str>,
    pub message: String,
    /// For a 405, the methods that the path takes.
    pub allow: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code: Some(code), param: None, message: message.into(), allow: None }
    }

    pub fn invalid(param: Option<&'static str>, message: impl ToString) -> Self {
        Self { status: 400, code: None, param, message: one_line(&message), allow: None }
    }

    pub fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::invalid(None, format_args!("the request is not valid HTTP: {cause}"))
    }

    pub fn wrong_method(path: &str, methods: &'static str) -> Self {
        let error = Self::new(405, "method_not_allowed", format!("{path} takes {methods}"));
        Self { allow: Some(methods), ..error }
    }

    pub fn too_slow() -> Self {
        Self::new(408, "request_timeout", "the request took too long to arrive")
    }

    pub fn memory_full() -> Self {
        Self::new(429, "memory_full", "other requests hold the server's memory; try again")
    }

    /// The request is at fault.
    pub fn refused(error: Error) -> Self {
        let is_too_long = matches!(error.cause(), Cause::Engine(EngineError::ContextFull { .. }));
        match is_too_long || error.is_too_many_tokens() {
            true => Self::new(400, "context_length_exceeded", one_line(&error)),
            false => Self::invalid(None, error),
        }
    }

    /// The server is at fault.
    pub fn failed(error: &Error) -> Self {
        Self::new(500, "generation_failed", one_line(error))
    }

    pub fn stopping() -> Self {
        Self::new(503, "shutting_down", "the server is stopping")
    }
}

/// A message may quote the request, and is cut so that a response stays small.
fn one_line(message: &impl ToString) -> String {
    const MAX_BYTES: usize = 1024;
    let message = message.to_string();
    let message = &message[..message.floor_char_boundary(MAX_BYTES)];
    message.lines().map(str::trim).collect::<Vec<_>>().join("; ")
}
