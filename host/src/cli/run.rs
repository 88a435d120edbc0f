//! `forebay run`: one prompt, one answer.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use forebay_driver::engine::{EngineError, Machines};
use forebay_os::signals;
use serde_json::json;

use super::console::{note, print, print_json};
use super::output::OutputFile;
use super::profile::ProfileReport;
use super::progress::Progress;
use super::prompt::Prompt;
use super::run_flags::RunFlags;
use super::summary::{Summary, finish_name};
use super::{batch, follower};
use crate::error::Cause;
use crate::scheduler::Request;
use crate::{Decoder, Error, Finish, Generation, Session};

/// What has been generated so far.
#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    text: String,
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
    if let Some(path) = &args.batch.batch {
        return batch::run(args, path, machines);
    }
    let text = args.prompt.text()?;
    let model = args.model.open_for(text.is_some())?;
    let opened = Instant::now();
    let create = |flag, path: &Option<PathBuf>| {
        path.as_ref().map(|path| OutputFile::create(flag, path, &model)).transpose()
    };
    let logits = create("--logits", &args.logits)?;
    let trace = create("--trace", &args.trace)?;
    let Prompt { tokens: prompt, decoder, stop_tokens, text_bytes } =
        args.prompt.encode(text, &model)?;

    let options = args.model.options_for(prompt.len(), args.answer.max_tokens);
    let options = args.speculation.apply(options.vocabulary_only(text_bytes))?;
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
    let request = Request { prompt: prompt.clone(), sampling, stop_tokens, max_tokens };
    let mut generation = session.submit(request)?;
    let mut answer = Answer::default();
    let outcome = answer.generate(args, &mut generation, decoder, logits.as_ref());
    if !args.model.json && !answer.tokens.is_empty() && !answer.text.ends_with('\n') {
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
        let mut report = summary.json();
        report["finish"] = json!(finish_name(finish));
        report["text"] = json!(answer.text);
        report["prompt_tokens"] = json!(prompt);
        report["tokens"] = json!(answer.tokens);
        profile.iter().for_each(|profile| report["profile"] = profile.json());
        print_json(&report)?;
    }
    stopped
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
            self.first_token.get_or_insert_with(Instant::now);
            if let Some((file, writer)) = &mut logits {
                let row = generation
                    .logits()
                    .iter()
                    .try_for_each(|logit| writer.write_all(&logit.to_le_bytes()));
                row.and_then(|()| writer.flush()).map_err(Error::file("write", file.path()))?;
            }
            self.tokens.push(token);
            match &mut decoder {
                Some(decoder) => self.add_text(&decoder.push(token), args)?,
                None if args.model.json => {}
                None => {
                    print(format_args!("{}{token}", if self.tokens.len() > 1 { "," } else { "" }))?
                }
            }
        }
        decoder.map_or(Ok(()), |mut decoder| self.add_text(&decoder.finish(), args))
    }

    fn add_text(&mut self, text: &str, args: &RunFlags) -> Result<(), Error> {
        self.text.push_str(text);
        if args.model.json { Ok(()) } else { print(text) }
    }
}
