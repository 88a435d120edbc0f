//! A mixture of experts in half of its size: how near exact decoding comes to its limit, and what
//! the preference for cached experts and a Q8_0 KV cache save and cost.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::figures::{Figures, Section};
use super::flags::{RoundsFlag, ThreadsFlag};
use super::forebay::{BinaryFlag, Forebay, Report};
use super::peers::Peers;
use super::perplexity::text::{Text, TextFlag};
use super::samples::Samples;
use super::serving::Capped;
use super::table::{markdown, mebibytes};
use super::{disk, process};
use crate::cgroup::Cgroups;

/// One for each round.
const QUESTIONS: [&str; 3] = [
    "Explain to a newcomer how a canal lock lifts a boat, and what can go wrong.",
    "Write a shell script that finds the ten largest files under a folder, and explain each line.",
    "Tell a story about two rival beekeepers who must share one valley.",
];
const PREFER: &str = "--prefer-cached-experts";
const KV_Q8: &str = "--kv-type=q8_0";
const DEPTH: usize = 4096;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hub name, or a folder of safetensors
    #[arg(long, default_value = "ibm-granite/granite-3.1-1b-a400m-instruct")]
    model: String,
    /// The GGUF type
    #[arg(long, value_name = "TYPE", default_value = "Q4_K_M")]
    weights: String,
    #[command(flatten)]
    text: TextFlag,
    /// The tables to measure
    #[arg(long, value_delimiter = ',', default_value = "answers,deep,perplexity")]
    tables: Vec<Table>,
    /// Tokens of each answer
    #[arg(long, default_value_t = 160, value_parser = clap::value_parser!(u16).range(2..=256))]
    tokens: u16,
    /// Windows of 512 tokens to score
    #[arg(long, default_value_t = 8)]
    windows: u32,
    /// The slower disk, in MB/s
    #[arg(long, value_name = "MB", default_value_t = 1000)]
    disk_limit: u64,
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    threads: ThreadsFlag,
    #[command(flatten)]
    rounds: RoundsFlag,
    #[command(flatten)]
    binary: BinaryFlag,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Table {
    /// Answers to short questions, with exact routing and with the preference
    Answers,
    /// Decode after 4,096 tokens, with each type of KV cache
    Deep,
    /// What the preference and the Q8_0 cache cost
    Perplexity,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let text = args.text.open()?;
    let forebay = Forebay { binary: args.binary.prepare()?, threads: args.threads.count()? };
    let model = forebay.fetch(&args.model)?;
    let gguf = args.peers.gguf(&model, &args.weights)?;
    let cgroups = Cgroups::open()?;
    let capped = Capped::new(&forebay, &cgroups, &gguf, disk::half_of(&gguf)?);
    let setting = format!("{} in {}, in {} MiB.", model.name, args.weights, capped.mib);
    args.tables.iter().try_for_each(|table| {
        let (section, tables) = match table {
            Table::Answers => (Section::MoeAnswers, answers(args, &capped)?),
            Table::Deep => (Section::MoeDeep, deep(args, &capped, &text)?),
            Table::Perplexity => (Section::MoePerplexity, perplexity(args, &capped, &text)?),
        };
        figures.record(section, &format!("{setting}\n{tables}"))
    })
}

fn greedy(mut command: Command, tokens: u16, context: usize) -> Command {
    command.args(["--no-speculation", "--ignore-eos", "--temperature=0"]);
    command.args([format!("-n{tokens}"), format!("--context={context}")]);
    command
}

fn answers(args: &Args, capped: &Capped) -> Result<String> {
    let slower = Capped { disk_limit: Some(args.disk_limit), ..*capped };
    // For each routing: the speed on each disk, and the MiB read.
    let mut routings = <[[Samples; 3]; 2]>::default();
    let mut limits = <[Limit; 2]>::default();
    for question in QUESTIONS.iter().cycle().take(args.rounds.count.into()) {
        let ask = |command| {
            let mut command = greedy(command, args.tokens, 512);
            command.args(["--prompt", question]);
            command
        };
        for (flag, [fast, slow, read]) in [None, Some(PREFER)].into_iter().zip(&mut routings) {
            let report: Report = capped.report(ask(capped.command("run")).args(flag))?;
            if flag.is_none() {
                let mut resident = ask(capped.forebay.verb("run", capped.model));
                resident.args(["--json", "--residency=fully-resident", "--warm-up"]);
                resident.arg(format!("--cores={}", capped.forebay.threads));
                measure_limits(&mut limits, &mut resident, capped.model, &report)?;
            }
            let on_slower: Report = slower.report(ask(slower.command("run")).args(flag))?;
            ensure!(on_slower.tokens == report.tokens, "the disk's speed changed the tokens");
            fast.push(report.decode_tokens_per_second);
            slow.push(on_slower.decode_tokens_per_second);
            read.push(mebibytes(report.disk_bytes_per_token));
        }
    }

    let line = |(name, [fast, slow, read]): (&str, &[Samples; 3])| {
        let ratio = read.ratio_to(&routings[0][2]);
        [name.into(), fast.to_string(), slow.to_string(), read.to_string(), ratio]
    };
    let slower = format!("at {} GB/s", args.disk_limit as f64 / 1e3);
    let header = ["routing", "tokens a second", &slower, "MiB read a token", "against exact"];
    let speeds = markdown(header, ["exact", PREFER].into_iter().zip(&routings).map(line));

    let line = |(name, Limit { cores, disk, limit, percent }): (&str, &Limit)| {
        [
            name.into(),
            cores.to_string(),
            disk.to_string(),
            limit.to_string(),
            format!("{percent:.0}"),
        ]
    };
    let header =
        ["rates measured", "cores, tokens a second", "disk GB/s", "the limit", "% reached"];
    let limits = markdown(header, ["apart", "together"].into_iter().zip(&limits).map(line));
    Ok(format!("\n{speeds}\n{limits}"))
}

