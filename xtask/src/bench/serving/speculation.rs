//! Speculative decoding: none, n-gram (the default) and a draft model, beside llama.cpp's.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Capped, PROMPTS};
use crate::bench::figures::{Figures, Section};
use crate::bench::flags::{CapFlag, RoundsFlag};
use crate::bench::forebay::{Forebay, ForebayFlags, Model};
use crate::bench::peers::Peers;
use crate::bench::samples::Samples;
use crate::bench::tuned::Tuned;
use crate::bench::{disk, process, table};
use crate::cgroup::Cgroups;

/// Prose and code that no constant of the proposer was tuned on. Keep it so.
const HELD_OUT: [(&str, &str); 4] = [
    ("fable", "Tell a fable about a heron who lends money to the frogs."),
    ("advice", "My sister is nervous about her first week as a nurse. What should I say to her?"),
    ("essay", "Discuss whether cities should close their centres to cars."),
    ("parser", "Write a JavaScript function that splits a line of CSV, with quoted fields."),
];
const WAYS: [&str; 4] = ["plain", "default", "draft", "baseline"];

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    cap: CapFlag,
    /// A GGUF type, such as Q4_K_M [default: the model's own files]
    #[arg(long, value_name = "TYPE")]
    weights: Option<String>,
    /// Hold the disk to so many MB/s
    #[arg(long, value_name = "MB")]
    disk_limit: Option<u64>,
    /// Another build of Forebay, which also runs with the draft
    #[arg(long, value_name = "PATH", conflicts_with = "no_draft")]
    baseline: Option<PathBuf>,
    /// The hub name or folder of the draft, which is quantized to Q4_K_M
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    draft: String,
    /// Measure only n-gram speculation, as for a model that has no draft model
    #[arg(long)]
    no_draft: bool,
    /// Leave n-gram speculation out
    #[arg(long, conflicts_with = "no_draft")]
    no_ngram: bool,
    /// The prompts, by name
    #[arg(long, value_delimiter = ',', default_value = "story,explain,code,maths,summary,edit")]
    #[arg(value_parser = Vec::from_iter(prompts().map(|(name, _)| name)))]
    prompts: Vec<String>,
    /// The most tokens of each answer
    #[arg(long, default_value_t = 64)]
    tokens: u32,
    #[command(flatten)]
    rounds: RoundsFlag,
    /// Leave llama.cpp out
    #[arg(long)]
    no_peer: bool,
}

/// By the names that every release knows, for the baseline.
#[derive(Deserialize)]
struct Report {
    tokens: Vec<u32>,
    decode_tokens_per_second: f64,
    #[serde(rename = "decode_passes")]
    decode_steps: u32,
    disk_bytes_per_token: u64,
    expert_cache_capacity: u64,
    #[serde(rename = "guesses")]
    drafted_tokens: u32,
    #[serde(rename = "right_guesses")]
    accepted_tokens: u32,
}

/// One proposer, on one prompt.
#[derive(Default)]
struct Way {
    speeds: Samples,
    last: Option<Report>,
}

struct Row {
    name: &'static str,
    prompt: &'static str,
    /// In the order of [`WAYS`].
    ways: [Way; 4],
}

