//! `forebay run`: one prompt, one answer.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use forebay_driver::engine::{EngineError, Machines};
use forebay_os::signals;

use super::answer_text::{AnswerText, Reasoning};
use super::console::{note, print, set_quiet, tell};
use super::json_object::JsonObject;
use super::output::OutputFile;
use super::profile::ProfileReport;
use super::progress::Progress;
use super::prompt::{Prepared, Prompt};
use super::run_flags::RunFlags;
use super::sampling_flags::SamplingSource;
use super::summary::Summary;
use super::{batch, follower, stdin};
use crate::chat::ReplyDelta;
use crate::error::Cause;
use crate::session::context::ContextNeed;
use crate::{Error, Finish, Generation, ModelLimits, Options, Sampling, Session};

/// What has been generated so far. Only the scheduler holds the tokens, and nothing the text.
struct Answer {
    text: AnswerText,
    /// Stdout is kept for a report.
    is_json: bool,
    reasoning: Reasoning,
    /// Whether stdout needs a line end.
    is_line_open: bool,
    first_token: Option<Instant>,
}

pub(super) fn run(args: &RunFlags) -> Result<(), Error> {
    set_quiet(args.quiet);
    args.answer.sampling.check()?;
    let is_stdin_read = stdin::reader(args.files())?.is_some();
    let machines = Machines::join()?;
    if machines.rank() > 0 {
        let model = args.model.open()?;
        let options = args.speculation.apply(args.model.options())?;
        return follower::run(&model, &options, machines);
    }
    let advice = match &args.batch.batch {
        Some(path) => batch::run(args, path, machines).map(|()| "--batch - reads it"),
        None => answer_prompt(args, machines).map(|()| "--prompt-file - adds it to the prompt"),
    }?;
    // By now even a slow writer has begun.
    if !is_stdin_read {
        stdin::note_if_unread(advice);
    }
    Ok(())
}

fn answer_prompt(args: &RunFlags, machines: Machines) -> Result<(), Error> {
    let prompt = Prompt::read(args)?;
    let model = args.model.open_for(prompt.needs_tokenizer())?;
    let opened = Instant::now();
    let create = |flag, path: &Option<PathBuf>| {
        path.as_ref().map(|path| OutputFile::create(flag, path, &model)).transpose()
    };
    let logits = create("--logits", &args.logits)?;
    let trace = create("--trace", &args.trace)?;
    let sampling =
        args.answer.sampling.resolve(&model, Sampling::default(), SamplingSource::Builtin)?;
    let Prepared { request, text, reserved_bytes } = prompt.prepare(&model)?;
    let max_tokens = args.answer.max_tokens;
    let request = request.sampling(sampling).max_tokens(max_tokens.unwrap_or(usize::MAX));
    let request = if logits.is_some() { request.all_logits() } else { request };
    let context = model.description().max_positions;
    request.check(ModelLimits { context, vocabulary: model.vocabulary_size() })?;

    let prompt_tokens = request.prompt().len();
    let tokens = prompt_tokens + args.model.longest_answer(&model, max_tokens);
    let options = Options {
        is_traced: trace.is_some(),
        context_need: ContextNeed::new(prompt_tokens, max_tokens),
        reserved_bytes: reserved_bytes + sampling.heap_bytes(tokens),
        ..args.model.options_for(prompt_tokens, max_tokens)
    };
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
    let mut generation = session.generate_with(request)?;
    let mut answer = Answer::new(text.clone(), args.model.json);
    let outcome = answer.generate(&mut generation, logits.as_ref());
    answer.end_lines()?;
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
    if finish == Some(Finish::ContextFull) && !answer.text.is_stopped() {
        tell(format_args!(
            "the answer stops here: the context of {} tokens is full; --context raises it",
            session.context()
        ));
    }
    note(&summary);
    let profile = args.profile.then(|| ProfileReport::new(&session));
    profile.iter().for_each(tell);
    if args.model.json {
        let tokens = session.scheduler.answer(slot);
        let mut report = JsonObject::from(summary.json());
        report.set("finish", answer.text.finish_name(finish));
        report.set_text("text", text.content(tokens));
        report.set("prompt_tokens", session.scheduler.prompt(slot));
        report.set("tokens", tokens);
        profile.iter().for_each(|profile| report.set_object("profile", profile.json()));
        report.print()?;
    }
    stopped
}

impl Answer {
    fn new(text: AnswerText, is_json: bool) -> Self {
        Self { text, is_json, reasoning: Reasoning::new(), is_line_open: false, first_token: None }
    }

    fn generate(
        &mut self,
        generation: &mut Generation<'_>,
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
        while !self.text.is_stopped()
            && let Some(token) = generation.next().transpose()?
        {
            let separator = if self.first_token.is_some() { "," } else { "" };
            self.first_token.get_or_insert_with(Instant::now);
            if let Some((file, writer)) = &mut logits {
                let row = generation
                    .logits()
                    .iter()
                    .try_for_each(|logit| writer.write_all(&logit.to_le_bytes()));
                row.and_then(|()| writer.flush()).map_err(Error::file("write", file.path()))?;
            }
            self.is_line_open |= separator.is_empty() && !self.is_json;
            let deltas = match self.text {
                AnswerText::None => vec![ReplyDelta::Content(format!("{separator}{token}"))],
                _ => self.text.push(token),
            };
            self.show(deltas)?;
        }
        let deltas = self.text.finish();
        self.show(deltas)
    }

    fn show(&mut self, deltas: Vec<ReplyDelta>) -> Result<(), Error> {
        for delta in deltas {
            match delta {
                ReplyDelta::Reasoning(text) => self.reasoning.show(&text),
                ReplyDelta::Content(text) if !self.is_json && !text.is_empty() => {
                    self.reasoning.end();
                    self.is_line_open = !text.ends_with('\n');
                    print(text)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn end_lines(&mut self) -> Result<(), Error> {
        self.reasoning.end();
        if self.is_line_open { print('\n') } else { Ok(()) }
    }
}
