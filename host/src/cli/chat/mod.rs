//! `forebay chat`: a conversation in the terminal.

mod keyboard;
pub(super) mod prompt_cache;
mod screen;

use std::path::PathBuf;

use forebay_os::signals::Interrupts;
use forebay_shared::size::Size;
use serde_json::{Value, json};

use self::keyboard::Keyboard;
use self::prompt_cache::PromptCache;
use self::screen::Screen;
use super::answer_flags::TurnFlags;
use super::console::{note, print_json};
use super::flags::ModelFlags;
use super::progress::Progress;
use super::routing::{self, RoutingReport};
use super::summary::finish_name;
use crate::conversation::{ChatCodec, ChatMessage, Conversation};
use crate::scheduler::{Request, SequenceSlot};
use crate::session::budget::ENCODING_BYTES;
use crate::{Error, ErrorKind, Finish, Options, Sampling, Session};

const HELP: &str = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops an answer, \
    and \\ at the end of a line continues it";
/// Longer text would not fit the context, and encoding it to find that out takes memory.
const MAX_BYTES_PER_TOKEN: u64 = 10;
const MAX_DEFAULT_CONTEXT: u32 = 4096;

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
    max_bytes: u64,
    codec: ChatCodec,
    session: Session,
    conversation: Conversation,
    /// For `--json`.
    answers: Vec<Value>,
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
    let saved = cache.as_ref().map(PromptCache::open).transpose()?.flatten();

    let options = args.turn.options(&args.model)?;
    let max_bytes = MAX_BYTES_PER_TOKEN * u64::from(options.context.unwrap_or(MAX_DEFAULT_CONTEXT));
    let mut session =
        model.load(&Options { reserved_bytes: ENCODING_BYTES * max_bytes, ..options })?;
    note(format_args!("{}: {}, context {}", model.name(), session.residency(), session.context()));
    super::engine::note_choice(&session);
    routing::note_settings(&session.model);
    let mut messages =
        saved.map(|saved| saved.restore(&mut session)).transpose()?.unwrap_or_default();
    if !messages.is_empty() {
        note(format_args!("resuming after {} messages; /clear starts again", messages.len()));
    }
    if let Some(system) = &args.system {
        messages.retain(|turn| turn.role != "system");
        messages.insert(0, ChatMessage::new("system", system));
    }

    let history =
        messages.iter().filter(|turn| turn.role == "user").map(|turn| turn.content.as_str());
    let mut keyboard = Keyboard::new(history, HELP)?;
    let thinking = args.turn.thinking();
    let conversation = Conversation { messages, thinking, ..Conversation::default() };
    let mut chat =
        Chat { args, sampling, max_bytes, codec, session, conversation, answers: Vec::new() };
    while let Some(message) = keyboard.read()? {
        let interrupts = Interrupts::catch();
        match message.trim() {
            "" => continue,
            "/exit" | "/quit" | "/bye" => break,
            "/help" | "/?" => note(HELP),
            "/clear" => chat.conversation.messages.retain(|turn| turn.role == "system"),
            _ => chat.respond(message, &interrupts)?,
        }
        if let Some(cache) = &cache {
            chat.roll_back_to_next_prompt();
            cache.save(&chat.conversation.messages, &mut chat.session)?;
        }
    }
    if args.model.json {
        let report = RoutingReport::of(&chat.session);
        let mut whole = json!({"messages": chat.conversation.messages, "answers": chat.answers});
        whole[routing::JSON_KEY] = report.as_ref().map(RoutingReport::json).into();
        print_json(&whole)?;
    }
    Ok(())
}

impl Chat<'_> {
    /// A message that gets no answer is taken back, and the conversation goes on.
    fn respond(&mut self, message: String, interrupts: &Interrupts) -> Result<(), Error> {
        self.conversation.messages.push(ChatMessage::new("user", message));
        match self.answer(interrupts) {
            Ok(Some(text)) => self.conversation.messages.push(ChatMessage::new("assistant", text)),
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
        let bytes = self.conversation.messages.iter().map(|turn| turn.content.len() as u64).sum();
        if bytes > self.max_bytes {
            let advice = "shorten the message, or raise --context";
            return Err(Error::usage(format!(
                "{} of text do not fit in the context\n{advice}",
                Size(bytes)
            )));
        }
        let (prompt, mut reply) = self.codec.encode(&self.conversation)?;
        let prompt_tokens = prompt.len();
        let context = self.session.context();
        let request = Request {
            prompt,
            sampling: self.sampling,
            stop_tokens: self.codec.stop_tokens.clone(),
            max_tokens: self.args.turn.answer.max_tokens.unwrap_or(usize::MAX),
        };
        let mut generation = self.session.submit(request)?;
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
            && let Some(token) = generation.next().transpose()?
        {
            tokens.push(token);
            screen.show(reply.push(token))?;
        }
        screen.show(reply.finish())?;
        let text = screen.finish()?;
        match generation.finish() {
            None => note("(stopped)"),
            Some(Finish::ContextFull) => note(format_args!(
                "the answer stops here: the context of {context} tokens is full; /clear starts again"
            )),
            Some(_) => {}
        }
        if self.args.model.json {
            let finish = finish_name(generation.finish());
            self.answers.push(json!({"text": text, "tokens": tokens, "finish": finish, "prompt_tokens": prompt_tokens, "cached_tokens": generation.cached_tokens()}));
        }
        Ok((!tokens.is_empty() || generation.finish().is_some()).then_some(text))
    }

    /// Rolls the sequence back to the prefix that the next turn's prompt will share. Templates drop
    /// the reasoning of past turns, and the prompt cache holds no snapshots from which recurrent
    /// state could roll back later.
    fn roll_back_to_next_prompt(&mut self) {
        let mut next = self.conversation.clone();
        next.messages.push(ChatMessage::new("user", ""));
        if let Ok((prompt, _)) = self.codec.encode(&next) {
            let engine = &mut self.session.engine;
            let sequence = SequenceSlot::FIRST.sequence();
            let pairs = engine.tokens(sequence).iter().zip(&prompt);
            engine.roll_back(sequence, pairs.take_while(|(held, next)| held == next).count());
        }
    }
}
