//! MoE training beside PyTorch's loop over the experts: a grouped GEMM and a whole layer.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::figures::{Figures, Section};
use super::peers::Peers;
use super::samples::Samples;
use super::{process, program, table};

const PASSES: [&str; 4] =
    ["grouped GEMM, forward", "grouped GEMM, backward", "layer, forward", "layer, backward"];

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    peers: Peers,
    /// PyTorch's names of the types
    #[arg(long, value_delimiter = ',', default_value = "float32,bfloat16,float16")]
    types: Vec<String>,
    /// Rows, experts, top-k, hidden size and intermediate size [default: a layer of granite-3.1-1b-a400m]
    #[arg(long, num_args = 5, default_values_t = [512, 32, 8, 1024, 512], hide_default_value = true)]
    shape: Vec<usize>,
    /// Rounds of every row
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// The built `host/benches/experts.rs` [default: build it]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    args.peers.require_python(&["torch"])?;
    let program = args.program.clone().map_or_else(|| program::build("experts", "release"), Ok)?;
    let threads = std::thread::available_parallelism()?.get();
    let sizes: Vec<_> = [threads].iter().chain(&args.shape).map(usize::to_string).collect();
    let mut rows = Vec::new();
    for ty in &args.types {
        let mut samples = <[[Samples; 4]; 2]>::default();
        for round in 1..=args.rounds {
            eprintln!("{ty}, round {round}");
            let commands = [Command::new(&program), args.peers.script("bench_experts.py")];
            for (mut command, samples) in commands.into_iter().zip(&mut samples) {
                let times: [f64; 4] = process::run(command.arg(ty).args(&sizes))?.json()?;
                samples.iter_mut().zip(times).for_each(|(samples, time)| samples.push(time));
            }
        }
        let [ours, theirs] = samples;
        rows.extend(PASSES.iter().zip(ours.iter().zip(&theirs)).map(|(pass, (ours, theirs))| {
            [
                ty.clone(),
                pass.to_string(),
                ours.to_string(),
                theirs.to_string(),
                theirs.ratio_to(ours),
            ]
        }));
    }
    let caption = format!("Shape {:?}, {threads} threads, in milliseconds", args.shape);
    let header = ["type", "pass", "Forebay", "PyTorch", "speed-up"];
    let table = table::markdown(header, rows.into_iter());
    figures.record(Section::Training, &format!("{caption}:\n\n{table}"))
}
