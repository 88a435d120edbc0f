//! The server's Prometheus metrics, in the text exposition format.

use std::collections::BTreeMap;
use std::fmt;

use crate::Counters;

#[derive(Debug, Default)]
pub(super) struct Metrics {
    /// By status.
    pub responses: BTreeMap<u16, u64>,
    pub running: usize,
    pub waiting: usize,
    pub paused: usize,
    pub evicted_connections: usize,
    pub cancelled: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub first_tokens: usize,
    pub first_token_seconds: f64,
    pub free_heap_bytes: u64,
    pub restarts: usize,
    pub counters: Counters,
}

/// Each released name that has a successor, and that successor. Both are exported.
const DEPRECATED: [(&str, &str); 3] = [
    ("decode_passes_total", "decode_steps_total"),
    ("guesses_total", "drafted_tokens_total"),
    ("right_guesses_total", "accepted_tokens_total"),
];

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counters = &self.counters;
        let unlabelled: [(&str, &dyn fmt::Display, &str); 18] = [
            ("requests_running", &self.running, "Requests in the running batch."),
            ("requests_waiting", &self.waiting, "Requests in the queue."),
            ("requests_paused", &self.paused, "Requests that wait for a slow reader."),
            (
                "connections_evicted_total",
                &self.evicted_connections,
                "Connections closed for room.",
            ),
            ("requests_cancelled_total", &self.cancelled, "Requests whose client disconnected."),
            ("prompt_tokens_total", &counters.prefill_tokens, "Prompt tokens that were computed."),
            ("cached_tokens_total", &self.cached_tokens, "Prompt tokens from the prefix cache."),
            (
                "disk_cached_tokens_total",
                &counters.disk_cached_tokens,
                "Prompt tokens loaded from --prefix-cache.",
            ),
            ("generated_tokens_total", &self.generated_tokens, "Generated tokens."),
            ("prompt_seconds_total", &counters.prefill.as_secs_f64(), "Time in prefill steps."),
            ("decode_seconds_total", &counters.decode.as_secs_f64(), "Time in decode steps."),
            (
                "decode_steps_total",
                &counters.decode_steps,
                "Forward passes without a prompt token.",
            ),
            ("drafted_tokens_total", &counters.drafted_tokens, "Draft tokens that were verified."),
            (
                "accepted_tokens_total",
                &counters.accepted_tokens,
                "Draft tokens that were accepted.",
            ),
            ("forced_tokens_total", &counters.forced_tokens, "Tokens that a grammar forced."),
            ("disk_bytes_total", &counters.streamed_bytes, "Bytes streamed from disk."),
            ("heap_free_bytes", &self.free_heap_bytes, "What is left of the server's heap."),
            ("board_restarts_total", &self.restarts, "Times that the board was restarted."),
        ];
        for (name, value, help) in unlabelled {
            write_metric(f, name, value, help)?;
            for (alias, _) in DEPRECATED.iter().filter(|(_, successor)| *successor == name) {
                write_metric(f, alias, value, &format!("Deprecated: use forebay_{name}."))?;
            }
        }
        write_header(f, "first_token_seconds", "summary", "Time to the first token (TTFT).")?;
        writeln!(f, "forebay_first_token_seconds_sum {}", self.first_token_seconds)?;
        writeln!(f, "forebay_first_token_seconds_count {}", self.first_tokens)?;
        write_header(f, "responses_total", "counter", "HTTP responses, by status.")?;
        for (code, count) in &self.responses {
            writeln!(f, "forebay_responses_total{{code=\"{code}\"}} {count}")?;
        }
        Ok(())
    }
}

fn write_metric(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    value: &dyn fmt::Display,
    help: &str,
) -> fmt::Result {
    write_header(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
    writeln!(f, "forebay_{name} {value}")
}

fn write_header(f: &mut fmt::Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP forebay_{name} {help}\n# TYPE forebay_{name} {kind}")
}