fn prompts() -> impl Iterator<Item = (&'static str, &'static str)> {
    PROMPTS.into_iter().chain(HELD_OUT)
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let (forebay, model) = args.forebay.prepare()?;
    let draft = (!args.no_draft)
        .then(|| args.peers.gguf(&forebay.fetch(&args.draft)?, "Q4_K_M"))
        .transpose()?;
    let cgroups = Cgroups::open()?;
    let gguf = args.weights.as_ref().map(|kind| args.peers.gguf(&model, kind)).transpose()?;
    let weights = gguf.as_ref().unwrap_or(&model.folder);
    let capped = Capped::new(&forebay, &cgroups, weights, args.cap.mib);
    let capped = Capped { disk_limit: args.disk_limit, ..capped };
    let baseline = args.baseline.clone().map(|binary| Forebay { binary, ..forebay });
    let peer = draft.as_deref().filter(|_| !args.no_peer);
    let mut peer = peer.map(|draft| Peer::new(args, &model, draft, forebay.threads)).transpose()?;

    let chosen = prompts().filter(|(name, _)| args.prompts.iter().any(|it| it == name));
    let mut rows: Vec<_> =
        chosen.map(|(name, prompt)| Row { name, prompt, ways: Default::default() }).collect();
    let mut ways = vec![(&forebay, Some("--no-speculation".to_owned())), (&forebay, None)];
    if let Some(draft) = &draft {
        let builds = [&forebay].into_iter().chain(&baseline);
        ways.extend(builds.map(|build| (build, Some(format!("--draft={}", draft.display())))));
    }
    for round in 0..usize::from(args.rounds.count) {
        for (index, row) in rows.iter_mut().enumerate() {
            let turns = (0..ways.len()).map(|turn| (turn + round + index) % ways.len());
            for way in turns.filter(|&way| !(args.no_ngram && WAYS[way] == "default")) {
                let (forebay, flag) = &ways[way];
                let mut command = Capped { forebay, ..capped }.command("run");
                command.args(["--prompt", row.prompt, "-n", &args.tokens.to_string()]).args(flag);
                let report: Report = capped.report(&command)?;
                eprintln!("{} {}: {:.2}", row.name, WAYS[way], report.decode_tokens_per_second);
                let mut others = row.ways.iter().filter_map(|way| way.last.as_ref());
                ensure!(
                    others.all(|other| other.tokens == report.tokens),
                    "speculation changed the tokens"
                );
                row.ways[way].speeds.push(report.decode_tokens_per_second);
                row.ways[way].last = Some(report);
            }
            if let Some(peer) = &mut peer {
                peer.measure(&capped, index, row.prompt)?;
            }
        }
    }
    let caption = format!("{} in {} MiB, in tokens a second", model.name, args.cap.mib);
    if !args.no_ngram {
        let mut plain = rows.iter().filter_map(|row| row.ways[0].last.as_ref());
        let is_moe = plain.any(|report| report.expert_cache_capacity > 0);
        let section = if is_moe { Section::NgramMoe } else { Section::Ngram };
        figures.record(section, &format!("{caption}:\n\n{}", ngram_table(&rows)))?;
    }
    if !args.no_draft {
        let section = args.disk_limit.map_or(Section::Draft, |_| Section::DraftSlowDisk);
        figures.record(section, &format!("{caption}:\n\n{}", draft_table(&rows, peer.as_ref())))?;
    }
    Ok(())
}

impl Way {
    /// Accepted tokens of all drafted, tokens a step, and MiB read for a token.
    fn counts(&self) -> [String; 3] {
        self.last.as_ref().map_or_else(Default::default, |last| {
            let tokens = f64::from(last.decode_steps + last.accepted_tokens);
            [
                format!("{} of {}", last.accepted_tokens, last.drafted_tokens),
                format!("{:.2}", tokens / f64::from(last.decode_steps)),
                format!("{:.0}", table::mebibytes(last.disk_bytes_per_token)),
            ]
        })
    }
}

fn ngram_table(rows: &[Row]) -> String {
    let line = |Row { name, ways: [plain, default, ..], .. }: &Row| {
        let [.., plain_mib] = plain.counts();
        let [accepted, per_step, mib] = default.counts();
        let speeds = [plain, default].map(|way| format!("{:.2}", way.speeds));
        let ratio = default.speeds.ratio_to(&plain.speeds);
        let [plain, default] = speeds;
        [name.to_string(), plain, default, ratio, accepted, per_step, format!("{plain_mib}, {mib}")]
    };
    let header =
        ["prompt", "plain", "default", "ratio", "accepted", "tokens a step", "MiB a token, both"];
    table::markdown(header, rows.iter().map(line))
}

