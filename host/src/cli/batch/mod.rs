//! `forebay run --batch`: offline inference over a file of prompts, with continuous batching. An
//! interrupted batch resumes from its results.
//!
//! Its memory does not grow with its length: only the requests that run are held, and the rest wait
//! in a [`queue`] on a disk.

mod fields;
mod input;
mod key;
mod queue;
mod requests;
mod results;
mod sort;
mod spool;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use forebay_driver::engine::Machines;
use forebay_os::signals;
use serde_json::json;

use self::input::{Lines, line_error};
use self::queue::{Entry, Queue};
use self::requests::Requests;
use self::results::{ResultLine, Results};
use self::spool::SpoolSpace;
use super::answer_text::AnswerText;
use super::console::{note, note_error};
use super::json_object::JsonObject;
use super::progress::Progress;
use super::run_flags::RunFlags;
use super::summary::Summary;
use crate::scheduler::{Scheduler, SequenceSlot};
use crate::session::context::ContextNeed;
use crate::session::preference;
use crate::{Error, Finish, Options, Session};

const DEFAULT_PARALLEL: u32 = 8;
/// A running request's own fields, and the heap's overhead for its lists.
const ENTRY_BYTES: u64 = 512;

struct Batch<'a> {
    path: &'a Path,
    queue: Queue<'a>,
    requests: Requests<'a>,
}

/// What became of a batch's requests.
#[derive(Default)]
struct Totals {
    answered: usize,
    failed: usize,
    tokens: usize,
    first_token: Option<Duration>,
    /// By decode steps.
    streamed_bytes: u64,
}

/// An entry that the scheduler has admitted, and whose tokens it holds.
struct Active {
    slot: SequenceSlot,
    line: usize,
    id: String,
    key: String,
    /// As it was before the first token.
    fresh_text: AnswerText,
    /// Watches for a stop string.
    text: AnswerText,
}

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
    let caps = Options { machines: machines.count() as u32, ..args.model.options() };
    let space = SpoolSpace::new(&caps, &output);
    let lines = Lines::read(path, &space, args)?;
    // The results' keys cover the graph, and so its routing.
    let model = preference::apply(&args.model.open()?, &caps)?;
    let (mut queue, requests) = lines.encode(args, &model)?;
    let mut results = Results::open(&output, &mut queue)?;
    let total = queue.total;
    let skipped = total - queue.len;
    if skipped > 0 {
        note(format_args!("{} has {skipped} of {total} results already", output.display()));
    }

    let batch = Batch { path, queue, requests };
    let mut report = JsonObject::default();
    let mut totals = Totals::default();
    if skipped < total {
        let options = args.prefix_cache.apply(args.speculation.apply(batch.options(args)?)?);
        let _ = signals::catch_stop_requests();
        let mut session = Session::start(&model, &options, machines)?;
        batch.check(&session.scheduler)?;
        if args.warm_up {
            super::engine::note_unused_gpu(&session);
            session.warm_up()?;
        }
        let started = Instant::now();
        let answered = batch.answer_all(&mut session, &mut results);
        totals = answered.inspect_err(|_| results.note_how_to_resume())?;

        let Totals { answered, tokens, first_token, .. } = totals;
        let speed = tokens as f64 / started.elapsed().as_secs_f64();
        let mut summary = Summary::new(&mut session, &options, first_token.unwrap_or_default());
        summary.set_decode_reads(totals.streamed_bytes);
        note(format_args!(
            "{summary}\n  batch   {answered} answers of {tokens} tokens in all, at {speed:.1} tokens/s, in {}",
            output.display()
        ));
        report.extend(summary.json());
        report.extend(json!({"generated_tokens": tokens, "tokens_per_second": speed}));
    }
    let Totals { answered, failed, .. } = totals;
    if args.model.json {
        report.set("output", output.to_string_lossy());
        report.extend(
            json!({"prompts": total, "answered": answered, "skipped": skipped, "failed": failed}),
        );
        report.print()?;
    }
    if failed > 0 {
        return Err(Error::file("finish", path)(io::Error::other(format!(
            "{failed} of its {total} prompts failed, and the others have their results\nthe errors above name the lines"
        ))));
    }
    Ok(())
}

