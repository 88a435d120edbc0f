//! Tests the server under a cap: the official client, then a load test, in a cgroup.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Capped;
use super::load::{self, Tally};
use crate::bench::cgroup::{Cgroup, Cgroups};
use crate::bench::flags::CapFlag;
use crate::bench::forebay::ForebayFlags;
use crate::bench::peers::Peers;
use crate::bench::process;
use crate::bench::table::mebibytes;

const KEY: &str = "bench";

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

/// A server on a free port of loopback, until it is dropped.
struct Server {
    host: Child,
    url: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.host.kill();
        let _ = self.host.wait();
    }
}

impl Server {
    fn start(capped: &Capped<'_>, cgroup: &Cgroup<'_>, flags: &[&str]) -> Result<Self> {
        let mut command = cgroup.enclose(capped.command("serve").arg("--port=0").args(flags));
        let mut server = Self { host: command.stdout(Stdio::piped()).spawn()?, url: String::new() };
        let stdout = server.host.stdout.take().context("the server has no stdout")?;
        let ready = BufReader::new(stdout).lines().next().context("the server did not start")??;
        let ready: serde_json::Value = serde_json::from_str(&ready)?;
        server.url = ready["url"].as_str().context("the server named no address")?.to_owned();
        Ok(server)
    }

    fn kill_board(&self) -> Result<()> {
        let parent = format!("PPid:\t{}\n", self.host.id());
        let is_board = |entry: &fs::DirEntry| {
            fs::read_to_string(entry.path().join("status")).is_ok_and(|it| it.contains(&parent))
        };
        let board = fs::read_dir("/proc")?.flatten().find(is_board).context("there is no board")?;
        process::run(Command::new("sh").args(["-c", "kill -9 $0"]).arg(board.file_name()))?
            .check()?;
        Ok(())
    }
}

pub fn run(args: &Args) -> Result<()> {
    args.peers.require_python(&["openai"])?;
    let (forebay, model) = args.forebay.prepare()?;
    let cgroups = Cgroups::open()?;
    let capped = Capped::new(&forebay, &cgroups, &model.folder, args.cap.mib);
    {
        let cgroup = capped.cgroup()?;
        let server =
            Server::start(&capped, &cgroup, &["--parallel=1", "--queue=0", "--api-key", KEY])?;
        let checked = process::run(args.peers.script("check_openai.py").args([&server.url, KEY]))?;
        print!("{}", checked.check()?.stdout);
    }
    if args.clients > 0 { load_test(args, &capped) } else { Ok(()) }
}

fn load_test(args: &Args, capped: &Capped<'_>) -> Result<()> {
    let cgroup = capped.cgroup()?;
    let server = Server::start(capped, &cgroup, &[])?;
    let address = server.url.trim_start_matches("http://");
    let length = Duration::from_secs(args.seconds);
    let started = Instant::now();
    let (tallies, killed) = thread::scope(|scope| {
        let client = |number| scope.spawn(move || load::client(address, number, started + length));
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
    println!(
        "{} clients for {} s: {} answers, {} refusals (429), {} hang-ups, {} failures",
        args.clients,
        args.seconds,
        sum(|tally| tally.answers),
        sum(|tally| tally.refusals),
        sum(|tally| tally.hang_ups),
        failures.len(),
    );
    println!("peak memory: {:.1} of {} MiB", mebibytes(cgroup.peak_bytes()?), args.cap.mib);
    ensure!(!cgroup.has_killed()?, "the kernel killed a process for want of memory");
    ensure!(failures.is_empty(), "the first failure: {:#}", failures[0]);

    let metric = |name| load::metric(address, name);
    let restarts = metric("board_restarts_total")?;
    let cached = metric("cached_tokens_total")?;
    let computed = metric("prompt_tokens_total")?;
    println!(
        "{:.1} tokens a second; {:.0}% of prompt tokens reused; {restarts} restart of the board",
        metric("generated_tokens_total")? / started.elapsed().as_secs_f64(),
        100.0 * cached / (cached + computed),
    );
    ensure!(restarts == 1.0, "the board was killed once");
    Ok(())
}
