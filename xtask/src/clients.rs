//! `cargo xtask clients`: the APIs' real Python clients against `forebay serve` on a real model.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use forebay_shared::flash::checksum;

use crate::host::HostFlag;
use crate::server::Server;
use crate::stages::Stages;
use crate::{process, workspace};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const KEY: &str = "clients";
/// Each takes the server's URL and its key. The last leaves a cancelled request behind.
const CHECKS: [(&str, &str); 4] = [
    ("the openai package: parse and responses", "clients/use_openai.py"),
    ("the anthropic package", "clients/use_anthropic.py"),
    ("LangChain", "clients/use_langchain.py"),
    ("the openai package: chat", "check_openai.py"),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostFlag,
    /// Also compare lm-evaluation-harness's scores with those of transformers. It installs PyTorch
    #[arg(long)]
    lm_eval: bool,
    /// A Python that has the packages [default: a virtual environment under target/]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut stages = Stages::default();
    let python = args.python.as_deref();
    test(&mut stages, &args.host, python)?;
    if args.lm_eval {
        test_scores(&mut stages, &args.host, python)?;
    }
    stages.finish()
}

pub fn test(stages: &mut Stages, host: &HostFlag, python: Option<&Path>) -> Result<()> {
    if !host.has_model(stages, MODEL, "the APIs' clients")? {
        return Ok(());
    }
    let python = interpreter(python, "clients/requirements.txt")?;
    // A second request at once must get 429.
    let server = serve(host, &["--parallel=1", "--queue=0"])?;
    for (name, script) in CHECKS {
        let mut command = Command::new(&python);
        // The user's keys, proxies and tracing settings must not reach the clients.
        command.env_clear().arg(script_path(script)).args([&server.url, KEY]);
        stages.run(name, || check(&mut command));
    }
    Ok(())
}

fn test_scores(stages: &mut Stages, host: &HostFlag, python: Option<&Path>) -> Result<()> {
    const NAME: &str = "lm-evaluation-harness";
    if host.has_model(stages, MODEL, NAME)? {
        let mut command = Command::new(interpreter(python, "scoring/requirements.txt")?);
        let server = serve(host, &[])?;
        command.arg(script_path("scoring/check_lm_eval.py")).args([&server.url, MODEL]);
        stages.run(NAME, || check(command.env("OPENAI_API_KEY", KEY)));
    }
    Ok(())
}

fn serve(host: &HostFlag, flags: &[&str]) -> Result<Server> {
    let mut serve = Command::new(host.program()?);
    serve.args(["serve", MODEL, "--memory=768MiB", "--context=8192", "--cores=1", "--json"]);
    Server::start(serve.args(["--no-request-log", "--api-key", KEY]).args(flags))
}

fn check(script: &mut Command) -> Result<()> {
    eprint!("{}", process::run(script)?.check()?.stdout);
    Ok(())
}

pub fn script_path(name: &str) -> PathBuf {
    workspace::root().join("scripts").join(name)
}

/// The `given` Python, or one in a virtual environment that is made once for these requirements.
pub fn interpreter(given: Option<&Path>, requirements: &str) -> Result<PathBuf> {
    if let Some(python) = given {
        return Ok(python.to_owned());
    }
    let requirements = script_path(requirements);
    let name = format!("{:08x}", checksum(&fs::read(&requirements)?));
    let folder = workspace::target().join("python-clients").join(name);
    let python = folder.join("bin/python");
    let complete = folder.join("complete");
    if !complete.exists() {
        eprintln!("installing {} in {}", requirements.display(), folder.display());
        let mut venv = Command::new("python3");
        process::run(venv.args(["-m", "venv", "--clear"]).arg(&folder))?.check()?;
        let mut pip = Command::new(&python);
        pip.args(["-m", "pip", "install", "--no-compile", "--requirement"]).arg(&requirements);
        process::run(&mut pip)?.check().context("cannot install the clients")?;
        workspace::write(&complete, b"")?;
    }
    Ok(python)
}
