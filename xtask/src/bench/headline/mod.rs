//! The headline: 4-bit models in half of their size, on this disk and a slower one, beside the peers.

mod peer;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::figures::{Figures, Section};
use super::flags::{RoundsFlag, ThreadsFlag};
use super::forebay::{BinaryFlag, Forebay, Prompt, Report, Workload};
use super::peers::Peers;
use super::samples::Samples;
use super::serving::Capped;
use super::table::{MIB, markdown, mebibytes};
use super::{disk, process};
use crate::cgroup::Cgroups;
use peer::{Contestant, Runtime};

/// One for each round. Each has about 190 tokens and stops in the middle of a sentence.
const PROMPTS: [&str; 3] = [
    include_str!("prompts/ferry.txt"),
    include_str!("prompts/bread.txt"),
    include_str!("prompts/index.txt"),
];
const CONTEXT: usize = 256;
/// With the longest prompt, these fill the context.
const TOKENS: usize = 48;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Hub names, or folders of safetensors
    #[arg(long, value_delimiter = ',')]
    #[arg(
        default_value = "HuggingFaceTB/SmolLM2-1.7B-Instruct,ibm-granite/granite-3.1-1b-a400m-instruct"
    )]
    models: Vec<String>,
    /// The GGUF type that every contestant reads
    #[arg(long, value_name = "TYPE", default_value = "Q4_K_M")]
    weights: String,
    /// The slower disk, in MB/s
    #[arg(long, value_name = "MB", default_value_t = 1000)]
    disk_limit: u64,
    /// An ik_llama.cpp source tree, with llama-cli in its `build` folder [default: it is left out]
    #[arg(long, env = "IK_LLAMA_CPP", value_name = "DIR")]
    ik_llama_cpp: Option<PathBuf>,
    /// Tokens that a peer is timed over under the cap
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..=TOKENS as i64))]
    peer_tokens: u8,
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    threads: ThreadsFlag,
    #[command(flatten)]
    rounds: RoundsFlag,
    #[command(flatten)]
    binary: BinaryFlag,
}

#[derive(Clone, Copy)]
enum Setting {
    Resident,
    /// In half of the file's size, with or without a limit on the disk's MB/s.
    Capped(Option<u64>),
}

/// One model in one setting.
struct Row<'a> {
    model: String,
    setting: Setting,
    /// In the order of [`Test`].
    speeds: [Samples; 2],
    read_mib: Samples,
    peers: Vec<Contestant<'a>>,
}

#[derive(Clone, Copy)]
enum Test {
    Prompt,
    Decode,
}

/// What the contestants of one row and round have in common.
struct Heat<'a> {
    gguf: &'a Path,
    /// `None` for a resident run.
    capped: Option<Capped<'a>>,
    prompt: &'a str,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let mut runtimes = vec![Runtime::llama(&args.peers)?];
    runtimes.extend(args.ik_llama_cpp.as_deref().map(Runtime::ik).transpose()?);
    let forebay = Forebay { binary: args.binary.prepare()?, threads: args.threads.count()? };
    let cgroups = Cgroups::open()?;
    let mut rows = Vec::new();
    let mut files = Vec::new();
    let mut disk_speeds = Samples::default();
    for name in &args.models {
        let model = forebay.fetch(name)?;
        let gguf = args.peers.gguf(&model, &args.weights)?;
        files.push(format!("{} ({:.0} MiB)", model.name, mebibytes(gguf.metadata()?.len())));
        let half = Capped::new(&forebay, &cgroups, &gguf, disk::half_of(&gguf)?);
        let row = |setting| Row {
            model: model.name.clone(),
            setting,
            speeds: Default::default(),
            read_mib: Samples::default(),
            peers: runtimes.iter().map(|it| it.contestant(setting, forebay.threads)).collect(),
        };
        let slower = Setting::Capped(Some(args.disk_limit));
        let mut of_model = [Setting::Resident, Setting::Capped(None), slower].map(row);
        for prompt in PROMPTS.iter().cycle().take(args.rounds.count.into()) {
            let mut tokens = None;
            for row in &mut of_model {
                eprintln!("{}, {}", row.model, row.setting.label());
                let prompt = prompt.trim_end();
                let capped = match row.setting {
                    Setting::Resident => None,
                    Setting::Capped(disk_limit) => Some(Capped { disk_limit, ..half }),
                };
                let heat = Heat { gguf: &gguf, capped, prompt };
                let report = row.measure(&heat, &forebay, args.peer_tokens.into())?;
                let resident = tokens.get_or_insert_with(|| report.tokens.clone());
                ensure!(report.tokens == *resident, "Forebay gave other tokens under the cap");
            }
            disk_speeds.push(disk::direct_read_speed(&gguf)? / 1e9);
        }
        rows.extend(of_model);
    }
    let tables = format!(
        "{} in {}, with {} threads. This disk read {disk_speeds} GB/s.\n\n\
         Decode, in tokens a second:\n\n{}\nPrompts, in tokens a second:\n\n{}\n{}",
        files.join(" and "),
        args.weights,
        forebay.threads,
        speeds(&rows, Test::Decode),
        speeds(&rows, Test::Prompt),
        details(&rows),
    );
    figures.record(Section::Headline, &tables)
}

