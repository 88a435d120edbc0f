//! What the server has done, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt;

use crate::scheduler::Timing;

#[derive(Debug, Default)]
pub(super) struct Metrics {
    /// By status.
    pub responses: BTreeMap<u16, u64>,
    pub running: usize,
    pub waiting: usize,
    pub cancelled: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub first_tokens: usize,
    pub first_token_seconds: f64,
    pub disk_bytes: u64,
    pub restarts: usize,
    pub timing: Timing,
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timing = &self.timing;
        let simple: [(&str, &dyn fmt::Display, &str); 13] = [
            ("requests_running", &self.running, "Requests that share the passes."),
            ("requests_waiting", &self.waiting, "Requests in the queue."),
            ("requests_cancelled_total", &self.cancelled, "Requests whose client left."),
            (
                "prompt_tokens_total",
                &timing.prefill_tokens,
                "Tokens of prompts that were computed.",
            ),
            ("cached_tokens_total", &self.cached_tokens, "Tokens of prompts that were reused."),
            ("generated_tokens_total", &self.generated_tokens, "Tokens of answers."),
            (
                "prompt_seconds_total",
                &timing.prefill.as_secs_f64(),
                "Time in passes with a prompt.",
            ),
            ("decode_seconds_total", &timing.decode.as_secs_f64(), "Time in the other passes."),
            ("decode_passes_total", &timing.decode_steps, "Passes without a prompt."),
            ("guesses_total", &timing.draft_tokens, "Guessed tokens that were checked."),
            ("right_guesses_total", &timing.accepted_tokens, "Guessed tokens that were right."),
            ("disk_bytes_total", &self.disk_bytes, "Bytes streamed from disk."),
            ("board_restarts_total", &self.restarts, "Times that the board was started again."),
        ];
        for (name, value, help) in simple {
            describe(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(f, "forebay_{name} {value}")?;
        }
        describe(f, "first_token_seconds", "summary", "From a request to its first token.")?;
        writeln!(f, "forebay_first_token_seconds_sum {}", self.first_token_seconds)?;
        writeln!(f, "forebay_first_token_seconds_count {}", self.first_tokens)?;
        describe(f, "responses_total", "counter", "HTTP responses, by status.")?;
        let mut responses = self.responses.iter();
        responses.try_for_each(|(code, count)| {
            writeln!(f, "forebay_responses_total{{code=\"{code}\"}} {count}")
        })
    }
}

fn describe(f: &mut fmt::Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP forebay_{name} {help}\n# TYPE forebay_{name} {kind}")
}
