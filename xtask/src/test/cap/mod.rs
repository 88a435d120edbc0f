//! Holds `--memory` against hostile text: each command runs at the smallest budget that it names,
//! in a memory cgroup of that size, and must answer or refuse without being killed.

mod serve;
mod texts;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use self::texts::Kind;
use crate::bench::stand_ins;
use crate::cgroup::{Cgroup, Cgroups};
use crate::host::HostFlag;
use crate::process::{self, Finished};
use crate::stages::{Job, Stages};
use crate::workspace;

const MIB: u64 = 1 << 20;
/// Every command must answer a text of this size.
const SHORT_BYTES: usize = 1000;
/// Just under the limit of a prompt file.
const MAX_BYTES: usize = 16_000_000;
/// A pre-tokenizer that splits digits, one after a normalizer, and none at all.
const TOKENIZERS: [&str; 3] = ["smollm", "qwen2", "sentencepiece"];

#[derive(Clone, Copy, Debug)]
enum Verb {
    Run,
    Batch,
    Chat,
    Perplexity,
}

/// A model and the program that runs it.
struct Subject<'a> {
    host: &'a HostFlag,
    cgroups: &'a Cgroups,
    /// The texts take turns among these.
    models: Vec<PathBuf>,
    context: usize,
    seed: u64,
}

/// On `model`, or on tiny ones whose context takes long texts.
pub fn test(stages: &mut Stages, host: &HostFlag, model: Option<&str>, seed: u64) -> Result<()> {
    let cgroups = match Cgroups::open().and_then(Cgroups::proven) {
        Ok(cgroups) => cgroups,
        Err(error) => {
            stages.skip("the cap, in a memory cgroup", &format!("{error:#}"));
            return Ok(());
        }
    };
    let host = &HostFlag { forebay: Some(host.program()?) };
    let folder = TempDir::new_in(workspace::target())?;
    let (models, context) = match model {
        Some(model) => (vec![model.into()], 2048),
        None => (tiny_models(&folder)?, 32_768),
    };
    let subject = &Subject { host, cgroups: &cgroups, models, context, seed };
    let of_verb = |verb: Verb| -> Job {
        let name = format!("the cap holds for {verb:?}").to_lowercase();
        Box::new(move |stages| _ = stages.run(&name, || subject.holds_for(verb)))
    };
    let of_serve: Job =
        Box::new(|stages| _ = stages.run("the cap holds for serve", || serve::holds(subject)));
    let verbs = [Verb::Run, Verb::Batch, Verb::Chat, Verb::Perplexity];
    stages.in_parallel([of_serve].into_iter().chain(verbs.map(of_verb)).collect());
    Ok(())
}

fn tiny_models(parent: &TempDir) -> Result<Vec<PathBuf>> {
    // The sliding window keeps a long prompt quick.
    let config = json!({
        "model_type": "mistral", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 576,
        "max_position_embeddings": 32_768, "sliding_window": 32, "tie_word_embeddings": false,
    });
    let write = |tokenizer: &&str| {
        let folder = parent.path().join(tokenizer);
        stand_ins::write_shards(&folder, &config, 1, |_| true)?;
        let fixture = workspace::root().join("host/tests/fixtures/text").join(tokenizer);
        for file in ["tokenizer.json", "tokenizer_config.json"] {
            fs::copy(fixture.join(file), folder.join(file))?;
        }
        Ok(folder)
    };
    TOKENIZERS.iter().map(write).collect()
}

