//! The server at its smallest budget: hostile requests, many at once, beside a crowd of connections.

use std::process::Stdio;
use std::thread;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};

use super::texts::Kind;
use super::{MAX_BYTES, MIB, SHORT_BYTES, Subject, ensure_nothing_killed};
use crate::process;
use crate::server::{Response, Server};

/// Just under the smallest default of `--max-request`.
const MAX_REQUEST_BYTES: usize = 64_000;
const CHAT: &str = "POST /v1/chat/completions";

pub fn holds(subject: &Subject) -> Result<()> {
    let mut rng = Rng::with_seed(subject.seed);
    for model in 0..subject.models.len() {
        let command = |mib| {
            let mut command = subject.command("serve", model, mib);
            command.args([format!("--context={}", subject.context), "--json".into()]);
            command
        };
        let mib = process::run(command(1).arg("--port=0"))?.named_budget_mib()?;
        let cgroup = subject.cgroups.limited_to(mib * MIB)?;
        let server = Server::start(cgroup.enclose(&command(mib)).stderr(Stdio::null()))?;
        let outcome = withstands(&server, subject.context, &mut rng);
        ensure_nothing_killed(&cgroup, mib)?;
        outcome?;
        ensure!(server.metric("board_restarts_total")? == 0.0, "the board was restarted");
    }
    Ok(())
}

fn withstands(server: &Server, context: usize, rng: &mut Rng) -> Result<()> {
    let _crowd = server.crowd()?;
    ensure!(server.request("GET /health", "")?.status == 200, "/health fails beside a crowd");
    let answers = |text: String| {
        let Response { status, body } = server.request(CHAT, &asking(text).to_string())?;
        ensure!(status == 200, "a short request got {status}: {body}");
        Ok(())
    };
    Kind::ALL.iter().try_for_each(|kind| answers(kind.text(SHORT_BYTES, rng)))?;

    let mut requests = [many_small_values(), costly_answers()].concat();
    for kind in Kind::ALL {
        // Tabs take two bytes in JSON.
        let sizes = [rng.usize(context / 8..context / 2), MAX_REQUEST_BYTES * 7 / 8];
        requests.extend(sizes.map(|bytes| asking(kind.text(bytes, rng))));
    }
    thread::scope(|scope| {
        let send = |request: Value| {
            scope.spawn(move || {
                let Response { status, body } = server.request(CHAT, &request.to_string())?;
                let answer: Value = serde_json::from_str(&body).context(body)?;
                let is_refusal = matches!(status, 400 | 413 | 429 | 503)
                    && answer["error"]["message"].is_string();
                ensure!(is_refusal || answer["choices"].is_array(), "status {status}: {answer}");
                Ok(())
            })
        };
        let clients: Vec<_> = requests.into_iter().map(send).collect();
        clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))
    })?;

    let status = Response::read(server.send_head(CHAT, MAX_BYTES)?)?.status;
    ensure!(status == 413, "a body of {MAX_BYTES} bytes got {status}");
    answers("Still there?".into())
}

fn asking(text: String) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 2})
}

fn with(key: &str, value: Value) -> Value {
    let mut request = asking("Hi".into());
    request[key] = value;
    request
}

/// Small requests for large grammars, and for many choices with their logprobs.
fn costly_answers() -> Vec<Value> {
    let text = json!({"type": "string", "maxLength": 1000});
    let properties: Value = (0..1000).map(|number| (format!("p{number}"), text.clone())).collect();
    let mut choices = with("n", 128.into());
    choices["logprobs"] = true.into();
    choices["top_logprobs"] = 20.into();
    vec![
        with("json_schema", json!({"type": "object", "properties": properties})),
        with("json_schema", json!({"type": "array", "minItems": 100_000, "items": text})),
        with("guided_regex", "(a|b)*a(a|b){200}".into()),
        choices,
    ]
}

/// JSON that takes far more as a tree than as text.
fn many_small_values() -> Vec<Value> {
    let tool = |choices: Value| {
        let parameters = json!({"type": "object", "properties": {"a": {"enum": choices}}});
        let function = json!({"name": "f", "description": "", "parameters": parameters});
        with("tools", json!([{"type": "function", "function": function}]))
    };
    let copies = |value: Value| {
        let count = (MAX_REQUEST_BYTES - 256) / (value.to_string().len() + 1);
        Value::from(vec![value; count])
    };
    vec![
        tool(copies(json!(0))),
        tool(copies(json!([[]]))),
        tool(copies(json!({"": 0}))),
        with("messages", copies(json!({"role": "user", "content": "1"}))),
    ]
}
