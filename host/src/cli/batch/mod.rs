//! `forebay run --batch`: many prompts that share each pass, joining and leaving as they finish.

mod input;
mod key;
mod results;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forebay_driver::engine::Machines;
use forebay_os::signals;
use serde_json::json;

use self::input::{Batch, Entry};
use self::results::{Outcome, Results};
use super::progress::Progress;
use super::summary::Summary;
use super::{finish_name, note, print_json, run};
use crate::scheduler::SequenceSlot;
use crate::{Error, Options, Session};

const DEFAULT_PARALLEL: u32 = 8;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Batch")]
pub(super) struct BatchFlags {
    /// Answer every line of a JSON Lines file, such as {"id": "a", "prompt": "Hi"}; - is stdin
    #[arg(long, value_name = "FILE.jsonl", group = "source", conflicts_with_all = ["logits", "trace"])]
    pub batch: Option<PathBuf>,
    /// Where the results go, and what a later run goes on from; - is stdout [default: FILE.results.jsonl]
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file", "tokens"])]
    output: Option<PathBuf>,
    /// The prompts that share each pass [default: 8]
    #[arg(long, value_name = "N", conflicts_with_all = ["prompt", "prompt_file", "tokens"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    parallel: Option<u32>,
}

pub(super) fn run(args: &run::Args, path: &Path, machines: Machines) -> Result<(), Error> {
    let output = match &args.batch.output {
        Some(output) => output.clone(),
        None if path.is_file() || (path != "-" && !path.exists()) => {
            path.with_extension("results.jsonl")
        }
        None => "-".into(),
    };
    if output == Path::new("-") && args.model.json {
        return Err(Error::usage(
            "--json leaves no room for the results on stdout\ngive --output FILE",
        ));
    }
    let lines = input::read(path)?;
    let model = args.model.open()?;
    let Batch { mut entries, share } = input::encode(path, lines, args, &model)?;
    let total = entries.len();
    let mut results = Results::open(&output, &mut entries)?;
    let mut report = json!({"output": output.to_string_lossy(), "prompts": total, "answered": 0, "skipped": total - entries.len()});
    if entries.len() < total {
        note(format_args!(
            "{} has {} of {total} results already",
            output.display(),
            total - entries.len()
        ));
    }

    if !entries.is_empty() {
        let options = args.speculation.apply(Options { text: share, ..options(args, &entries) })?;
        let _ = signals::catch_stop_requests();
        let mut session = Session::start(&model, &options, machines)?;
        for entry in &entries {
            entry
                .request
                .check(session.scheduler.limits())
                .map_err(|error| input::line_error(path, entry.line, error))?;
        }
        if args.warm_up {
            session.warm_up()?;
        }
        let (answered, started) = (entries.len(), Instant::now());
        let (tokens, first) =
            answer_all(&mut session, entries, &mut results).inspect_err(|_| results.advise())?;

        let (seconds, timing) = (started.elapsed().as_secs_f64(), session.scheduler.timing);
        let speed = tokens as f64 / seconds;
        let summary = Summary::new(&mut session, timing, first);
        note(format_args!(
            "{summary}\n  batch   {answered} answers of {tokens} tokens in all, at {speed:.1} tokens/s, in {}",
            output.display()
        ));
        let (mut whole, totals) = (
            summary.json(),
            json!({"answered": answered, "generated_tokens": tokens, "tokens_per_second": speed}),
        );
        for (key, value) in
            [&report, &totals].into_iter().filter_map(|part| part.as_object()).flatten()
        {
            whole[key] = value.clone();
        }
        report = whole;
    }
    if args.model.json { print_json(&report) } else { Ok(()) }
}

/// With memory for these entries, and no more.
fn options(args: &run::Args, entries: &[Entry]) -> Options {
    let sequences = (args.batch.parallel.unwrap_or(DEFAULT_PARALLEL) as usize).min(entries.len());
    let mut prompts: Vec<_> = entries.iter().map(|entry| entry.request.prompt.len()).collect();
    prompts.sort_unstable();
    let longest = entries
        .iter()
        .map(|entry| entry.request.prompt.len().saturating_add(entry.request.max_tokens));
    Options {
        sequences: sequences as u32,
        longest_sequence: longest.max().and_then(|tokens| tokens.try_into().ok()),
        reserved_bytes: entries.iter().map(Entry::bytes).sum(),
        reuses_prompts: true,
        ..args.model.options_for(prompts.iter().rev().take(sequences).sum(), None)
    }
}

/// Returns the number of tokens, and the time to the first.
fn answer_all(
    session: &mut Session,
    entries: Vec<Entry>,
    results: &mut Results,
) -> Result<(usize, Duration), Error> {
    let Session { engine, scheduler, .. } = session;
    let (total, mut waiting, mut progress) = (entries.len(), entries.into_iter(), Progress::new());
    let (mut running, mut generated) = (Vec::<(SequenceSlot, Entry, Vec<u32>)>::new(), 0);
    let (started, mut first) = (Instant::now(), None);
    while waiting.len() + running.len() > 0 {
        progress.batch(total - waiting.len() - running.len(), total);
        while scheduler.has_room()
            && let Some(entry) = waiting.next()
        {
            running.push((scheduler.admit(engine, entry.request.clone())?, entry, Vec::new()));
        }
        scheduler.step(engine)?;
        for (slot, _, tokens) in &mut running {
            while let Some(token) = scheduler.next_token(engine, *slot)? {
                first.get_or_insert_with(|| started.elapsed());
                tokens.push(token);
            }
        }
        let finished: Vec<_> =
            running.extract_if(.., |(slot, ..)| scheduler.finish(*slot).is_some()).collect();
        for (slot, entry, tokens) in finished {
            let text = entry.decoder.map(|mut decoder| {
                tokens.iter().map(|&token| decoder.push(token)).collect::<String>()
                    + &decoder.finish()
            });
            generated += tokens.len();
            results.add(&Outcome {
                key: entry.key,
                id: entry.id,
                text: text.unwrap_or_default(),
                finish: finish_name(scheduler.finish(slot)),
                prompt_tokens: entry.request.prompt,
                tokens,
            })?;
            scheduler.release(slot);
        }
    }
    Ok((generated, first.unwrap_or_default()))
}
