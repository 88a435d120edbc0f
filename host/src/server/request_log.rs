//! The request log: one line for each request, written when its response ends or its client leaves.
//!
//! A line has no header, query or body. Of the client's bytes it has only the method and the path,
//! cut short and escaped, so that they cannot forge a line or a field.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::api_error::ApiError;
use super::events::{Event, Outcome};
use super::settings::Settings;

const MAX_QUOTED_BYTES: usize = 128;
/// nginx's status for a client that left before its response began.
const CLIENT_LEFT: u16 = 499;

/// What is known of a request so far. The line is written when the last owner drops it.
pub(super) struct Record {
    log: fn(fmt::Arguments<'_>),
    is_enabled: bool,
    method_and_path: String,
    arrived: Instant,
    status: Cell<u16>,
    first_output: Cell<Option<Duration>>,
    end: RefCell<End>,
}

enum End {
    /// The response has no answer of the model's.
    Plain,
    /// The model is at work. If the record ends so, the client has left.
    Open,
    Answered {
        prompt: usize,
        cached: usize,
        generated: usize,
    },
    Failed {
        code: &'static str,
        advice: Option<String>,
        is_our_fault: bool,
    },
}

impl Record {
    pub fn new(settings: &Settings, method: &str, path: &str) -> Rc<Self> {
        Rc::new(Self {
            log: settings.log,
            is_enabled: settings.logs_requests,
            method_and_path: format!("{} {}", escaped(method), escaped(path)),
            arrived: Instant::now(),
            status: CLIENT_LEFT.into(),
            first_output: None.into(),
            end: End::Plain.into(),
        })
    }

    pub fn set_status(&self, status: u16) {
        self.status.set(status);
    }

    pub fn submitted(&self) {
        self.end.replace(End::Open);
    }

    pub fn observe(&self, event: &Event) {
        match event {
            Event::Done(_) => {}
            Event::Failed(error) => self.failed(error),
            _ => self.first_output.update(|first| first.or_else(|| Some(self.arrived.elapsed()))),
        }
    }

    pub fn answered(&self, outcome: &Outcome) {
        self.end.replace(End::Answered {
            prompt: outcome.prompt_tokens,
            cached: outcome.cached_tokens,
            generated: outcome.completion_tokens,
        });
    }

    /// The error's message stays out, since it may quote the request.
    pub fn failed(&self, error: &ApiError) {
        self.end.replace(End::Failed {
            code: error.code.unwrap_or("invalid_request"),
            advice: error.advice.clone(),
            is_our_fault: error.status == 500,
        });
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let now = chrono::Utc::now().format("%Y-%m-%dT%H:%M:%SZ");
        write!(f, "{now} {} {}", self.method_and_path, self.status.get())?;
        let end = self.end.borrow();
        if let End::Answered { prompt, cached, generated } = *end {
            write!(f, " prompt={prompt} cached={cached} generated={generated}")?;
        }
        if let Some(time) = self.first_output.get() {
            write!(f, " ttft={:.3}s", time.as_secs_f64())?;
        }
        write!(f, " total={:.3}s", self.arrived.elapsed().as_secs_f64())?;
        match &*end {
            End::Open => write!(f, " error=cancelled"),
            End::Plain if self.status.get() == CLIENT_LEFT => write!(f, " error=cancelled"),
            End::Failed { code, advice: None, .. } => write!(f, " error={code}"),
            End::Failed { code, advice: Some(advice), .. } => {
                write!(f, " error={code} advice={advice:?}")
            }
            End::Plain | End::Answered { .. } => Ok(()),
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        // The client of a 500 is told to look here for its cause.
        if self.is_enabled || matches!(self.end.get_mut(), End::Failed { is_our_fault: true, .. }) {
            (self.log)(format_args!("{self}"));
        }
    }
}

/// Percent-encodes all but visible ASCII. A path may hold UTF-8, and so line breaks and escape codes.
fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for byte in text.bytes().take(MAX_QUOTED_BYTES) {
        match byte.is_ascii_graphic() && byte != b'"' {
            true => escaped.push(byte.into()),
            false => _ = write!(escaped, "%{byte:02X}"),
        }
    }
    if text.len() > MAX_QUOTED_BYTES { escaped + "..." } else { escaped }
}
