//! Tests the server under a cap: the official client, a crowd of connections, then a load test,
//! in a cgroup.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Capped;
use super::load::{self, Tally};
use crate::bench::figures::{Figures, Section};
use crate::bench::flags::CapFlag;
use crate::bench::forebay::ForebayFlags;
use crate::bench::peers::Peers;
use crate::bench::process;
use crate::bench::table::mebibytes;
use crate::cgroup::Cgroups;
use crate::server::{IDLE_CONNECTIONS, STALLED_UPLOADS, Server};

const KEY: &str = "bench";
const HEALTH_CHECKS: usize = 100;
const MAX_HEALTH_TIME: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    cap: CapFlag,
    /// The clients of the load test; 0 leaves it out
    #[arg(long, default_value_t = 32)]
    clients: u64,
    /// How long the load test runs. The board is killed half-way
    #[arg(long, default_value_t = 300)]
    seconds: u64,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    args.peers.require_python(&["openai"])?;
    let (forebay, model) = args.forebay.prepare()?;
    let cgroups = Cgroups::open()?;
    let capped = Capped::new(&forebay, &cgroups, &model.folder, args.cap.mib);
    {
        let cgroup = capped.cgroup()?;
        let mut serve = cgroup.enclose(&serve_command(&capped));
        let server = Server::start(serve.args(["--parallel=1", "--queue=0", "--api-key", KEY]))?;
        let checked = process::run(args.peers.script("check_openai.py").args([&server.url, KEY]))?;
        print!("{}", checked.check()?.stdout);
    }
    let health = health_beside_a_crowd(&capped)?;
    let load = if args.clients > 0 { load_test(args, &capped)? } else { String::new() };
    let setting = format!("{} in {} MiB.", model.name, args.cap.mib);
    figures.record(Section::Serve, &format!("{setting}\n{health}\n{load}"))
}

/// The request log would bury the results.
fn serve_command(capped: &Capped<'_>) -> Command {
    let mut command = capped.command("serve");
    command.arg("--no-request-log");
    command
}

fn health_beside_a_crowd(capped: &Capped<'_>) -> Result<String> {
    let cgroup = capped.cgroup()?;
    let server = Server::start(&mut cgroup.enclose(&serve_command(capped)))?;
    let _crowd = server.crowd()?;
    let mut slowest = Duration::ZERO;
    for _ in 0..HEALTH_CHECKS {
        let start = Instant::now();
        ensure!(server.request("GET /health", "")?.status == 200, "/health failed");
        slowest = slowest.max(start.elapsed());
    }
    let summary = format!(
        "Beside {IDLE_CONNECTIONS} idle connections and {STALLED_UPLOADS} stalled uploads, the \
         slowest of {HEALTH_CHECKS} calls of `/health` took {slowest:.1?}."
    );
    ensure!(slowest <= MAX_HEALTH_TIME, "{summary} It may take {MAX_HEALTH_TIME:?}");
    Ok(summary)
}

fn load_test(args: &Args, capped: &Capped<'_>) -> Result<String> {
    let cgroup = capped.cgroup()?;
    let server = &Server::start(&mut cgroup.enclose(&serve_command(capped)))?;
    let length = Duration::from_secs(args.seconds);
    let started = Instant::now();
    let (tallies, killed) = thread::scope(|scope| {
        let client = |number| scope.spawn(move || load::client(server, number, started + length));
        let clients: Vec<_> = (0..args.clients).map(client).collect();
        thread::sleep(length / 2);
        let killed = server.kill_board();
        (
            clients
                .into_iter()
                .map(|client| client.join().expect("a client panicked"))
                .collect::<Vec<_>>(),
            killed,
        )
    });
    killed?;
    let sum = |of: fn(&Tally) -> usize| tallies.iter().map(of).sum::<usize>();
    let failures: Vec<_> = tallies.iter().flat_map(|tally| &tally.failures).collect();
    let summary = format!(
        "{} clients for {} s: {} answers, {} refusals (429), {} hang-ups, {} failures.\n\
         The peak memory was {:.1} MiB.",
        args.clients,
        args.seconds,
        sum(|tally| tally.answers),
        sum(|tally| tally.refusals),
        sum(|tally| tally.hang_ups),
        failures.len(),
        mebibytes(cgroup.peak_bytes()?),
    );
    eprintln!("{summary}");
    ensure!(!cgroup.has_killed()?, "the kernel killed a process for want of memory");
    ensure!(failures.is_empty(), "the first failure: {:#}", failures[0]);

    let metric = |name| server.metric(name);
    let restarts = metric("board_restarts_total")?;
    let cached = metric("cached_tokens_total")?;
    let computed = metric("prompt_tokens_total")?;
    ensure!(restarts == 1.0, "the board was killed once, and restarted {restarts} times");
    Ok(format!(
        "{summary}\n{:.1} tokens a second; {:.0}% of prompt tokens reused; one restart of the board.",
        metric("generated_tokens_total")? / started.elapsed().as_secs_f64(),
        100.0 * cached / (cached + computed),
    ))
}
