//! `forebay chat`: a conversation in the terminal. This module starts it and reads its lines.

mod command;
mod history;
mod json_report;
mod keyboard;
pub(super) mod prompt_cache;
mod screen;
mod share;
mod turn;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use forebay_os::signals::Interrupts;
use forebay_shared::size::Size;

use self::command::{Command, GREETING};
use self::json_report::JsonReport;
use self::keyboard::{Input, Keyboard};
use self::prompt_cache::PromptCache;
use self::share::TextShare;
use self::turn::Chat;
use super::answer_flags::TurnFlags;
use super::console::{note, note_error, set_quiet};
use super::constraints::{ConstraintFlags, Constraints};
use super::flags::ModelFlags;
use super::routing::{self, RoutingReport};
use super::sampling_flags::SamplingSource;
use super::stdin;
use super::system_prompt::SystemFlags;
use crate::chat::{ChatCodec, ChatMessage, Conversation, Role};
use crate::session::budget::text_room;
use crate::{Error, ErrorKind, Model, Options, Request, Sampling};

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  forebay chat HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB --prompt-cache talk.cache")]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// Show no progress, notes or reasoning on stderr
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten, next_help_heading = "Conversation")]
    system: SystemFlags,
    /// Keep the conversation and its KV cache in this file, and resume from it
    #[arg(long, value_name = "FILE", help_heading = "Conversation")]
    prompt_cache: Option<PathBuf>,
    #[command(flatten)]
    turn: TurnFlags,
    #[command(flatten)]
    constraints: ConstraintFlags,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    set_quiet(args.quiet);
    args.turn.answer.sampling.check()?;
    if let Some(flag) =
        stdin::reader(args.constraints.files().into_iter().chain([args.system.file()]))?
    {
        return Err(Error::usage(format!(
            "{flag} cannot read stdin, which has the messages\ngive it a file"
        )));
    }
    let memory = args.model.options().memory;
    let system = args.system.read(memory)?;
    let constraints = args.constraints.read(memory)?;
    let model = args.model.open()?;
    let cache =
        args.prompt_cache.as_deref().map(|path| PromptCache::new(path, &model)).transpose()?;
    let (mut chat, cache) = start(args, &model, constraints, cache)?;
    if system.is_some() {
        chat.set_system_prompt(system)?;
    }

    let history = chat.conversation.messages.iter().filter(|message| message.role == Role::User);
    let history = history.map(|message| message.content.as_str());
    let greeting = format!("{}\n{GREETING}", chat.settings());
    let mut keyboard = Keyboard::new(history, &greeting, chat.share.turn_bytes())?;
    while let Some(input) = keyboard.read()? {
        let interrupts = Interrupts::catch();
        let command = match input {
            Input::Message(line) => Command::parse(line),
            Input::TooLong => Err(Error::usage(format!(
                "more than {} of text do not fit in the context\n\
                 shorten the message, or raise --context",
                Size(chat.share.turn_bytes() as u64)
            ))),
        };
        let outcome = match command {
            Ok(Command::Exit) => break,
            Ok(Command::Nothing) => continue,
            command => command.and_then(|command| chat.obey(command, &interrupts)),
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::Usage || error.is_from_processor() => {
                note_error(error);
            }
            outcome => outcome?,
        }
        if let Some(cache) = &cache {
            chat.roll_back_to_next_prompt();
            cache.save(&chat.conversation.messages, &mut chat.session)?;
        }
    }
    let Some(report) = chat.report else { return Ok(()) };
    let routing = RoutingReport::of(&chat.session);
    let routing = routing.as_ref().map(RoutingReport::json).into();
    report.finish(&chat.conversation.messages, &routing, &super::mtp::json(&chat.session.mtp))
}

/// Starts the board, and resumes what `cache` holds.
fn start<'a>(
    args: &'a Args,
    model: &Model,
    constraints: Constraints,
    cache: Option<PromptCache<'a>>,
) -> Result<(Chat<'a>, Option<PromptCache<'a>>), Error> {
    let codec = ChatCodec::new(model.tokenizer()?, &model.description().stop_tokens);
    if !codec.has_chat_template() {
        let advice = "choose an instruct model, or continue a text with `forebay run`";
        return Err(Error::usage(format!("{} has no chat template\n{advice}", model.name())));
    }
    // A script keeps the answers that it has always had.
    let source = match io::stdin().is_terminal() {
        true => SamplingSource::Publisher,
        false => SamplingSource::Builtin,
    };
    let sampling = args.turn.answer.sampling.resolve(model, Sampling::default(), source)?;
    let options = args.turn.options(&args.model)?;
    let share = TextShare::new(model, options.context, codec.template_bytes());
    let matcher_bytes = matcher_bytes(args, &codec, &constraints, share)?;
    let room = text_room(options.memory)?;
    let cache = cache.map(|cache| cache.within(room));
    let saved = cache.as_ref().map(PromptCache::open).transpose()?.flatten();
    if let Some((path, saved)) = args.prompt_cache.as_ref().zip(saved.as_ref())
        && !share.can_resume(saved.messages())
    {
        let cause = "its conversation is too long for this context\nraise --context";
        return Err(Error::file("use", path)(io::Error::other(cause)));
    }

    // The flags, the conversation and the running request each have a copy.
    let constraint_bytes = matcher_bytes + 3 * constraints.held_bytes();
    let reserved_bytes = share.reserved_bytes() + constraint_bytes as u64;
    let mut session = model.load(&Options { reserved_bytes, ..options })?;
    Request::new([0]).logit_bias(constraints.logit_bias.iter().copied()).check(session.limits())?;
    note(format_args!("{}: {}, context {}", model.name(), session.residency(), session.context()));
    super::engine::note_choice(&session);
    routing::note_settings(&session.model);
    super::mtp::note_use(&session.mtp);
    let messages = saved.map(|saved| saved.restore(&mut session)).transpose()?.unwrap_or_default();
    if !messages.is_empty() {
        note(format_args!("resuming after {} messages; /clear starts again", messages.len()));
    }
    let mut conversation = Conversation::new(messages);
    conversation.thinking = args.turn.answer.thinking();
    conversation.format = constraints.grammar();
    let chat = Chat {
        args,
        sampling,
        max_tokens: args.turn.answer.max_tokens,
        constraints,
        matcher_bytes,
        share,
        codec,
        session,
        conversation,
        retries: 0,
        report: args.model.json.then(JsonReport::new),
    };
    Ok((chat, cache))
}

/// The memory for a schema or a grammar, however `/set` changes the thinking or the answer's length.
fn matcher_bytes(
    args: &Args,
    codec: &ChatCodec,
    constraints: &Constraints,
    share: TextShare,
) -> Result<usize, Error> {
    let Some(format) = constraints.grammar() else { return Ok(0) };
    let mut conversation = Conversation::new(vec![ChatMessage::user("?")]);
    conversation.format = Some(format);
    let memory = args.model.options().memory;
    let mut most = 0;
    for thinking in [None, Some(true), Some(false)] {
        conversation.thinking = thinking;
        let encoded = codec.encode(&conversation, share.limits(&[], usize::MAX))?;
        if let Some(grammar) = encoded.grammar {
            most = constraints
                .matcher_bytes(&grammar, codec.tokenizer(), share.tokens(), memory)?
                .max(most);
        }
    }
    Ok(most)
}
