//! Decode speed when the model does not fit: Forebay, llama.cpp and accelerate in the same cgroup.

mod plot;
mod results;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::disk;
use super::figures::{Figures, Section};
use super::flags::RoundsFlag;
use super::forebay::{Forebay, ForebayFlags, Model, Prompt, Report, Workload};
use super::peers::{Peers, llama_speed, logged_speeds};
use super::process::{self, Finished};
use super::table::{MIB, mebibytes};
use super::tuned::Tuned;
use crate::cgroup::Cgroups;
use crate::workspace;
use results::Row;

const PROMPTS: [&str; 3] = [
    "The sky is blue because",
    "To reverse a linked list in C, first",
    "The Roman Empire reached its greatest extent under",
];
const PLOT: &str = "stream.svg";
const CONTEXT: usize = 256;
/// What the limit allows for everything but weights.
const OVERHEAD_BYTES: u64 = 64 * MIB;
/// The length of the run whose time and reads are taken off those of the long one.
const SHORT_TOKENS: usize = 2;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    peers: Peers,
    /// The caps, in percent of the weights
    #[arg(long, value_delimiter = ',', default_value = "25,50,75")]
    caps: Vec<u64>,
    /// A GGUF type, such as Q8_0, that Forebay reads too [default: the model's own files]
    #[arg(long, value_name = "TYPE")]
    weights: Option<String>,
    /// Give each round a prompt of its own, and have llama.cpp answer it too: experts are chosen by
    /// the text, and llama-bench decodes random tokens
    #[arg(long)]
    real_prompts: bool,
    /// Peers to leave out
    #[arg(long, value_delimiter = ',')]
    without: Vec<Peer>,
    #[command(flatten)]
    rounds: RoundsFlag,
    /// Tokens that Forebay is timed over
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u8).range(1..=200))]
    tokens: u8,
    /// Tokens that a peer is timed over, after one to warm up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=200))]
    peer_tokens: u8,
    /// A folder that also gets the tables and the plot, as stream.md and stream.svg
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Peer {
    LlamaCpp,
    Accelerate,
}

struct Arena<'a> {
    args: &'a Args,
    cgroups: Cgroups,
    forebay: Forebay,
    model: Model,
    /// What Forebay reads.
    weights: PathBuf,
    prompt: &'static str,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let takes_part = |peer| !args.without.contains(&peer);
    // Starting each peer once caches its code, so that no cgroup is charged for it.
    if takes_part(Peer::LlamaCpp) {
        let program = if args.real_prompts { "llama-completion" } else { "llama-bench" };
        process::run(args.peers.llama(program)?.arg("--help"))?.check()?;
    }
    if takes_part(Peer::Accelerate) {
        args.peers.require_python(&["torch", "transformers", "accelerate"])?;
        process::run(args.peers.script("bench_accelerate.py").arg("--help"))?.check()?;
    }
    let (forebay, model) = args.forebay.prepare()?;
    let convert = || args.peers.gguf(&model, args.weights.as_deref().unwrap_or("BF16"));
    let gguf = takes_part(Peer::LlamaCpp).then(convert).transpose()?;
    let weights = if args.weights.is_some() { convert()? } else { model.folder.clone() };
    let mut arena =
        Arena { args, cgroups: Cgroups::open()?, forebay, model, weights, prompt: PROMPTS[0] };

    let mut rows: Vec<Row> = Vec::new();
    for round in 1..=args.rounds.count {
        if args.real_prompts {
            arena.prompt = PROMPTS[usize::from(round - 1) % PROMPTS.len()];
        }
        let resident = arena.forebay.run(&arena.workload(args.tokens.into(), None))?;
        if rows.is_empty() {
            rows.extend(args.caps.iter().map(|&cap| arena.row(cap, resident.weight_bytes)));
            rows.sort_by_key(|row| row.percent);
        }
        for row in &mut rows {
            eprintln!("round {round}, {} MiB", row.cap_bytes / MIB);
            arena.time_forebay(row, &resident)?;
            if let Some(gguf) = &gguf {
                row.llama.round(|flags| arena.time_llama(gguf, row.cap_bytes, flags))?;
            }
            if takes_part(Peer::Accelerate) {
                row.accelerate.round(|flags| arena.time_accelerate(row.cap_bytes, flags))?;
            }
        }
    }

    let setting =
        format!("{}, {} threads, cold page cache", arena.model.name, arena.forebay.threads);
    let tables = results::tables(&setting, &rows);
    figures.record(Section::Stream, &tables)?;
    let plot = results::plot(&setting, &rows).svg()?;
    if let Some(folder) = &args.out {
        workspace::write(&folder.join("stream.md"), tables.as_bytes())?;
        workspace::write(&folder.join(PLOT), plot.as_bytes())?;
    }
    figures.record_picture(PLOT, &plot)
}

