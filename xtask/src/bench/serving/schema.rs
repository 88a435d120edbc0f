//! Decode speed with a JSON schema against without, on resident weights.
//!
//! A client times whole requests whose prompts are cached, so compiling the schema is counted. Each
//! answer is followed by one of the same length without the schema.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::bench::figures::{Figures, Section};
use crate::bench::flags::{RoundsFlag, ThreadsFlag};
use crate::bench::forebay::{BinaryFlag, Forebay};
use crate::bench::samples::Samples;
use crate::bench::table;
use crate::server::Server;
use crate::workspace;

const MIN_RATIO: f64 = 0.9;
const MAX_TOKENS: usize = 128;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hub name, or a model's folder or file
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[command(flatten)]
    threads: ThreadsFlag,
    #[command(flatten)]
    binary: BinaryFlag,
    #[command(flatten)]
    rounds: RoundsFlag,
}

/// The sums over some pairs of requests.
#[derive(Default)]
struct Totals {
    tokens: f64,
    forced_tokens: f64,
    seconds_with: f64,
    seconds_without: f64,
}

#[derive(Default)]
struct Row {
    without: Samples,
    with: Samples,
    ratio: Samples,
    forced_percent: Samples,
    /// As if the forced tokens, whose rows were computed all the same, had not been made.
    drawn_ratio: Samples,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let forebay = Forebay { binary: args.binary.prepare()?, threads: args.threads.count()? };
    let mut serve = forebay.verb("serve", Path::new(&args.model));
    serve.args(["--residency=fully-resident", "--context=1024", "--no-request-log", "--json"]);
    serve.arg(format!("--cores={}", forebay.threads)).env_remove("FOREBAY_API_KEY");
    let server = Server::start(&mut serve)?;

    let cases = fs::read(workspace::root().join("scripts/schemas/cases.json"))?;
    let story = |schema| vec![json!({"prompt": "Write a long story.", "schema": schema})];
    let workloads: [(&str, Vec<Value>); 3] = [
        ("20 bounded schemas", serde_json::from_slice(&cases)?),
        ("a long string", story(json!({"type": "string", "minLength": 400, "maxLength": 600}))),
        ("a pattern", story(json!({"type": "string", "pattern": "^[A-Za-z ,.]{400,600}$"}))),
    ];
    let mut rows = <[Row; 3]>::default();
    for _ in 0..args.rounds.count {
        for ((_, cases), row) in workloads.iter().zip(&mut rows) {
            let mut totals = Totals::default();
            cases.iter().try_for_each(|case| time_pair(&server, case, &mut totals))?;
            let Totals { tokens, forced_tokens, seconds_with, seconds_without } = totals;
            let ratio = seconds_without / seconds_with;
            row.without.push(tokens / seconds_without);
            row.with.push(tokens / seconds_with);
            row.ratio.push(ratio);
            row.forced_percent.push(100.0 * forced_tokens / tokens);
            row.drawn_ratio.push(ratio * (1.0 - forced_tokens / tokens));
        }
    }

    let lines = workloads.iter().zip(&rows).map(|((name, _), row)| {
        let Row { without, with, ratio, forced_percent, drawn_ratio } = row;
        [
            name.to_string(),
            without.to_string(),
            with.to_string(),
            format!("{ratio:.2}"),
            format!("{:.0}%", forced_percent.median().unwrap_or_default()),
            format!("{drawn_ratio:.2}"),
        ]
    });
    let header = ["", "without", "with", "ratio", "forced tokens", "ratio of drawn tokens"];
    let model = Path::new(&args.model).file_name().unwrap_or_default().display();
    let table = table::markdown(header, lines);
    figures.record(Section::Schema, &format!("{model}, in tokens a second:\n\n{table}"))?;
    for ((name, _), row) in workloads.iter().zip(&rows) {
        ensure!(row.ratio.median() >= Some(MIN_RATIO), "{name}: the ratio is below {MIN_RATIO}");
    }
    Ok(())
}

fn time_pair(server: &Server, case: &Value, totals: &mut Totals) -> Result<()> {
    let ask = |mut body: Value| -> Result<(f64, f64)> {
        body["messages"] = json!([{"role": "user", "content": case["prompt"]}]);
        body["temperature"] = 0.into();
        let start = Instant::now();
        let response = server.request("POST /v1/chat/completions", &body.to_string())?;
        let seconds = start.elapsed().as_secs_f64();
        ensure!(response.status == 200, "{}", response.body);
        let answer: Value = serde_json::from_str(&response.body)?;
        Ok((answer["usage"]["completion_tokens"].as_f64().context("no usage")?, seconds))
    };
    ask(json!({"max_tokens": 1}))?;

    let forced_before = server.metric("forced_tokens_total")?;
    let format = json!({"type": "json_schema", "json_schema": {"schema": case["schema"]}});
    let (tokens, seconds) = ask(json!({"response_format": format, "max_tokens": MAX_TOKENS}))?;
    totals.forced_tokens += server.metric("forced_tokens_total")? - forced_before;
    totals.tokens += tokens;
    totals.seconds_with += seconds;

    let (plain_tokens, seconds) = ask(json!({"ignore_eos": true, "max_tokens": tokens as u64}))?;
    ensure!(plain_tokens == tokens, "the answers have {tokens} and {plain_tokens} tokens");
    totals.seconds_without += seconds;
    Ok(())
}
