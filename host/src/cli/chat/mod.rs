//! `forebay chat`: a conversation in the terminal.

mod json_report;
mod keyboard;
pub(super) mod prompt_cache;
mod screen;
mod share;

use std::path::PathBuf;

use forebay_os::signals::Interrupts;
use forebay_shared::size::Size;

use self::json_report::{Answer, JsonReport};
use self::keyboard::{Input, Keyboard};
use self::prompt_cache::PromptCache;
use self::screen::Screen;
use self::share::TextShare;
use super::answer_flags::TurnFlags;
use super::console::note;
use super::flags::ModelFlags;
use super::progress::Progress;
use super::routing::{self, RoutingReport};
use super::summary::finish_name;
use crate::chat::{ChatCodec, ChatMessage, Conversation, Encoded, Role};
use crate::scheduler::{Request, SequenceSlot};
use crate::session::budget::text_room;
use crate::{Error, ErrorKind, Finish, Options, Sampling, Session};

const HELP: &str = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops an answer, \
    and \\ at the end of a line continues it";

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  forebay chat HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB --prompt-cache talk.cache")]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", help_heading = "Conversation")]
    system: Option<String>,
    /// Keep the conversation and its KV cache in this file, and resume from it
    #[arg(long, value_name = "FILE", help_heading = "Conversation")]
    prompt_cache: Option<PathBuf>,
    #[command(flatten)]
    turn: TurnFlags,
}

struct Chat<'a> {
    args: &'a Args,
    sampling: Sampling,
    share: TextShare,
    codec: ChatCodec,
    session: Session,
    conversation: Conversation,
    /// For `--json`.
    report: Option<JsonReport>,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let sampling = args.turn.answer.sampling()?;
    let model = args.model.open()?;
    let codec = ChatCodec::new(model.tokenizer()?, &model.description().stop_tokens);
    if !codec.has_chat_template() {
        let advice = "choose an instruct model, or continue a text with `forebay run`";
        return Err(Error::usage(format!("{} has no chat template\n{advice}", model.name())));
    }
    let cache =
        args.prompt_cache.as_deref().map(|path| PromptCache::new(path, &model)).transpose()?;
    let options = args.turn.options(&args.model)?;
    let share = TextShare::new(&model, options.context, codec.template_bytes());
    let room = text_room(options.memory)?;
    let cache = cache.map(|cache| cache.within(room));
    let saved = cache.as_ref().map(PromptCache::open).transpose()?.flatten();
    if let Some((path, saved)) = args.prompt_cache.as_ref().zip(saved.as_ref())
        && !share.can_resume(saved.messages())
    {
        let cause = "its conversation is too long for this context\nraise --context";
        return Err(Error::file("use", path)(std::io::Error::other(cause)));
    }

    let mut session = model.load(&Options { reserved_bytes: share.reserved_bytes(), ..options })?;
    note(format_args!("{}: {}, context {}", model.name(), session.residency(), session.context()));
    super::engine::note_choice(&session);
    routing::note_settings(&session.model);
    let mut messages =
        saved.map(|saved| saved.restore(&mut session)).transpose()?.unwrap_or_default();
    if !messages.is_empty() {
        note(format_args!("resuming after {} messages; /clear starts again", messages.len()));
    }
    if let Some(system) = &args.system {
        messages.retain(|turn| turn.role != Role::System);
        messages.insert(0, ChatMessage::system(system));
    }

    let history =
        messages.iter().filter(|turn| turn.role == Role::User).map(|turn| turn.content.as_str());
    let mut keyboard = Keyboard::new(history, HELP, share.turn_bytes())?;
    let thinking = args.turn.thinking();
    let mut conversation = Conversation::new(messages);
    conversation.thinking = thinking;
    let report = args.model.json.then(JsonReport::new);
    let mut chat = Chat { args, sampling, share, codec, session, conversation, report };
    while let Some(input) = keyboard.read()? {
        let Input::Message(message) = input else {
            note(format_args!(
                "error: more than {} of text do not fit in the context\n  \
                 shorten the message, or raise --context",
                Size(share.turn_bytes() as u64)
            ));
            continue;
        };
        let interrupts = Interrupts::catch();
        match message.trim() {
            "" => continue,
            "/exit" | "/quit" | "/bye" => break,
            "/help" | "/?" => note(HELP),
            "/clear" => chat.conversation.messages.retain(|turn| turn.role == Role::System),
            _ => chat.respond(message, &interrupts)?,
        }
        if let Some(cache) = &cache {
            chat.roll_back_to_next_prompt();
            cache.save(&chat.conversation.messages, &mut chat.session)?;
        }
    }
    let Some(report) = chat.report else { return Ok(()) };
    let routing = RoutingReport::of(&chat.session);
    report.finish(&chat.conversation.messages, &routing.as_ref().map(RoutingReport::json).into())
}