impl Arena<'_> {
    fn row(&self, percent: u64, weight_bytes: u64) -> Row {
        let cap_mib = weight_bytes * percent / 100 / MIB;
        let threads = self.forebay.threads;
        let no_repack = if self.args.real_prompts { "--no-repack" } else { "--repack 0" };
        // Only a mapping survives the cap. More threads put more page faults in flight.
        let llama = Tuned::new([
            format!("-lm mmap -t {threads} -fa on"),
            format!("-lm mmap -t {threads} -fa off {no_repack} -lzm on"),
            format!("-lm mmap -t {} --poll 0", 2 * threads),
            format!("-lm mmap -t {} --poll 0", 4 * threads),
        ]);
        let accelerate =
            Tuned::new([60, 30].map(|it| format!("--keep-mib={}", cap_mib * it / 100)));
        Row { percent, cap_bytes: cap_mib * MIB, llama, accelerate, ..Row::default() }
    }

    fn workload(&self, new_tokens: usize, cap_bytes: Option<u64>) -> Workload<'_> {
        let model = self.weights.as_path();
        let prompt = Prompt::Text(self.prompt);
        Workload { model, prompt, new_tokens, context: CONTEXT, cap_bytes }
    }

    fn time_forebay(&self, row: &mut Row, resident: &Report) -> Result<()> {
        let run = |new_tokens| -> Result<(Finished, Report, u64)> {
            let cgroup = self.cgroups.limited_to(row.cap_bytes)?;
            let workload = self.workload(new_tokens, Some(row.cap_bytes));
            let finished = process::run(&mut self.forebay.cold_command(&workload, &cgroup)?)?;
            let report = finished.json()?;
            Ok((finished, report, cgroup.peak_bytes()?))
        };
        let tokens = f64::from(self.args.tokens);
        // A virtual machine is slow to hand out memory that has stood free, so one run goes first.
        run(SHORT_TOKENS)?;
        let (short, ..) = run(SHORT_TOKENS)?;
        let (long, report, peak_bytes) = run(SHORT_TOKENS + usize::from(self.args.tokens))?;
        let disk_speed = disk::direct_read_speed(&largest_file(&self.weights)?)?;
        let predicted = self.forebay.predict(&self.workload(0, Some(row.cap_bytes)))?;
        let same = report.tokens.starts_with(&resident.tokens);
        anyhow::ensure!(same, "Forebay gave other tokens under the cap than without it");

        let speed = report.decode_tokens_per_second;
        let limit = match (resident.decode_tokens_per_second, report.expert_cache_capacity) {
            (resident, 0) => limit(resident, report.weight_bytes, row.cap_bytes, disk_speed),
            // What a cache of experts misses does not follow from the cap.
            (resident, _) => resident.min(disk_speed / report.disk_bytes_per_token as f64),
        };
        eprintln!("    Forebay: {speed:.2}, of a limit of {limit:.2}; predicted {predicted:.2}");
        row.forebay.push(speed);
        row.limit.push(limit);
        row.predicted.push(predicted);
        row.percent_of_limit.push(100.0 * speed / limit);
        row.by_wall_clock.push(tokens / (long.seconds - short.seconds));
        row.disk_gb_per_second.push(disk_speed / 1e9);
        row.read_mib_per_token
            .push((mebibytes(long.disk_bytes) - mebibytes(short.disk_bytes)) / tokens);
        row.unpinned_mib.push(mebibytes(report.weight_bytes.saturating_sub(report.pinned_bytes)));
        row.peak_mib.push(mebibytes(peak_bytes));
        row.reader = report.reader;
        Ok(())
    }

    fn time_llama(&self, gguf: &Path, cap_bytes: u64, flags: &str) -> Result<Option<f64>> {
        if self.args.real_prompts {
            let mut command = self.args.peers.llama("llama-completion")?;
            let tokens = 1 + u32::from(self.args.peer_tokens);
            let greedy = "--temp 0 --ignore-eos -no-cnv";
            let flags = format!(
                "-n {tokens} -c {CONTEXT} -b 32 -ub 32 {greedy} --perf --no-warmup -fit off {flags}"
            );
            command.arg("-m").arg(gguf).args(["-p", self.prompt]).args(flags.split(' '));
            let finished = self.run_peer(&command, gguf, cap_bytes)?;
            return finished.map(|it| logged_speeds(&it).map(|[_, decode]| decode)).transpose();
        }
        let flags = format!("-p 0 -n {} -b 32 -ub 32 {flags}", self.args.peer_tokens);
        let command = self.args.peers.llama_bench(gguf, &flags)?;
        self.run_peer(&command, gguf, cap_bytes)?.as_ref().map(llama_speed).transpose()
    }

    fn time_accelerate(&self, cap_bytes: u64, flag: &str) -> Result<Option<f64>> {
        let offload = tempfile::tempdir_in(self.args.peers.work_folder()?)?;
        let mut command = self.args.peers.script("bench_accelerate.py");
        command.arg(&self.model.folder).arg(offload.path()).args([self.prompt, flag]);
        command.arg(format!("--threads={}", self.forebay.threads));
        command.arg(format!("--tokens={}", self.args.peer_tokens));
        self.run_peer(&command, &self.model.folder, cap_bytes)?.map(|it| it.json()).transpose()
    }

    /// `None` if the kernel killed it for want of memory.
    fn run_peer(
        &self,
        command: &Command,
        model: &Path,
        cap_bytes: u64,
    ) -> Result<Option<Finished>> {
        disk::evict(model)?;
        let cgroup = self.cgroups.limited_to(cap_bytes)?;
        let finished = process::run(&mut cgroup.enclose(command))?;
        Ok((!cgroup.has_killed()?).then_some(finished))
    }
}

/// The tokens a second that the slower of the cores and the disk allows.
fn limit(resident_speed: f64, weight_bytes: u64, cap_bytes: u64, disk_speed: f64) -> f64 {
    let streamed_bytes = weight_bytes.saturating_sub(cap_bytes.saturating_sub(OVERHEAD_BYTES));
    resident_speed.min(disk_speed / streamed_bytes as f64)
}

fn largest_file(folder: &Path) -> Result<PathBuf> {
    if folder.is_file() {
        return Ok(folder.to_owned());
    }
    let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files
        .max_by_key(|file| file.metadata().map_or(0, |it| it.len()))
        .context("an empty model folder")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_set_by_the_disk_until_the_cores_are_slower() {
        let disk_speed = (1000 * MIB) as f64;
        let at = |cap_mib| limit(30.0, 700 * MIB, cap_mib * MIB, disk_speed);
        assert_eq!([at(264), at(664), at(754), at(900)], [2.0, 10.0, 30.0, 30.0]);
    }
}