impl Subject<'_> {
    fn holds_for(&self, verb: Verb) -> Result<()> {
        let mut rng = Rng::with_seed(self.seed + verb as u64);
        // A chat's smallest plan prefills one token at a time.
        let longest = if matches!(verb, Verb::Chat) { self.context / 8 } else { self.context };
        let mut answered = 0;
        let mut runs = 0;
        for (number, kind) in Kind::ALL.into_iter().enumerate() {
            let model = number + verb as usize;
            let sizes = [
                SHORT_BYTES,
                rng.usize(longest / 4..longest),
                rng.usize(self.context..32 * self.context),
                MAX_BYTES,
            ];
            let mut mib = None;
            for bytes in sizes {
                let input = verb.input(&kind.text(bytes, &mut rng))?;
                let mut run = || {
                    let finished = self.at_smallest_budget(verb, model, &input, &mut mib)?;
                    is_answer(&finished, bytes > SHORT_BYTES)
                };
                answered +=
                    usize::from(run().with_context(|| format!("{bytes} bytes of {kind:?}"))?);
                runs += 1;
            }
        }
        eprintln!("{verb:?}: {answered} of {runs} texts answered, the rest refused");
        ensure!(answered > Kind::ALL.len(), "only the shortest texts were answered");
        Ok(())
    }

    /// Starts from the budget that the shortest text needs, which `mib` remembers. A longer text
    /// may ask once for a larger one.
    fn at_smallest_budget(
        &self,
        verb: Verb,
        model: usize,
        input: &NamedTempFile,
        mib: &mut Option<u64>,
    ) -> Result<Finished> {
        let command = |mib| verb.command(self, model, input, mib);
        let mib = match *mib {
            Some(mib) => mib,
            None => *mib.insert(process::run(&mut command(1))?.named_budget_mib()?),
        };
        let run = |mib| {
            let cgroup = self.cgroups.limited_to(mib * MIB)?;
            let finished = process::run(&mut cgroup.enclose(&command(mib)))?;
            ensure_nothing_killed(&cgroup, mib).map(|()| finished)
        };
        let finished = run(mib)?;
        match finished.named_budget_mib() {
            Ok(larger) if larger > mib => run(larger),
            Ok(named) => bail!("{mib} MiB was refused, with the advice to take {named}"),
            Err(_) => Ok(finished),
        }
    }

    fn command(&self, verb: &str, model: usize, mib: u64) -> Command {
        let mut command = self.host.verb(verb);
        command.arg(&self.models[model % self.models.len()]);
        command.args([format!("--memory={mib}MiB"), "--cores=1".into()]);
        command
    }
}

/// Fails unless the command has answered, or has refused a text for its size where it `may_refuse`.
fn is_answer(finished: &Finished, may_refuse: bool) -> Result<bool> {
    let Finished { status, stderr, .. } = finished;
    // A chat goes on after a refusal, and ends with 0.
    if !stderr.contains("error: ") {
        return finished.check().map(|_| true);
    }
    let mut errors = stderr.split("error: ").skip(1);
    let is_about_size =
        |error: &str| ["context", "--memory", "longer than"].iter().any(|it| error.contains(it));
    let is_refusal = matches!(status.code(), Some(0..=2))
        && errors.all(is_about_size)
        && !stderr.contains("panicked");
    ensure!(is_refusal && may_refuse, "it ended with {status}:\n{stderr}");
    Ok(false)
}

fn ensure_nothing_killed(cgroup: &Cgroup<'_>, mib: u64) -> Result<()> {
    ensure!(!cgroup.has_killed()?, "the kernel killed a process in {mib} MiB");
    Ok(())
}

impl Verb {
    fn input(self, text: &str) -> Result<NamedTempFile> {
        let file = NamedTempFile::new_in(workspace::target())?;
        let lines = match self {
            // None of the texts has a quote or a backslash.
            Self::Batch => format!("{{\"prompt\": \"{}\"}}\n", text.replace('\t', "\\t")),
            _ => format!("{text}\n"),
        };
        fs::write(&file, lines)?;
        Ok(file)
    }

    fn command(self, subject: &Subject, model: usize, input: &NamedTempFile, mib: u64) -> Command {
        let (verb, flags): (_, &[_]) = match self {
            Self::Run => ("run", &["-n=2", "--json", "--prompt-file"]),
            Self::Batch => ("run", &["-n=2", "--output=-", "--batch"]),
            Self::Chat => ("chat", &["-n=2"]),
            Self::Perplexity => ("perplexity", &["--window=16", "--windows=2"]),
        };
        let mut command = subject.command(verb, model, mib);
        if !matches!(self, Self::Perplexity) {
            command.arg(format!("--context={}", subject.context));
        }
        command.args(flags);
        if !matches!(self, Self::Chat) {
            command.arg(input.path());
            return command;
        }
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"exec "$@" < "$0""#]).arg(input.path());
        shell.arg(command.get_program()).args(command.get_args());
        shell
    }
}