fn draft_table(rows: &[Row], peer: Option<&Peer>) -> String {
    let line = |(index, Row { name, ways: [plain, _, draft, baseline], .. }): (usize, &Row)| {
        let [accepted, per_step, _] = draft.counts();
        let ratio = draft.speeds.ratio_to(&plain.speeds);
        let llama = peer.map_or("-".into(), |peer| peer.rows[index].summary());
        let to_baseline = draft.speeds.ratio_to(&baseline.speeds);
        let speeds = format!("{:.2}", draft.speeds);
        [name.to_string(), speeds, ratio, to_baseline, accepted, per_step, llama]
    };
    let header = [
        "prompt",
        "draft",
        "to plain",
        "to the baseline",
        "accepted",
        "tokens a step",
        "llama.cpp, same draft",
    ];
    let table = table::markdown(header, rows.iter().enumerate().map(line));

    let seconds = |way: usize| -> f64 {
        let of = |way: &Way| Some(way.last.as_ref()?.tokens.len() as f64 / way.speeds.median()?);
        rows.iter().filter_map(|row| of(&row.ways[way])).sum()
    };
    let gain = seconds(0) / seconds(2);
    let flags = peer.map(|peer| format!("llama.cpp ran with `{}`.", peer.rows[0].flags()));
    let flags = flags.unwrap_or_default();
    format!("{table}\nOver all prompts the draft gives {gain:.2} times plain streaming.\n{flags}")
}

/// `llama-speculative-simple` on the same weights.
struct Peer<'a> {
    args: &'a Args,
    gguf: PathBuf,
    draft: &'a Path,
    threads: usize,
    /// Its prompts are text, so the template is written out here.
    system: String,
    rows: Vec<Tuned>,
}

impl<'a> Peer<'a> {
    fn new(args: &'a Args, model: &Model, draft: &'a Path, threads: usize) -> Result<Self> {
        args.peers.llama("llama-speculative-simple")?;
        let config = fs::read(model.folder.join("tokenizer_config.json"))?;
        let config: serde_json::Value = serde_json::from_slice(&config)?;
        let template = config["chat_template"].as_str().unwrap_or_default();
        let system =
            template.split_once("'<|im_start|>system").and_then(|(_, rest)| rest.split_once('\''));
        let system = system
            .context("llama.cpp is only set up for SmolLM2's template; give --no-peer")?
            .0
            .to_owned();
        Ok(Self {
            args,
            gguf: args.peers.gguf(model, args.weights.as_deref().unwrap_or("BF16"))?,
            draft,
            threads,
            system,
            rows: Vec::new(),
        })
    }

    /// The first prompt chooses the flags.
    fn measure(&mut self, capped: &Capped<'_>, row: usize, prompt: &str) -> Result<()> {
        if row == self.rows.len() {
            let flags = |(draft_tokens, threads)| {
                format!("--spec-draft-n-max {draft_tokens} -t {threads} -tb {threads} --poll 0")
            };
            let all = [(8, self.threads), (16, self.threads), (16, 4 * self.threads)].map(flags);
            let won = self.rows.first().filter(|first| first.speeds.median().is_some());
            self.rows
                .push(won.map_or(Tuned::new(all), |first| Tuned::new([first.flags().to_owned()])));
        }
        let text = format!(
            "<|im_start|>system{}<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
            self.system
        );
        self.rows[row].round(|flags| {
            let mut command = self.args.peers.llama("llama-speculative-simple")?;
            command.arg("-m").arg(&self.gguf).arg("-md").arg(self.draft).args(["-p", &text]);
            let fixed =
                "--spec-type draft-simple --temp 0 -c 256 -b 256 -ub 32 -lm mmap --no-repack -n";
            command.args(fixed.split(' ')).arg(self.args.tokens.to_string()).args(flags.split(' '));
            [&self.gguf, self.draft].into_iter().try_for_each(disk::evict)?;
            let cgroup = capped.cgroup()?;
            let finished = process::run(&mut cgroup.enclose(&command))?;
            if cgroup.has_killed()? {
                return Ok(None);
            }
            let line = finished.check()?.stderr.lines().find(|line| line.contains("decoded "));
            let speed = line.and_then(|line| line.split_whitespace().nth_back(1)?.parse().ok());
            speed.context("llama.cpp printed no speed").map(Some)
        })
    }
}
