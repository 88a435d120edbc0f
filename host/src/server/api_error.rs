//! Why a request gets no answer: a status, a code and a message, which a dialect writes in its own
//! form. The message is for the client, and names no flag and no path. Those go in the advice,
//! which only the operator's log gets.

use forebay_shared::size::Size;

use crate::{ContextOverflow, Error};

#[derive(Clone, Debug)]
pub(super) struct ApiError {
    pub status: u16,
    pub code: Option<&'static str>,
    /// The request's field that is at fault.
    pub param: Option<&'static str>,
    pub message: String,
    pub advice: Option<String>,
    pub detail: Detail,
}

/// What a header or a dialect needs of some errors.
#[derive(Clone, Debug)]
pub(super) enum Detail {
    None,
    /// The methods that the path takes.
    Allow(&'static str),
    Overflow(ContextOverflow),
    /// The events that tell it, in a response with the status 200.
    Stream(Vec<u8>),
}

impl ApiError {
    pub fn new(status: u16, code: &'static str, message: impl ToString) -> Self {
        Self { status, code: Some(code), ..Self::invalid(None, message) }
    }

    pub fn invalid(param: Option<&'static str>, message: impl ToString) -> Self {
        let message = one_line(&message);
        Self { status: 400, code: None, param, message, advice: None, detail: Detail::None }
    }

    /// `advice` is for the operator, and must not quote the request.
    pub fn advising(self, advice: impl ToString) -> Self {
        Self { advice: Some(one_line(&advice)), ..self }
    }

    pub fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::invalid(None, format_args!("the request is not valid HTTP: {cause}"))
    }

    pub fn wrong_method(path: &str, methods: &'static str) -> Self {
        let error = Self::new(405, "method_not_allowed", format!("{path} takes {methods}"));
        Self { detail: Detail::Allow(methods), ..error }
    }

    pub fn too_slow() -> Self {
        Self::new(408, "request_timeout", "the request took too long to arrive")
    }

    pub fn too_large(max_bytes: u64) -> Self {
        let message = format!("the request is larger than the limit of {}", Size(max_bytes));
        Self::new(413, "request_too_large", message).advising("--max-request raises the limit")
    }

    pub fn queue_full() -> Self {
        Self::new(429, "queue_full", "the queue is full; try again")
            .advising("--queue lets more requests wait")
    }

    pub fn memory_full() -> Self {
        Self::new(429, "memory_full", "other requests hold the server's memory; try again")
            .advising("a larger --max-request gives the server more memory")
    }

    /// The request is at fault.
    pub fn refused(error: Error) -> Self {
        match error.context_overflow() {
            Some(overflow) => Self::context_full(overflow),
            None => Self {
                advice: error.private_message().as_ref().map(one_line),
                ..Self::invalid(None, error.public_message())
            },
        }
    }

    /// LiteLLM looks for the first words, and LangChain for "prompt is too long" or, in a stream,
    /// for "exceeds the context window".
    fn context_full(overflow: ContextOverflow) -> Self {
        let length = overflow.tokens.map(|tokens| format!(" with {tokens} tokens"));
        let message = format!(
            "This model's maximum context length is {} tokens. The prompt is too long: it exceeds \
             the context window{}.",
            overflow.context,
            length.unwrap_or_default()
        );
        let error = Self::new(400, "context_length_exceeded", message);
        Self { detail: Detail::Overflow(overflow), ..error }.advising("--context raises the limit")
    }

    /// The server is at fault.
    pub fn failed(error: &Error) -> Self {
        let message = format!("{}; the server's log says more", error.public_message());
        Self::new(500, "generation_failed", message).advising(error)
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
