//! Prompt speed on a matrix engine, interleaved with the cores and with llama.cpp's Vulkan build.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;

use super::figures::{Figures, Section};
use super::flags::{RoundsFlag, ThreadsFlag};
use super::forebay::{BinaryFlag, Forebay, Prompt, Workload};
use super::peers::{Peers, llama_speed};
use super::random_gguf::{self, Shape, Weights};
use super::samples::Samples;
use super::tuned::Tuned;
use super::{process, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The engine, as `forebay run --engine` takes it
    #[arg(long, value_name = "NAME", default_value = "vulkan")]
    engine: String,
    /// The shape of the random weights
    #[arg(long, default_value = "1.7b")]
    shape: Shape,
    /// Their types
    #[arg(long, value_delimiter = ',', default_value = "q8_0,q4_0,bf16")]
    weights: Vec<Weights>,
    /// A GGUF file to run in place of random weights
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "weights"])]
    gguf: Option<PathBuf>,
    /// The prompt's length
    #[arg(long, value_name = "N", default_value_t = 512)]
    tokens: usize,
    #[command(flatten)]
    rounds: RoundsFlag,
    #[command(flatten)]
    threads: ThreadsFlag,
    #[command(flatten)]
    binary: BinaryFlag,
    #[command(flatten)]
    peers: Peers,
}

#[derive(Deserialize)]
struct Report {
    prefill_tokens_per_second: f64,
    engine_share: f64,
    engine_device: Option<Device>,
}

#[derive(Deserialize)]
struct Device {
    name: String,
    kind: String,
    shaders: String,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    if args.peers.has_llama_cpp() {
        args.peers.require_vulkan_build()?;
    }
    let forebay = Forebay { binary: args.binary.prepare()?, threads: args.threads.count()? };
    let models = match &args.gguf {
        Some(file) => vec![file.clone()],
        None => args.weights.iter().map(|&it| random_model(args, it)).collect::<Result<_>>()?,
    };
    let mut rows = Vec::new();
    let mut device = None;
    for model in &models {
        rows.push(measure(args, &forebay, model, &mut device)?);
    }
    let device = device.map_or(args.engine.clone(), |Device { name, kind, shaders }| {
        format!("{name} ({kind}, {shaders})")
    });
    let caption = format!(
        "A prompt of {} on {device} and {} cores, in tokens a second",
        args.tokens, forebay.threads
    );
    let header =
        ["model", "cores", "engine", "its share", "to the cores", "llama.cpp", "to llama.cpp"];
    let table = table::markdown(header, rows.into_iter());
    figures.record(Section::Engine, &format!("{caption}:\n\n{table}"))
}

fn random_model(args: &Args, weights: Weights) -> Result<PathBuf> {
    let names = [args.shape.to_possible_value(), weights.to_possible_value()];
    let [shape_name, weights_name] = names.map(|it| it.expect("no value is hidden"));
    let name = format!("random-{}-{}.gguf", shape_name.get_name(), weights_name.get_name());
    let path = args.peers.work_folder()?.join(name);
    if !path.exists() {
        eprintln!("making {}", path.display());
        random_gguf::write(&path, args.shape, weights)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

fn measure(
    args: &Args,
    forebay: &Forebay,
    model: &Path,
    device: &mut Option<Device>,
) -> Result<[String; 7]> {
    let name = model.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let prompt = Prompt::Tokens(args.tokens);
    let workload =
        Workload { model, prompt, new_tokens: 1, context: args.tokens + 1, cap_bytes: None };
    let on = |engine: &str| -> Result<Report> {
        process::run(forebay.command(&workload).args(["--engine", engine]))?.json()
    };
    let mut llama = Tuned::new(["-fa on", "-fa off"].map(String::from));
    let [mut cores, mut engine, mut shares] = <[Samples; 3]>::default();
    for round in 1..=args.rounds.count {
        eprintln!("{name}: round {round}");
        cores.push(on("cpu")?.prefill_tokens_per_second);
        let report = on(&args.engine)?;
        ensure!(report.engine_share > 0.0, "nothing ran on the engine; try more --tokens");
        engine.push(report.prefill_tokens_per_second);
        shares.push(100.0 * report.engine_share);
        *device = report.engine_device;
        if args.peers.has_llama_cpp() {
            llama.round(|flags| {
                let flags =
                    format!("-t {} -ngl 999 -p {} -n 0 {flags}", forebay.threads, args.tokens);
                llama_speed(&process::run(&mut args.peers.llama_bench(model, &flags)?)?).map(Some)
            })?;
        }
    }
    Ok([
        name,
        cores.to_string(),
        engine.to_string(),
        format!("{:.0}%", shares.median().unwrap_or(0.0)),
        engine.ratio_to(&cores),
        llama.speeds.to_string(),
        engine.ratio_to(&llama.speeds),
    ])
}
