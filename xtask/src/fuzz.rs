//! `cargo xtask fuzz`: runs the fuzzers in `fuzz/` under cargo-fuzz, from seeds made of the fixtures.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::host::HostFlag;
use crate::install::on_path;
use crate::stages::Stages;
use crate::{process, workspace};

const CARGO_FUZZ_VERSION: &str = "0.13";
/// Room for the header of any fixture, and for the golden flash.
const MAX_INPUT: usize = 32 << 10;
/// A plan that the fuzzers' small board has room for.
const RESIDENT: &str = "--memory 64MiB --cores 2 --sram 256KiB --context 32 --chunk 4";
/// Like those of the golden plan.
const STREAMED: &str = "--memory 64MiB --cores 1 --sram 96KiB --hbm 160KiB --host-cache 0";

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Target {
    Flash,
    Gguf,
    Grammar,
    Plan,
    PrefixCache,
    Program,
    PromptCache,
    Ring,
    Safetensors,
    Tokenizer,
    ToolCalls,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The fuzzers to run [default: all]
    targets: Vec<Target>,
    /// How long each runs
    #[arg(long, default_value_t = 600)]
    seconds: u32,
    #[command(flatten)]
    host: HostFlag,
}

pub fn run(args: &Args) -> Result<()> {
    let cargo_fuzz = cargo_fuzz()?;
    let mut stages = Stages::default();
    for &target in if args.targets.is_empty() { Target::value_variants() } else { &args.targets } {
        let name = target.to_possible_value().expect("none is hidden").get_name().to_owned();
        let corpus = workspace::target().join("fuzz/corpus").join(&name);
        fs::create_dir_all(&corpus)?;
        seed(target, &corpus, &args.host)?;

        let mut fuzz = Command::new(&cargo_fuzz);
        // Sanitizers need a nightly compiler. Overflow checks and debug assertions are on.
        fuzz.current_dir(workspace::root()).args([
            "run",
            "--sanitizer=none",
            "--features=libfuzzer",
        ]);
        fuzz.args(["--codegen-units=16", "--target-dir"]).arg(workspace::target().join("fuzz"));
        fuzz.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1").arg(&name).arg(&corpus).arg("--");
        fuzz.args([format!("-max_total_time={}", args.seconds), format!("-max_len={MAX_INPUT}")]);
        fuzz.args(["-timeout=20", "-rss_limit_mb=1024", "-print_final_stats=1"]);
        stages.command(&name, fuzz.arg(format!("-artifact_prefix={}-", corpus.display())));
    }
    stages.finish()
}

/// The program on the `PATH`, or else one that is installed under the target folder.
fn cargo_fuzz() -> Result<PathBuf> {
    let root = workspace::target().join("tools");
    let own = root.join("bin/cargo-fuzz");
    if let Some(found) = on_path("cargo-fuzz").or(own.is_file().then(|| own.clone())) {
        return Ok(found);
    }
    eprintln!("installing cargo-fuzz in {}", root.display());
    let mut install = workspace::cargo();
    install.args(["install", "--locked", "--debug", &format!("cargo-fuzz@^{CARGO_FUZZ_VERSION}")]);
    workspace::run(install.arg("--root").arg(&root)).map(|()| own)
}

fn seed(target: Target, corpus: &Path, host: &HostFlag) -> Result<()> {
    let copy = |from: &Path, name: &str| {
        let bytes = fs::read(workspace::root().join(from))?;
        workspace::write(&corpus.join(name), &bytes[..bytes.len().min(MAX_INPUT / 2)])
    };
    let copy_all = |folder: &str| {
        let mut seeds = fs::read_dir(workspace::root().join(folder))?.flatten();
        seeds.try_for_each(|seed| copy(&seed.path(), &seed.file_name().to_string_lossy()))
    };
    let plan = |model: &Path, flags: &str, name: &str| {
        let mut plan = host.verb("plan");
        plan.arg(model).args(flags.split(' ')).arg("-o").arg(corpus.join(name));
        process::run(&mut plan)?.check().map(drop)
    };
    match target {
        Target::Flash => copy(Path::new("shared/src/flash/format-1.img"), "golden"),
        Target::Ring => copy(Path::new("fuzz/seeds/ring"), "steps"),
        Target::PrefixCache => copy(Path::new("fuzz/seeds/prefix-cache"), "llama"),
        Target::PromptCache => {
            copy(Path::new("host/tests/fixtures/released/lfm2.cache"), "released")
        }
        Target::Safetensors => {
            let file = workspace::root().join("host/tests/fixtures/models/llama/model.safetensors");
            let file = fs::read(file)?;
            let header_bytes = u64::from_le_bytes(file[..8].try_into()?) as usize;
            workspace::write(&corpus.join("llama"), &file[..8 + header_bytes])
        }
        Target::Tokenizer => {
            fixtures("text", "tokenizer.json")?.iter().try_for_each(|(name, path)| copy(path, name))
        }
        Target::Grammar => copy_all("fuzz/seeds/grammar"),
        Target::ToolCalls => copy_all("fuzz/seeds/tool-calls"),
        Target::Gguf => {
            let all = [ggufs("models")?, ggufs("text")?].concat();
            all.iter().try_for_each(|(name, path)| copy(path, name))
        }
        Target::Program => {
            ggufs("models")?.iter().try_for_each(|(name, path)| plan(path, RESIDENT, name))
        }
        Target::Plan => {
            let model = workspace::root().join("host/tests/fixtures/models/llama/model.gguf");
            plan(&model, RESIDENT, "resident")?;
            plan(&model, &format!("{STREAMED} --context 256 --chips 2"), "two-chips")?;
            copy(Path::new("host/tests/fixtures/golden.plan"), "golden")
        }
    }
}

fn ggufs(kind: &str) -> Result<Vec<(String, PathBuf)>> {
    fixtures(kind, "model.gguf")
}

/// The name and the `file` of each fixture of a kind that has one.
fn fixtures(kind: &str, file: &str) -> Result<Vec<(String, PathBuf)>> {
    let folders = fs::read_dir(workspace::root().join("host/tests/fixtures").join(kind))?.flatten();
    let files =
        folders.map(|it| (format!("{kind}-{}", it.file_name().display()), it.path().join(file)));
    Ok(files.filter(|(_, path)| path.is_file()).collect())
}
