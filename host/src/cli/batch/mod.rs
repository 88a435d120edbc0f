//! `forebay run --batch`: offline inference over a file of prompts, with continuous batching. An
//! interrupted batch resumes from its results.

mod input;
mod key;
mod results;

use std::path::Path;
use std::time::{Duration, Instant};

use forebay_driver::engine::Machines;
use forebay_os::signals;
use serde_json::json;

use self::input::{Batch, Entry};
use self::results::{ResultLine, Results};
use super::console::{note, print_json};
use super::progress::Progress;
use super::run_flags::RunFlags;
use super::summary::{Summary, finish_name};
use crate::scheduler::SequenceSlot;
use crate::session::preference;
use crate::{Error, Options, Session};

const DEFAULT_PARALLEL: u32 = 8;

pub(super) fn run(args: &RunFlags, path: &Path, machines: Machines) -> Result<(), Error> {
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
    // The results' keys cover the graph, and so its routing.
    let caps = Options { machines: machines.count() as u32, ..args.model.options() };
    let model = preference::apply(&args.model.open()?, &caps)?;
    let Batch { mut entries, longest_line_bytes } = input::encode(path, lines, args, &model)?;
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
        let options =
            args.speculation.apply(options(args, &entries).vocabulary_only(longest_line_bytes))?;
        let _ = signals::catch_stop_requests();
        let mut session = Session::start(&model, &options, machines)?;
        for entry in &entries {
            entry
                .request
                .check(session.scheduler.limits())
                .map_err(|error| input::line_error(path, entry.line, error))?;
        }
        if args.warm_up {
            super::engine::note_unused_gpu(&session);
            session.warm_up()?;
        }
        let answered = entries.len();
        let started = Instant::now();
        let Generated { tokens, first_token } = answer_all(&mut session, entries, &mut results)
            .inspect_err(|_| results.note_how_to_resume())?;

        let speed = tokens as f64 / started.elapsed().as_secs_f64();
        let summary = Summary::new(&mut session, &options, first_token);
        note(format_args!(
            "{summary}\n  batch   {answered} answers of {tokens} tokens in all, at {speed:.1} tokens/s, in {}",
            output.display()
        ));
        let mut whole = summary.json();
        let totals =
            json!({"answered": answered, "generated_tokens": tokens, "tokens_per_second": speed});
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
fn options(args: &RunFlags, entries: &[Entry]) -> Options {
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
        caches_prefixes: true,
        ..args.model.options_for(prompts.iter().rev().take(sequences).sum(), None)
    }
}

/// The totals of a batch.
struct Generated {
    tokens: usize,
    first_token: Duration,
}

/// An entry that the scheduler has admitted, with its answer so far.
struct Active {
    slot: SequenceSlot,
    entry: Entry,
    tokens: Vec<u32>,
}

fn answer_all(
    session: &mut Session,
    entries: Vec<Entry>,
    results: &mut Results,
) -> Result<Generated, Error> {
    let Session { engine, scheduler, .. } = session;
    let total = entries.len();
    let mut waiting = entries.into_iter();
    let mut running = Vec::<Active>::new();
    let mut progress = Progress::new();
    let mut generated = 0;
    let mut first_token = None;
    let started = Instant::now();
    while waiting.len() + running.len() > 0 {
        progress.batch(total - waiting.len() - running.len(), total);
        while scheduler.has_room()
            && let Some(entry) = waiting.next()
        {
            let slot = scheduler.admit(engine, entry.request.clone())?;
            running.push(Active { slot, entry, tokens: Vec::new() });
        }
        scheduler.step(engine)?;
        for Active { slot, tokens, .. } in &mut running {
            while let Some(token) = scheduler.next_token(engine, *slot)? {
                first_token.get_or_insert_with(|| started.elapsed());
                tokens.push(token);
            }
        }
        let finished: Vec<_> =
            running.extract_if(.., |active| scheduler.finish(active.slot).is_some()).collect();
        for Active { slot, entry, tokens } in finished {
            let text = entry.decoder.map(|mut decoder| {
                tokens.iter().map(|&token| decoder.push(token)).collect::<String>()
                    + &decoder.finish()
            });
            generated += tokens.len();
            results.add(&ResultLine {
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
    Ok(Generated { tokens: generated, first_token: first_token.unwrap_or_default() })
}