impl Batch<'_> {
    fn waiting(&self) -> Result<impl Iterator<Item = Result<Entry, Error>>, Error> {
        let unreadable = |error| Error::file("use", self.path)(error);
        Ok(self.queue.waiting().map_err(unreadable)?.map(move |entry| entry.map_err(unreadable)))
    }

    /// With memory for the longest entries to run together, and no more.
    fn options(&self, args: &RunFlags) -> Result<Options, Error> {
        let parallel = args.batch.parallel.unwrap_or(DEFAULT_PARALLEL);
        let sequences = self.queue.len.min(parallel as usize);
        let mut longest_prompts = BinaryHeap::new();
        let mut longest_sequence = 0;
        let mut context_need = ContextNeed::default();
        let mut longest_id = 0;
        for entry in self.waiting()? {
            let Entry { id, prompt, overrides, .. } = entry?;
            let tokens = prompt.len();
            longest_prompts.push(Reverse(tokens));
            if longest_prompts.len() > sequences {
                longest_prompts.pop();
            }
            let max_tokens = self.requests.max_tokens(overrides);
            longest_sequence =
                tokens.saturating_add(max_tokens.unwrap_or(usize::MAX)).max(longest_sequence);
            context_need = context_need.with(ContextNeed::new(tokens, max_tokens));
            longest_id = id.len().max(longest_id);
        }
        let prompt_tokens: usize = longest_prompts.iter().map(|tokens| tokens.0).sum();
        let running_bytes =
            sequences as u64 * (ENTRY_BYTES + longest_id as u64) + 4 * prompt_tokens as u64;
        Ok(Options {
            sequences: sequences as u32,
            longest_sequence: longest_sequence.try_into().ok(),
            context_need,
            reserved_bytes: running_bytes
                + self.queue.buffered_bytes()
                + self.requests.reserved_bytes(sequences),
            vocabulary_only: (!self.requests.has_tokenizer()).then_some(0),
            caches_prefixes: true,
            ..args.model.options_for(prompt_tokens, None)
        })
    }

    /// Refuses the first line that does not suit the plan.
    fn check(&self, scheduler: &Scheduler) -> Result<(), Error> {
        self.waiting()?.try_for_each(|entry| {
            let Entry { line, prompt, overrides, .. } = entry?;
            let checked = self.requests.request(prompt, overrides).check(scheduler.limits());
            checked.map_err(|error| line_error(self.path, line, error))
        })
    }

    /// A request that fails alone is named, gets no result, and does not stop the others.
    fn answer_all(&self, session: &mut Session, results: &mut Results) -> Result<Totals, Error> {
        let Session { engine, scheduler, .. } = session;
        let mut waiting = self.waiting()?;
        let mut running = Vec::<Active>::new();
        let mut progress = Progress::new();
        let mut totals = Totals::default();
        let started = Instant::now();
        while totals.answered + totals.failed < self.queue.len {
            progress.batch(totals.answered + totals.failed, self.queue.len);
            while scheduler.has_room()
                && let Some(entry) = waiting.next()
            {
                let mut entry = entry?;
                let admitted = self
                    .requests
                    .start(&mut entry)
                    .and_then(|(request, text)| Ok((scheduler.admit(engine, request)?, text)));
                let Entry { line, id, key, .. } = entry;
                match admitted {
                    Ok((slot, text)) => {
                        running.push(Active {
                            slot,
                            line,
                            id,
                            key,
                            fresh_text: text.clone(),
                            text,
                        });
                    }
                    Err(error) => {
                        note_error(line_error(self.path, line, error));
                        totals.failed += 1;
                    }
                }
            }
            let decode_steps = scheduler.timing.decode_steps;
            let streamed_bytes = engine.totals().disk.streamed_bytes;
            scheduler.step(engine)?;
            if scheduler.timing.decode_steps > decode_steps {
                totals.streamed_bytes += engine.totals().disk.streamed_bytes - streamed_bytes;
            }
            for Active { slot, line, text, .. } in &mut running {
                while !text.is_stopped()
                    && let Some(token) = scheduler.next_token(engine, *slot).transpose()
                {
                    match token {
                        Ok(token) => {
                            totals.first_token.get_or_insert_with(|| started.elapsed());
                            text.push(token);
                        }
                        Err(error) => note_error(line_error(self.path, *line, error)),
                    }
                }
            }
            let has_ended =
                |it: &mut Active| it.text.is_stopped() || scheduler.finish(it.slot).is_some();
            let ended: Vec<_> = running.extract_if(.., has_ended).collect();
            for active in ended {
                if scheduler.finish(active.slot) == Some(Finish::Failed) {
                    totals.failed += 1;
                } else {
                    self.write_result(&active, scheduler, results)?;
                    totals.answered += 1;
                    totals.tokens += scheduler.answer(active.slot).len();
                }
                scheduler.release(active.slot);
            }
        }
        Ok(totals)
    }

    fn write_result(
        &self,
        Active { slot, id, key, fresh_text, text, .. }: &Active,
        scheduler: &Scheduler,
        results: &mut Results,
    ) -> Result<(), Error> {
        let tokens = scheduler.answer(*slot);
        results.add(&ResultLine {
            key,
            id,
            text: fresh_text.content(tokens),
            finish: text.finish_name(scheduler.finish(*slot)),
            prompt_tokens: scheduler.prompt(*slot),
            tokens,
        })
    }
}
