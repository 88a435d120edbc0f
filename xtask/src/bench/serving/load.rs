//! One client of the load test: it sends requests without pause, streamed or not, and sometimes hangs up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::PROMPTS;
use crate::server::{Response, Server};

/// One request in this many is abandoned.
const HANG_UP_EVERY: u64 = 5;

#[derive(Default)]
pub struct Tally {
    pub answers: usize,
    pub refusals: usize,
    pub hang_ups: usize,
    pub failures: Vec<anyhow::Error>,
}

pub fn client(server: &Server, number: u64, until: Instant) -> Tally {
    let mut tally = Tally::default();
    for turn in (number..).take_while(|_| Instant::now() < until) {
        if let Err(failure) = ask(server, number, turn, &mut tally) {
            tally.failures.push(failure);
            sleep(Duration::from_secs(1));
        }
    }
    tally
}

fn ask(server: &Server, number: u64, turn: u64, tally: &mut Tally) -> Result<()> {
    let prompt = PROMPTS[(turn % 8) as usize].1;
    let is_streamed = turn.is_multiple_of(3);
    // Some prompts are long, so that the KV cache fills its share and spills.
    let repeats = if turn.is_multiple_of(7) { 10 } else { 1 };
    let content = format!("I am client {number}. {}", prompt.repeat(repeats));
    let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 8 + turn % 40, "seed": turn, "stream": is_streamed});
    let stream = server.send("POST /v1/chat/completions", &body.to_string())?;
    if turn.is_multiple_of(HANG_UP_EVERY) {
        sleep(Duration::from_millis(turn * 977 % 20_000));
        tally.hang_ups += 1;
        return Ok(());
    }
    let Response { status, body } = Response::read(stream)?;
    match status {
        429 => {
            tally.refusals += 1;
            sleep(Duration::from_secs(1));
            return Ok(());
        }
        200 if is_streamed => {
            ensure!(body.ends_with("data: [DONE]\n\n"), "a stream broke off: {body}")
        }
        200 => {
            let answer: Value = serde_json::from_str(&body)?;
            ensure!(answer["choices"][0]["finish_reason"].is_string(), "no answer: {body}");
        }
        _ => bail!("status {status}: {body}"),
    }
    tally.answers += 1;
    Ok(())
}
