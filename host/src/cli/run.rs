//! `forebay run`: one prompt, one answer.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use forebay_driver::engine::{EngineError, Machines};
use forebay_os::signals;

use super::console::{note, print};
use super::json_object::JsonObject;
use super::output::OutputFile;
use super::profile::ProfileReport;
use super::progress::Progress;
use super::prompt::Prompt;
use super::run_flags::RunFlags;
use super::summary::{Summary, finish_name};
use super::{batch, follower, stdin};
use crate::error::Cause;
use crate::scheduler::Request;
use crate::session::context::ContextNeed;
use crate::{Decoder, Error, Finish, Generation, Options, Session};

/// What has been generated so far. Only the scheduler holds the tokens, and nothing the text.
#[derive(Default)]
struct Answer {
    /// Whether stdout needs a line end.
    is_line_open: bool,
    first_token: Option<Instant>,
}

pub(super) fn run(args: &RunFlags) -> Result<(), Error> {
    let sampling = args.answer.sampling()?;
    let machines = Machines::join()?;
    if machines.rank() > 0 {
        let model = args.model.open()?;
        let options = args.speculation.apply(args.model.options())?;
        return follower::run(&model, &options, machines);
    }
    let is_stdin_read = stdin::reader(args.files())?.is_some();
    let (outcome, advice) = match &args.batch.batch {
        Some(path) => (batch::run(args, path, machines), "--batch - reads it"),
        None => (answer_prompt(args, sampling, machines), "--prompt-file - adds it to the prompt"),
    };
    // By now even a slow writer has begun.
    if !is_stdin_read {
        stdin::note_if_unread(advice);
    }
    outcome
}

fn answer_prompt(
    args: &RunFlags,
    sampling: crate::Sampling,
    machines: Machines,
) -> Result<(), Error> {
    let text = args.prompt.text()?;
    let model = args.model.open_for(text.is_some())?;
    let opened = Instant::now();
    let create = |flag, path: &Option<PathBuf>| {
        path.as_ref().map(|path| OutputFile::create(flag, path, &model)).transpose()
    };
    let logits = create("--logits", &args.logits)?;
    let trace = create("--trace", &args.trace)?;
    let Prompt { tokens: prompt, decoder, stop_tokens } =
        args.prompt.encode(text, &model, &args.model.least_options())?;

    let context_need = ContextNeed::new(prompt.len(), args.answer.max_tokens);
    let options = args.model.options_for(prompt.len(), args.answer.max_tokens);
    let options = Options { is_traced: trace.is_some(), context_need, ..options };
    let options = args.speculation.apply(options.vocabulary_only(0))?;
    let options = args.prefix_cache.apply(options);
    // Where signals cannot be caught they still end the run, only without its summary.
    let _ = signals::catch_stop_requests();
    let mut session = Session::start(&model, &options, machines)?;
    super::engine::note_unused_gpu(&session);
    if args.warm_up {
        session.warm_up()?;
    }
    if let Some(trace) = &trace {
        session.engine.start_trace(Box::new(trace.writer()?))?;
    }
    if args.profile {
        session.engine.start_profile();
    }
    let stop_tokens = if args.ignore_eos { Vec::new() } else { stop_tokens };
    let max_tokens = args.answer.max_tokens.unwrap_or(usize::MAX);
    let request =
        Request::new(prompt).sampling(sampling).stop_at(&stop_tokens).max_tokens(max_tokens);
    let mut generation = session.generate_with(request)?;
    let mut answer = Answer::default();
    let outcome = answer.generate(args, &mut generation, decoder.clone(), logits.as_ref());
    if answer.is_line_open {
        print('\n')?;
    }
    // What came before SIGINT or SIGTERM is still reported and kept.
    let stopped = match outcome {
        Err(error) if !matches!(error.cause(), Cause::Engine(EngineError::Stopped(_))) => {
            return Err(error);
        }
        outcome => outcome,
    };

    let finish = generation.finish();
    let slot = generation.slot();
    session.engine.finish_trace()?;
    [logits, trace].into_iter().flatten().try_for_each(OutputFile::commit)?;
    let first_token = answer.first_token.map_or(Duration::ZERO, |at| at - opened);
    let summary = Summary::new(&mut session, &options, first_token);
    if finish == Some(Finish::ContextFull) {
        note(format_args!(
            "the answer stops here: the context of {} tokens is full; --context raises it",
            session.context()
        ));
    }
    note(&summary);
    let profile = args.profile.then(|| ProfileReport::new(&session));
    profile.iter().for_each(note);
    if args.model.json {
        let tokens = session.scheduler.answer(slot);
        let mut report = JsonObject::from(summary.json());
        report.set("finish", finish_name(finish));
        report.set_text("text", decoded(decoder.as_ref(), tokens));
        report.set("prompt_tokens", session.scheduler.prompt(slot));
        report.set("tokens", tokens);
        profile.iter().for_each(|profile| report.set_object("profile", profile.json()));
        report.print()?;
    }
    stopped
}

/// The text of `tokens`, decoded while it is written. It is empty without a decoder.
pub(super) fn decoded(decoder: Option<&Decoder>, tokens: &[u32]) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let Some(mut decoder) = decoder.cloned() else { return Ok(()) };
        tokens.iter().try_for_each(|&token| f.write_str(&decoder.push(token)))?;
        f.write_str(&decoder.finish())
    })
}

impl Answer {
    fn generate(
        &mut self,
        args: &RunFlags,
        generation: &mut Generation<'_>,
        mut decoder: Option<Decoder>,
        logits: Option<&OutputFile>,
    ) -> Result<(), Error> {
        let mut progress = Progress::new();
        let total = generation.prefill_tokens_left();
        while generation.prefill_tokens_left() > 0 {
            progress.prefill(total - generation.prefill_tokens_left(), total);
            generation.prefill_chunk()?;
        }
        drop(progress);

        let mut logits =
            logits.map(|file| file.writer().map(|writer| (file, writer))).transpose()?;
        while let Some(token) = generation.next().transpose()? {
            let is_first = self.first_token.is_none();
            self.first_token.get_or_insert_with(Instant::now);
            if let Some((file, writer)) = &mut logits {
                let row = generation
                    .logits()
                    .iter()
                    .try_for_each(|logit| writer.write_all(&logit.to_le_bytes()));
                row.and_then(|()| writer.flush()).map_err(Error::file("write", file.path()))?;
            }
            if args.model.json {
                continue;
            }
            self.is_line_open |= is_first;
            match &mut decoder {
                Some(decoder) => self.print(&decoder.push(token))?,
                None => print(format_args!("{}{token}", if is_first { "" } else { "," }))?,
            }
        }
        decoder.map_or(Ok(()), |mut decoder| self.print(&decoder.finish()))
    }

    fn print(&mut self, text: &str) -> Result<(), Error> {
        if let Some(last) = text.chars().next_back() {
            self.is_line_open = last != '\n';
        }
        print(text)
    }
}
