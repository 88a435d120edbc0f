//! One client of the load test: it sends requests without pause, streamed or not, and sometimes hangs up.

use std::io::{self, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::PROMPTS;

/// Many times the server's keep-alive.
const TIMEOUT: Duration = Duration::from_secs(60);
/// One request in this many is abandoned.
const HANG_UP_EVERY: u64 = 5;

#[derive(Default)]
pub struct Tally {
    pub answers: usize,
    pub refusals: usize,
    pub hang_ups: usize,
    pub failures: Vec<anyhow::Error>,
}

pub fn client(address: &str, number: u64, until: Instant) -> Tally {
    let mut tally = Tally::default();
    for turn in (number..).take_while(|_| Instant::now() < until) {
        if let Err(failure) = ask(address, number, turn, &mut tally) {
            tally.failures.push(failure);
            sleep(Duration::from_secs(1));
        }
    }
    tally
}

fn ask(address: &str, number: u64, turn: u64, tally: &mut Tally) -> Result<()> {
    let prompt = PROMPTS[(turn % 8) as usize].1;
    let is_streamed = turn.is_multiple_of(3);
    // Some prompts are long, so that the KV cache fills its share and spills.
    let repeats = if turn.is_multiple_of(7) { 10 } else { 1 };
    let content = format!("I am client {number}. {}", prompt.repeat(repeats));
    let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 8 + turn % 40, "seed": turn, "stream": is_streamed});
    let stream = send(address, "POST /v1/chat/completions", &body.to_string())?;
    if turn.is_multiple_of(HANG_UP_EVERY) {
        sleep(Duration::from_millis(turn * 977 % 20_000));
        tally.hang_ups += 1;
        return Ok(());
    }
    let (status, body) = receive(stream)?;
    match status.as_str() {
        "429" => {
            tally.refusals += 1;
            sleep(Duration::from_secs(1));
            return Ok(());
        }
        "200" if is_streamed => {
            ensure!(body.ends_with("data: [DONE]\n\n"), "a stream broke off: {body}")
        }
        "200" => {
            let answer: Value = serde_json::from_str(&body)?;
            ensure!(answer["choices"][0]["finish_reason"].is_string(), "no answer: {body}");
        }
        _ => bail!("status {status}: {body}"),
    }
    tally.answers += 1;
    Ok(())
}

pub fn metric(address: &str, name: &str) -> Result<f64> {
    let (_, text) = receive(send(address, "GET /metrics", "")?)?;
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("forebay_{name} ")));
    Ok(value.with_context(|| format!("there is no metric {name}"))?.parse()?)
}

/// HTTP/1.0, so that the response has no chunks.
fn send(address: &str, line: &str, body: &str) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let request = format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes())?;
    Ok(stream)
}

fn receive(stream: TcpStream) -> Result<(String, String)> {
    let response = io::read_to_string(stream)?;
    let (head, body) = response.split_once("\r\n\r\n").context("no response")?;
    Ok((head.split(' ').nth(1).unwrap_or_default().to_owned(), body.to_owned()))
}
