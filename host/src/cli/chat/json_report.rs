//! The object that `chat --json` prints. A chat can go on for ever, so its answers are not kept:
//! once they fill a buffer, they are printed as they come.

use std::io::{self, BufWriter, Stdout, Write};
use std::mem::ManuallyDrop;

use serde::Serialize;
use serde_json::Value;

use crate::Error;
use crate::chat::ChatMessage;
use crate::cli::{mtp, routing};

pub(super) const BUFFER_BYTES: usize = 64 << 10;

#[derive(Serialize)]
pub(super) struct Answer<'a> {
    pub cached_tokens: usize,
    pub finish: &'a str,
    pub prompt_tokens: usize,
    pub text: &'a str,
    pub tokens: &'a [u32],
}

pub(super) struct JsonReport {
    /// Dropping it would print the start of an object after an error.
    out: ManuallyDrop<BufWriter<Stdout>>,
    has_answers: bool,
}

const START: &str = "{\"answers\":[";

impl JsonReport {
    pub fn new() -> Self {
        let out = ManuallyDrop::new(BufWriter::with_capacity(BUFFER_BYTES, io::stdout()));
        Self { out, has_answers: false }
    }

    pub fn add(&mut self, answer: &Answer<'_>) -> Result<(), Error> {
        let before = if std::mem::replace(&mut self.has_answers, true) { "," } else { START };
        self.write(before, answer).map_err(Error::file("write to", "stdout"))
    }

    pub fn finish(
        mut self,
        messages: &[ChatMessage],
        routing: &Value,
        mtp: &Value,
    ) -> Result<(), Error> {
        let start = if self.has_answers { "" } else { START };
        self.write(&format!("{start}],\"messages\":"), &messages)
            .and_then(|()| self.write(&format!(",\"{}\":", routing::JSON_KEY), routing))
            .and_then(|()| self.write(&format!(",\"{}\":", mtp::JSON_KEY), mtp))
            .and_then(|()| self.out.write_all(b"}\n"))
            .and_then(|()| self.out.flush())
            .map_err(Error::file("write to", "stdout"))
    }

    fn write(&mut self, before: &str, value: &impl Serialize) -> io::Result<()> {
        self.out.write_all(before.as_bytes())?;
        Ok(serde_json::to_writer(&mut *self.out, value)?)
    }
}