impl Setting {
    fn label(self) -> String {
        match self {
            Self::Resident => "resident".into(),
            Self::Capped(None) => "half, this disk".into(),
            Self::Capped(Some(limit)) => format!("half, {} GB/s", limit as f64 / 1e3),
        }
    }
}

impl Row<'_> {
    fn measure(&mut self, heat: &Heat, forebay: &Forebay, peer_tokens: usize) -> Result<Report> {
        let workload = Workload {
            model: heat.gguf,
            prompt: Prompt::Text(heat.prompt),
            new_tokens: 1 + TOKENS,
            context: CONTEXT,
            cap_bytes: heat.capped.as_ref().map(|it| it.mib * MIB),
        };
        let (report, peer_tokens): (Report, _) = match &heat.capped {
            None => (forebay.run(&workload)?, TOKENS),
            Some(capped) => {
                let cgroup = capped.cgroup()?;
                (process::run(&mut forebay.cold_command(&workload, &cgroup)?)?.json()?, peer_tokens)
            }
        };
        let speeds = [report.prefill_tokens_per_second, report.decode_tokens_per_second];
        eprintln!("    Forebay: {speeds:.2?}");
        self.speeds.iter_mut().zip(speeds).for_each(|(samples, speed)| samples.push(speed));
        self.read_mib.push(mebibytes(report.disk_bytes_per_token));
        self.peers.iter_mut().try_for_each(|peer| peer.round(heat, peer_tokens))?;
        Ok(report)
    }
}

fn speeds(rows: &[Row], test: Test) -> String {
    let line = |row: &Row| {
        let ours = &row.speeds[test as usize];
        let peer = |index: usize| row.peers.get(index).map_or("-".into(), |it| it[test].summary());
        let theirs = row.peers.iter().map(|peer| &peer[test].speeds);
        let best =
            theirs.max_by(|a, b| a.median().unwrap_or(0.0).total_cmp(&b.median().unwrap_or(0.0)));
        let ratio = best.map_or_else(String::new, |best| ours.ratio_to(best));
        [row.model.clone(), row.setting.label(), format!("{ours:.2}"), peer(0), peer(1), ratio]
    };
    let header = ["model", "memory", "Forebay", "llama.cpp", "ik_llama.cpp", "against the better"];
    markdown(header, rows.iter().map(line))
}

fn details(rows: &[Row]) -> String {
    let line = |row: &Row| {
        let flags = |index: usize| row.peers.get(index).map_or("-".into(), Contestant::flags);
        [row.model.clone(), row.setting.label(), format!("{:.0}", row.read_mib), flags(0), flags(1)]
    };
    let header = [
        "model",
        "memory",
        "MiB that Forebay reads a token",
        "llama.cpp's flags (decode; prompt)",
        "ik_llama.cpp's",
    ];
    markdown(header, rows.iter().map(line))
}
