//! A running chat: what each command does, and the answer to one message.

use forebay_os::signals::Interrupts;
use forebay_shared::size::Size;

use super::Args;
use super::command::{Command, HELP, Setting};
use super::history::{Room, last_turn_start};
use super::json_report::{Answer, JsonReport};
use super::screen::Screen;
use super::share::TextShare;
use crate::chat::{ChatCodec, ChatMessage, Conversation, Encoded, Role};
use crate::cli::answer_text::AnswerText;
use crate::cli::console::{note, tell};
use crate::cli::constraints::{Constraints, grammar_options};
use crate::cli::progress::Progress;
use crate::cli::sampling_flags::described;
use crate::scheduler::SequenceSlot;
use crate::{Error, Finish, Request, Sampling, Session};

pub(super) struct Chat<'a> {
    pub args: &'a Args,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub constraints: Constraints,
    /// What the budget keeps for the matcher of a schema or a grammar.
    pub matcher_bytes: usize,
    pub share: TextShare,
    pub codec: ChatCodec,
    pub session: Session,
    pub conversation: Conversation,
    /// Of the last message.
    pub retries: u64,
    /// For `--json`.
    pub report: Option<JsonReport>,
}

impl Chat<'_> {
    /// An error of the kind `Usage` leaves the chat able to go on.
    pub fn obey(&mut self, command: Command, interrupts: &Interrupts) -> Result<(), Error> {
        match command {
            Command::Nothing | Command::Exit => {}
            Command::Say(message) => self.respond(message, interrupts)?,
            Command::Help => tell(HELP),
            Command::Clear => self.conversation.messages.retain(|it| it.role == Role::System),
            Command::Undo => {
                let start = self.last_turn_start("undo")?;
                self.conversation.messages.truncate(start);
                self.retries = 0;
                note("(took back the last message and its answer)");
            }
            Command::Retry => self.retry(interrupts)?,
            Command::ShowSettings => tell(self.settings()),
            Command::Set(setting) => {
                self.set(setting)?;
                note(self.settings());
            }
        }
        Ok(())
    }

    /// Refuses one that leaves no room for a message, and keeps the old one then.
    pub fn set_system_prompt(&mut self, text: Option<String>) -> Result<(), Error> {
        let mut start = Conversation::new(text.map(ChatMessage::system).into_iter().collect());
        start.thinking = self.conversation.thinking;
        let is_short = start.messages.iter().all(|it| it.content.len() <= self.share.turn_bytes());
        start.messages.push(ChatMessage::user("?"));
        let context = self.session.context();
        // Ordinary errors of the template are left for the first message.
        let encoded = self.codec.encode(&start, self.share.limits(&start.messages, context - 1));
        if !is_short || encoded.is_err_and(|error| error.is_too_many_tokens()) {
            return Err(Error::usage(format!(
                "the system prompt leaves no room in a context of {context}\n\
                 shorten it, or raise --context"
            )));
        }
        start.messages.pop();
        self.conversation.messages.retain(|message| message.role != Role::System);
        self.conversation.messages.splice(..0, start.messages);
        Ok(())
    }

    fn set(&mut self, setting: Setting) -> Result<(), Error> {
        match setting {
            Setting::Sampling(overrides) => {
                let sampling = overrides.over(self.sampling);
                sampling.check()?;
                self.sampling = sampling;
            }
            Setting::MaxTokens(max_tokens) => self.max_tokens = max_tokens,
            Setting::Thinking(thinking) => self.conversation.thinking = thinking,
            Setting::System(text) => self.set_system_prompt(text)?,
        }
        Ok(())
    }

    pub fn settings(&self) -> String {
        let mut text = described(self.sampling);
        text.extend(self.max_tokens.map(|tokens| format!(", max-tokens {tokens}")));
        let thinking = |is_on| if is_on { ", thinking on" } else { ", thinking off" };
        text.extend(self.conversation.thinking.map(thinking));
        text
    }

    fn last_turn_start(&self, verb: &str) -> Result<usize, Error> {
        last_turn_start(&self.conversation.messages)
            .ok_or_else(|| Error::usage(format!("there is nothing to {verb}")))
    }

    /// A message that gets no answer is taken back.
    fn respond(&mut self, mut message: String, interrupts: &Interrupts) -> Result<(), Error> {
        message.shrink_to_fit();
        self.conversation.messages.push(ChatMessage::user(message));
        self.retries = 0;
        let answer = self.answer(interrupts);
        match answer {
            Ok(Some(text)) => self.conversation.messages.push(ChatMessage::assistant(text)),
            unanswered => {
                self.conversation.messages.pop();
                unanswered?;
            }
        }
        Ok(())
    }

    /// The old answer stays unless a new one comes.
    fn retry(&mut self, interrupts: &Interrupts) -> Result<(), Error> {
        let start = self.last_turn_start("retry")?;
        let old = self.conversation.messages.split_off(start + 1);
        if self.sampling.temperature == 0.0 {
            note("(greedy answers differ only with the settings; try /set temperature 0.7)");
        }
        self.retries += 1;
        match self.answer(interrupts) {
            Ok(Some(text)) => self.conversation.messages.push(ChatMessage::assistant(text)),
            unanswered => {
                self.conversation.messages.extend(old);
                unanswered?;
            }
        }
        Ok(())
    }

    /// The request for the answer to the last message, and the parser of that answer.
    fn request(&mut self) -> Result<(Request, AnswerText), Error> {
        let Self { codec, share, max_tokens, constraints, conversation, .. } = self;
        let context = self.session.context();
        let room = Room { codec, share: *share, context, max_tokens: *max_tokens };
        let Encoded { prompt, reply, grammar, .. } = room.encode(conversation)?;
        // The same seed would give the same answer again.
        let seed = self.sampling.seed.map(|seed| seed.wrapping_add(self.retries));
        let mut request = Request::new(prompt)
            .sampling(Sampling { seed, ..self.sampling })
            .max_tokens(max_tokens.unwrap_or(usize::MAX))
            .stop_at(codec.stop_tokens())
            .logit_bias(constraints.logit_bias.iter().copied());
        if let Some(grammar) = grammar {
            let options = grammar_options(codec.stop_tokens(), self.matcher_bytes, false);
            request =
                request.processor(constraints.matcher(&grammar, codec.tokenizer(), &options)?);
        }
        Ok((request, AnswerText::parsed(reply, &constraints.stops)))
    }

    /// `None` if Ctrl-C came before the first token.
    fn answer(&mut self, interrupts: &Interrupts) -> Result<Option<String>, Error> {
        let (request, mut reply) = self.request()?;
        let context = self.session.context();
        let prompt_tokens = request.prompt().len();
        let mut generation = self.session.generate_with(request)?;
        let mut progress = Progress::new();
        let total = generation.prefill_tokens_left();
        while generation.prefill_tokens_left() > 0 && !interrupts.is_pending() {
            progress.prefill(total.saturating_sub(generation.prefill_tokens_left()), total);
            generation.prefill_chunk()?;
        }
        drop(progress);

        let mut screen = Screen::new(self.args.model.json);
        let mut tokens = Vec::new();
        while !interrupts.is_pending()
            && !reply.is_stopped()
            && screen.content_bytes() <= self.share.turn_bytes()
            && let Some(token) = generation.next().transpose()?
        {
            tokens.push(token);
            screen.show(reply.push(token))?;
        }
        screen.show(reply.finish())?;
        let text = screen.finish()?;
        match generation.finish() {
            _ if reply.is_stopped() => {}
            None if text.len() > self.share.turn_bytes() => tell(format_args!(
                "the answer stops here: it is longer than {}; --context raises that",
                Size(self.share.turn_bytes() as u64)
            )),
            None => note("(stopped)"),
            Some(Finish::ContextFull) => tell(format_args!(
                "the answer stops here: the context of {context} tokens is full; \
                 /undo takes it back, and the next message makes room"
            )),
            Some(_) => {}
        }
        if let Some(report) = &mut self.report {
            report.add(&Answer {
                cached_tokens: generation.cached_tokens(),
                finish: reply.finish_name(generation.finish()),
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
    pub fn roll_back_to_next_prompt(&mut self) {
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