/// `min(cores' speed, disk's speed / bytes read)`, and the share of it that exact decoding reached.
#[derive(Default)]
struct Limit {
    cores: Samples,
    disk: Samples,
    limit: Samples,
    percent: Samples,
}

/// With the cores and the disk timed apart, and then at once: they slow each other.
fn measure_limits(
    limits: &mut [Limit; 2],
    resident: &mut Command,
    gguf: &Path,
    streamed: &Report,
) -> Result<()> {
    let mut decode = || process::run(resident)?.json::<Report>();
    let alone = decode()?;
    let disk = disk::Reader::fastest(gguf)?;
    let apart = (alone, disk.speed);
    // The run ends with its decoding, which is all of it that counts.
    let decoding = |it: &Report| it.tokens.len() as f64 / it.decode_tokens_per_second;
    let together = disk.speed_beside(decode, decoding)?;
    for (row, (resident, disk)) in limits.iter_mut().zip([apart, together]) {
        ensure!(resident.tokens == streamed.tokens, "the cap changed the tokens");
        let cores = resident.decode_tokens_per_second;
        let limit = cores.min(disk / streamed.disk_bytes_per_token as f64);
        row.cores.push(cores);
        row.disk.push(disk / 1e9);
        row.limit.push(limit);
        row.percent.push(100.0 * streamed.decode_tokens_per_second / limit);
    }
    Ok(())
}

fn deep(args: &Args, capped: &Capped, text: &Text) -> Result<String> {
    let capped = Capped { disk_limit: Some(args.disk_limit), ..*capped };
    let ids = first_tokens(&capped, &text.words)?.join(",");
    let mut rows = Vec::new();
    for (name, flag) in [("F16", None), ("Q8_0", Some(KV_Q8))] {
        let mut command = greedy(capped.command("run"), 64, DEPTH + 64);
        let report: Report = capped.report(command.args(["--tokens", &ids]).args(flag))?;
        let [read, spilled] = [report.disk_bytes_per_token, report.spilled_bytes]
            .map(|bytes| format!("{:.0}", mebibytes(bytes)));
        rows.push([name.into(), format!("{:.1}", report.decode_tokens_per_second), read, spilled]);
    }
    let header = ["KV cache", "tokens a second", "MiB read a token", "MiB spilled"];
    let table = markdown(header, rows.into_iter());
    let disk = args.disk_limit as f64 / 1e3;
    Ok(format!("After {DEPTH} tokens of {}, at {disk} GB/s:\n\n{table}", text.name))
}

/// The first [`DEPTH`] ids of `text`. Forebay tells a prompt's ids only with its answer.
fn first_tokens(capped: &Capped, text: &str) -> Result<Vec<String>> {
    let start = &text[..text.floor_char_boundary(6 * DEPTH)];
    let mut command = greedy(capped.forebay.verb("run", capped.model), 0, 6 * DEPTH + 1);
    let report: Report =
        process::run(command.args(["--json", "--raw", "--prompt", start]))?.json()?;
    let ids = report.prompt_tokens.get(..DEPTH).context("--text has fewer than 4,096 tokens")?;
    Ok(ids.iter().map(u32::to_string).collect())
}

fn perplexity(args: &Args, capped: &Capped, text: &Text) -> Result<String> {
    let mut scored = 0;
    let mut exact = None;
    let mut rows = Vec::new();
    for flag in [None, Some(PREFER), Some(KV_Q8)] {
        let mut command = capped.command("perplexity");
        command.arg(&text.path).arg(format!("--windows={}", args.windows)).args(flag);
        let report: serde_json::Value = capped.report(&command)?;
        let value = report["perplexity"].as_f64().context("the perplexity is not a number")?;
        scored = report["scored_tokens"].as_u64().context("no tokens were scored")?;
        let change = 100.0 * (value / *exact.get_or_insert(value) - 1.0);
        rows.push([flag.unwrap_or("none").into(), format!("{value:.3}"), format!("{change:+.2}%")]);
    }
    let table = markdown(["flag", "perplexity", "change"], rows.into_iter());
    Ok(format!("On {scored} scored tokens of {}:\n\n{table}", text.name))
}
