//! The machine's roofline, FP32 GEMM beside a BLAS, and each type's GEMV beside llama.cpp's.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::ValueEnum;
use forebay_shared::weight::WeightType;

use super::figures::{Figures, Section};
use super::flags::ThreadsFlag;
use super::peers::Peers;
use super::probe::{Probe, ProbeFlag};
use super::samples::Samples;
use super::table;
use super::tuned::Tuned;

const SCRIPT: &str = "bench_gemm.py";
const GIGA: f64 = 1e9;

/// `[M, N, K]`: a cube, and the four GEMMs of SmolLM2-360M with a prompt of 512 tokens.
const GEMMS: [[usize; 3]; 5] =
    [[1024; 3], [512, 960, 960], [512, 320, 960], [512, 2560, 960], [512, 960, 2560]];

/// Rows and columns of a matrix that is larger than the caches in all but the smallest types.
const MATRIX: [usize; 2] = [32768, 4096];

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    probe: ProbeFlag,
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    threads: ThreadsFlag,
    /// The tables to measure
    #[arg(long, value_delimiter = ',', default_value = "gemm,gemv")]
    tables: Vec<Table>,
    /// The types of the GEMV table [default: all]
    #[arg(long, value_delimiter = ',', value_parser = weight_type)]
    types: Vec<WeightType>,
    /// Rounds of each measurement
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// The length of each measurement
    #[arg(long, default_value_t = 0.15)]
    seconds: f64,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Table {
    /// FP32 GEMM
    Gemm,
    /// GEMV, for each weight type
    Gemv,
}

fn weight_type(name: &str) -> Result<WeightType> {
    let known = WeightType::ALL.iter().find(|ty| ty.name().eq_ignore_ascii_case(name));
    known.copied().context("there is no such type")
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    args.peers.require_python(&["numpy", "gguf"])?;
    let threads = args.threads.count()?;
    let probe = args.probe.prepare(threads)?;
    let mut bandwidth = Samples::default();
    let mut peak = Samples::default();
    for _ in 0..args.rounds.get() {
        bandwidth.push(probe.bandwidth()? / GIGA);
        peak.push(probe.rate(args.seconds, "peak")? / GIGA);
    }
    let roofline =
        format!("{threads} threads read {bandwidth} GB/s, and peak at {peak:.0} GFLOPS in FP32.");
    args.tables.iter().try_for_each(|table| {
        let (section, table) = match table {
            Table::Gemm => (Section::Gemm, gemm(args, &probe)?),
            Table::Gemv => (Section::Gemv, gemv(args, &probe)?),
        };
        figures.record(section, &format!("{roofline}\n{table}"))
    })
}

fn gemm(args: &Args, probe: &Probe) -> Result<String> {
    let mut rows = Vec::new();
    let mut blas_cores = openblas_cores();
    for [m, n, k] in GEMMS {
        let workload = format!("F32:{m}:{n}:{k}");
        let mut ours = Samples::default();
        let mut blas = Tuned::new(blas_cores);
        eprintln!("{workload}");
        for _ in 0..args.rounds.get() {
            ours.push(probe.rate(args.seconds, &workload)? / GIGA);
            blas.round(|core| {
                let mut script = args.peers.script(SCRIPT);
                script.envs((core != "detected").then_some(("OPENBLAS_CORETYPE", core)));
                Ok(Some(probe.rate_of(script.arg("blas"), args.seconds, &workload)? / GIGA))
            })?;
        }
        blas_cores = vec![blas.flags().into()];
        let theirs = &blas.speeds;
        let core = blas.flags().into();
        let shape = format!("{m} x {n} x {k}");
        rows.push([
            shape,
            format!("{ours:.0}"),
            format!("{theirs:.0}"),
            ours.ratio_to(theirs),
            core,
        ]);
    }
    let header = ["M x N x K", "Forebay", "BLAS", "ratio", "its kernels"];
    Ok(format!("FP32 GEMM, in GFLOPS:\n\n{}", table::markdown(header, rows.into_iter())))
}

/// OpenBLAS takes its AVX2 kernels on a CPU that it does not know, so the wider ones get a turn.
fn openblas_cores() -> Vec<String> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512vl") {
        return vec!["detected".into(), "SkylakeX".into()];
    }
    vec!["detected".into()]
}

fn gemv(args: &Args, probe: &Probe) -> Result<String> {
    let libraries = args.peers.llama_libraries()?;
    let [n, k] = MATRIX;
    let mut rows = Vec::new();
    for &ty in if args.types.is_empty() { WeightType::ALL } else { &args.types } {
        // llama.cpp has no type with separate scales; its converter turns them into these.
        let peer = match ty {
            WeightType::Mxfp4Split => WeightType::Mxfp4,
            WeightType::Nvfp4Split => WeightType::Nvfp4,
            WeightType::Int4 | WeightType::Int4F16 => WeightType::Q4_0,
            WeightType::Fp8
            | WeightType::Fp8Bf16
            | WeightType::Fp8PerTensor
            | WeightType::Fp8E8m0 => WeightType::Q8_0,
            same => same,
        };
        let workload = |ty: WeightType| format!("{ty}:1:{n}:{k}");
        let [mut ours, mut theirs, mut bytes] = <[Samples; 3]>::default();
        eprintln!("{}", workload(ty));
        for _ in 0..args.rounds.get() {
            let weights = probe.rate(args.seconds, &workload(ty))? / 2.0 / GIGA;
            ours.push(weights);
            bytes.push(weights * ty.row_bytes(k) as f64 / k as f64);
            let mut script = args.peers.script(SCRIPT);
            theirs.push(
                probe.rate_of(script.arg(&libraries), args.seconds, &workload(peer))? / 2.0 / GIGA,
            );
        }
        let name = if peer == ty { ty.to_string() } else { format!("{ty}, beside {peer}") };
        let bytes = format!("{:.0}", bytes.median().unwrap_or_default());
        rows.push([name, ours.to_string(), theirs.to_string(), ours.ratio_to(&theirs), bytes]);
    }
    let header = ["type", "Forebay", "llama.cpp", "ratio", "Forebay's GB/s"];
    let table = table::markdown(header, rows.into_iter());
    Ok(format!("One row times {n} x {k} weights, in billions of weights a second:\n\n{table}"))
}
