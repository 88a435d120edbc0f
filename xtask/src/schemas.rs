//! `cargo xtask schemas`: a real model's answers to JSON schemas, through the server, held to an
//! independent validator.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::clients::{self, MODEL};
use crate::host::HostFlag;
use crate::server::Server;
use crate::stages::Stages;

const STAGE: &str = "answers to JSON schemas";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostFlag,
    /// The requests for each of the 20 schemas
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// A Python that has jsonschema [default: a virtual environment under target/]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut stages = Stages::default();
    test(&mut stages, &args.host, args.python.as_deref(), args.seeds)?;
    stages.finish()
}

pub fn test(stages: &mut Stages, host: &HostFlag, python: Option<&Path>, seeds: u32) -> Result<()> {
    if !host.has_model(stages, MODEL, STAGE)? {
        return Ok(());
    }
    let mut script = Command::new(clients::interpreter(python, "schemas/requirements.txt")?);
    let mut serve = Command::new(host.program()?);
    // The weights fit, and the heap is as small as under any lower budget.
    serve.args(["serve", MODEL, "--memory=512MiB", "--max-request=64KiB", "--context=1024"]);
    let server =
        Server::start(serve.args(["--no-request-log", "--json"]).env_remove("FOREBAY_API_KEY"))?;
    script.arg(clients::script_path("schemas/check_schemas.py"));
    script.args([&server.url, &seeds.to_string()]);
    stages.command(STAGE, &mut script);
    Ok(())
}