impl Chat<'_> {
    /// A message that gets no answer is taken back, and the conversation goes on.
    fn respond(&mut self, message: String, interrupts: &Interrupts) -> Result<(), Error> {
        self.conversation.messages.push(ChatMessage::user(message));
        match self.answer(interrupts) {
            Ok(Some(text)) => self.conversation.messages.push(ChatMessage::assistant(text)),
            Ok(None) => drop(self.conversation.messages.pop()),
            Err(error) if error.kind() == ErrorKind::Usage => {
                note(format_args!(
                    "error: {}; /clear starts again",
                    error.to_string().replace('\n', "\n  ")
                ));
                self.conversation.messages.pop();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// `None` if Ctrl-C came before the first token.
    fn answer(&mut self, interrupts: &Interrupts) -> Result<Option<String>, Error> {
        if !self.share.holds(&self.conversation.messages) {
            return Err(Error::usage(
                "the conversation does not fit in the memory that is kept for text\n\
                 shorten the message, or raise --context",
            ));
        }
        let context = self.session.context();
        let limits = self.share.limits(&self.conversation.messages, context);
        let Encoded { prompt, mut reply, .. } =
            self.codec.encode(&self.conversation, limits).map_err(|error| {
                // A chat's room for text follows from its context.
                let cause = error.to_string();
                let cause = cause.lines().next().unwrap_or_default();
                match error.is_too_many_tokens() || error.kind() == ErrorKind::DoesNotFit {
                    true => {
                        Error::usage(format!("{cause}\nshorten the message, or raise --context"))
                    }
                    false => error,
                }
            })?;
        let prompt_tokens = prompt.len();
        let request = Request::new(prompt)
            .sampling(self.sampling)
            .stop_at(self.codec.stop_tokens())
            .max_tokens(self.args.turn.answer.max_tokens.unwrap_or(usize::MAX));
        let mut generation = self.session.generate_with(request)?;
        let mut progress = Progress::new();
        let total = generation.prefill_tokens_left();
        while generation.prefill_tokens_left() > 0 && !interrupts.is_pending() {
            progress.prefill(total - generation.prefill_tokens_left(), total);
            generation.prefill_chunk()?;
        }
        drop(progress);

        let mut screen = Screen::new(self.args.model.json);
        let mut tokens = Vec::new();
        while !interrupts.is_pending()
            && screen.content_bytes() <= self.share.turn_bytes()
            && let Some(token) = generation.next().transpose()?
        {
            tokens.push(token);
            screen.show(reply.push(token))?;
        }
        screen.show(reply.finish())?;
        let text = screen.finish()?;
        match generation.finish() {
            None if text.len() > self.share.turn_bytes() => note(format_args!(
                "the answer stops here: it is longer than {}; --context raises that",
                Size(self.share.turn_bytes() as u64)
            )),
            None => note("(stopped)"),
            Some(Finish::ContextFull) => note(format_args!(
                "the answer stops here: the context of {context} tokens is full; /clear starts again"
            )),
            Some(_) => {}
        }
        if let Some(report) = &mut self.report {
            report.add(&Answer {
                cached_tokens: generation.cached_tokens(),
                finish: finish_name(generation.finish()),
                prompt_tokens,
                text: &text,
                tokens: &tokens,
            })?;
        }
        Ok((!tokens.is_empty() || generation.finish().is_some()).then_some(text))
    }

    /// Rolls the sequence back to the prefix that the next turn's prompt will share. Templates drop
    /// the reasoning of past turns, and the prompt cache holds no snapshots from which recurrent
    /// state could roll back later.
    fn roll_back_to_next_prompt(&mut self) {
        self.conversation.messages.push(ChatMessage::user(""));
        let limits = self.share.limits(&self.conversation.messages, usize::MAX);
        let next = self.codec.encode(&self.conversation, limits);
        self.conversation.messages.pop();
        if let Ok(Encoded { prompt, .. }) = next {
            let engine = &mut self.session.engine;
            let sequence = SequenceSlot::FIRST.sequence();
            let pairs = engine.tokens(sequence).iter().zip(&prompt);
            engine.roll_back(sequence, pairs.take_while(|(held, next)| held == next).count());
        }
    }
}
