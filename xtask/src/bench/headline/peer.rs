//! Times llama.cpp and ik_llama.cpp on a real prompt and its answer, each with its best flags.

use std::collections::HashMap;
use std::ops::Index;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{CONTEXT, Heat, Setting, Test};
use crate::bench::peers::{Peers, logged_speeds};
use crate::bench::process;
use crate::bench::serving::Capped;
use crate::bench::tuned::Tuned;

pub struct Runtime {
    program: PathBuf,
    fork: Fork,
}

#[derive(Clone, Copy)]
enum Fork {
    Llama,
    Ik,
}

/// A runtime in one setting. The prompt and the decoding each keep the flags that suit them.
pub struct Contestant<'a> {
    runtime: &'a Runtime,
    tests: [Tuned; 2],
}

impl Runtime {
    pub fn llama(peers: &Peers) -> Result<Self> {
        Self { program: peers.llama("llama-completion")?.get_program().into(), fork: Fork::Llama }
            .started_once()
    }

    pub fn ik(folder: &Path) -> Result<Self> {
        let program = folder.join("build/bin/llama-cli");
        let missing = || format!("--ik-llama-cpp: there is no {}", program.display());
        Self { program: program.canonicalize().with_context(missing)?, fork: Fork::Ik }
            .started_once()
    }

    /// That caches its code, so that no cgroup is charged for it.
    fn started_once(self) -> Result<Self> {
        process::run(Command::new(&self.program).arg("--version"))?.check()?;
        Ok(self)
    }

    pub fn contestant(&self, setting: Setting, threads: usize) -> Contestant<'_> {
        // Only a mapping survives the cap, and more threads keep more page faults in flight.
        let candidates: &[(usize, &str)] = match (self.fork, setting) {
            (Fork::Llama, Setting::Resident) => &[(1, "-lm none -fa on"), (1, "-lm none -fa off")],
            (Fork::Llama, Setting::Capped(_)) => {
                &[(1, "-lm mmap --no-repack"), (4, "-lm mmap --no-repack --poll 0")]
            }
            (Fork::Ik, Setting::Resident) => &[(1, "--no-mmap"), (1, "-rtr")],
            (Fork::Ik, Setting::Capped(_)) => &[(1, "-fa on"), (1, "--prefetch-experts")],
        };
        let flags = |(times, flags): &(usize, &str)| format!("-t {} {flags}", times * threads);
        Contestant {
            runtime: self,
            tests: [(); 2].map(|()| Tuned::new(candidates.iter().map(flags))),
        }
    }

    /// The speeds of the prompt and of `tokens` more steps, or `None` if the cap killed it.
    fn time(&self, heat: &Heat, tokens: usize, flags: &str) -> Result<Option<[f64; 2]>> {
        let cgroup = heat.capped.as_ref().map(Capped::cgroup).transpose()?;
        let mut command = Command::new(&self.program);
        command.arg("-m").arg(heat.gguf.canonicalize()?);
        command.args(["-p", heat.prompt, "--temp", "0", "--ignore-eos"]);
        command.args(["-n", &(1 + tokens).to_string(), "-c", &CONTEXT.to_string()]);
        command.args(flags.split(' ')).args(cgroup.is_some().then_some("--no-warmup"));
        if let Fork::Llama = self.fork {
            command.args(["-no-cnv", "--perf", "-fit", "off"]);
        }
        let mut command = cgroup.as_ref().map(|it| it.enclose(&command)).unwrap_or(command);
        // ik_llama.cpp leaves a log where it runs.
        let folder = tempfile::tempdir()?;
        let finished = process::run(command.current_dir(&folder))?;
        if cgroup.map_or(Ok(false), |it| it.has_killed())? {
            return Ok(None);
        }
        let [prompt, decode] = logged_speeds(&finished)?;
        let steps_per_counted_token = match self.fork {
            Fork::Llama => 1.0,
            // It counts the first token, whose time is the prompt's.
            Fork::Ik => tokens as f64 / (1 + tokens) as f64,
        };
        Ok(Some([prompt, decode * steps_per_counted_token]))
    }
}

impl Contestant<'_> {
    pub fn round(&mut self, heat: &Heat, tokens: usize) -> Result<()> {
        // One run serves both tests.
        let mut runs = HashMap::new();
        for (test, tuned) in self.tests.iter_mut().enumerate() {
            tuned.round(|flags| {
                if !runs.contains_key(flags) {
                    runs.insert(flags.to_owned(), self.runtime.time(heat, tokens, flags)?);
                }
                Ok(runs[flags].map(|speeds| speeds[test]))
            })?;
        }
        Ok(())
    }

    pub fn flags(&self) -> String {
        match [Test::Decode, Test::Prompt].map(|test| self[test].flags()) {
            [decode, prompt] if decode == prompt => format!("`{decode}`"),
            [decode, prompt] => format!("`{decode}`; `{prompt}`"),
        }
    }
}

impl Index<Test> for Contestant<'_> {
    type Output = Tuned;

    fn index(&self, test: Test) -> &Tuned {
        &self.tests[test as usize]
    }
}
