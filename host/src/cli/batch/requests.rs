//! Makes requests of a batch's lines. The command line gives the settings that a line leaves out.
//!
//! Most lines are tokens and a few numbers once they are queued. One with constraints is queued with
//! its text too, and read again when its turn comes, since a parser or a matcher cannot wait on a
//! disk. Only for those does the tokenizer stay.

use forebay_text::has_tokenizer;

use super::fields::{Fields, Overrides, id_text};
use super::input::Line;
use super::key::{Keyed, result_key};
use super::queue::Entry;
use crate::chat::{
    ChatCodec, ChatMessage, Conversation, Encoded, Limits, Role, encoding_bytes, parsed_bytes,
};
use crate::cli::answer_text::AnswerText;
use crate::cli::constraints::{Constraints, grammar_options};
use crate::cli::prompt::needs_template;
use crate::cli::run_flags::RunFlags;
use crate::cli::sampling_flags::SamplingSource;
use crate::session::identity::identity;
use crate::{Error, Grammar, Model, ModelLimits, Request, Sampling, Vocabulary};

/// What the flags' files hold.
pub(super) struct Shared {
    pub system: Option<String>,
    pub constraints: Constraints,
}

pub(super) struct Requests<'a> {
    args: &'a RunFlags,
    model: &'a Model,
    identity: String,
    shared: Shared,
    sampling: Sampling,
    stop_tokens: Vec<u32>,
    codec: Option<ChatCodec>,
    /// `None` for a model without a tokenizer.
    vocabulary: Option<Vocabulary>,
    needs: Needs,
    /// Lines tend to share a grammar. This is the last one that was tried, with its answer's length.
    measured: Option<(Grammar, usize)>,
}

/// The most that any line's constraints and penalties take.
#[derive(Default)]
struct Needs {
    has_codec: bool,
    /// To read it again, and the part of that for its encoding.
    admission_bytes: usize,
    encoding_bytes: usize,
    /// While it runs, beside its matcher.
    running_bytes: usize,
    matcher_bytes: usize,
}

/// A prompt as a line gives it.
enum Prompt {
    Tokens(Vec<u32>),
    Raw(String),
    Chat(Box<Conversation>),
}

impl<'a> Requests<'a> {
    /// `has_text` says whether any line needs the tokenizer.
    pub fn new(
        args: &'a RunFlags,
        model: &'a Model,
        shared: Shared,
        has_text: bool,
    ) -> Result<Self, Error> {
        let tokenizer = has_text || has_tokenizer(model.checkpoint());
        let tokenizer = tokenizer.then(|| model.tokenizer()).transpose()?;
        let vocabulary = tokenizer.as_ref().map(|tokenizer| tokenizer.vocabulary());
        let model_stops = model.description().stop_tokens.as_slice();
        let codec = tokenizer.map(|tokenizer| ChatCodec::new(tokenizer, model_stops));
        let is_for_chats = shared.system.is_some() || args.answer.thinking().is_some();
        if is_for_chats && !codec.as_ref().is_some_and(ChatCodec::has_chat_template) {
            return Err(needs_template(model));
        }
        let stop_tokens = codec.as_ref().map_or(model_stops, ChatCodec::stop_tokens);
        Ok(Self {
            args,
            model,
            identity: identity(model)?,
            shared,
            sampling: args.answer.sampling.resolve(
                model,
                Sampling::default(),
                SamplingSource::Builtin,
            )?,
            stop_tokens: if args.ignore_eos { Vec::new() } else { stop_tokens.to_vec() },
            codec,
            vocabulary,
            needs: Needs::default(),
            measured: None,
        })
    }

    pub fn template_bytes(&self) -> usize {
        self.codec.as_ref().map_or(0, ChatCodec::template_bytes)
    }

    /// Checks and tokenizes a line.
    pub fn entry(&mut self, line: Line) -> Result<Entry, Error> {
        let Line { number, mut fields, source, room } = line;
        let id = id_text(fields.id.take().unwrap_or(number.into()));
        let overrides = fields.overrides();
        let constraints = fields.take_constraints(&self.shared.constraints)?;
        let context = self.model.description().max_positions;
        let mut limits = Limits::new(context, room);
        if let Some(source) = &source {
            limits.bytes = self.reserve_admission(source, &constraints).min(room);
        }
        let prompt = self.prompt(fields, &constraints)?;
        let (is_chat, thinking) = match &prompt {
            Prompt::Chat(conversation) => (true, conversation.thinking),
            _ => (false, None),
        };
        let mut released_prompt = None;
        let (prompt, grammar) = match prompt {
            Prompt::Tokens(tokens) => (tokens, constraints.grammar()),
            Prompt::Raw(text) => (self.codec().encode_raw(&text, limits)?, constraints.grammar()),
            Prompt::Chat(mut conversation) => {
                let Encoded { prompt, grammar, .. } = self.codec().encode(&conversation, limits)?;
                if conversation.messages.iter().skip(1).any(|it| it.role == Role::System) {
                    conversation.keeps_system_messages_apart = true;
                    let rest = limits.less(size_of_val(prompt.as_slice()), "the prompt")?;
                    released_prompt = self.codec().encode(&conversation, rest).ok();
                }
                (prompt, grammar)
            }
        };

        let request =
            self.request(prompt, overrides).logit_bias(constraints.logit_bias.iter().copied());
        request.check(ModelLimits { context, vocabulary: self.model.vocabulary_size() })?;
        let answer_tokens = self.args.model.longest_answer(self.model, self.max_tokens(overrides));
        if let Some(grammar) = grammar {
            self.reserve_matcher(grammar, answer_tokens, &constraints)?;
        }
        let penalty_bytes = request.sampling.heap_bytes(request.prompt.len() + answer_tokens);
        let running_bytes = 2 * constraints.held_bytes() + penalty_bytes as usize;
        self.needs.running_bytes = self.needs.running_bytes.max(running_bytes);
        let key_of = |request: &Request| {
            result_key(&Keyed {
                model: &self.identity,
                kv_type: self.model.kv_type(),
                request,
                constraints: &constraints,
                thinking,
            })
        };
        let key = key_of(&request);
        let released_key = released_prompt.map(|it| key_of(&self.request(it.prompt, overrides)));
        let prompt = request.prompt;
        Ok(Entry { line: number, id, key, released_key, prompt, is_chat, overrides, source })
    }

    /// Once every line has its entry.
    pub fn drop_unused_tokenizer(&mut self) {
        self.measured = None;
        self.codec = self.codec.take().filter(|_| self.needs.has_codec);
    }

    pub fn has_tokenizer(&self) -> bool {
        self.codec.is_some()
    }

    /// What it holds while `sequences` requests run.
    pub fn reserved_bytes(&self, sequences: usize) -> u64 {
        let Needs { admission_bytes, running_bytes, matcher_bytes, .. } = self.needs;
        let shared = self.shared.system.as_ref().map_or(0, String::len)
            + self.shared.constraints.held_bytes();
        (shared + admission_bytes + sequences * (running_bytes + matcher_bytes)) as u64
    }

    pub fn max_tokens(&self, line: Overrides) -> Option<usize> {
        line.max_tokens.or(self.args.answer.max_tokens)
    }

    /// Without its constraints.
    pub fn request(&self, prompt: Vec<u32>, line: Overrides) -> Request {
        Request::new(prompt)
            .sampling(line.sampling.over(self.sampling))
            .stop_at(&self.stop_tokens)
            .max_tokens(self.max_tokens(line).unwrap_or(usize::MAX))
    }

    /// The whole request of an entry whose turn has come, and the reader of its answer.
    pub fn start(&self, entry: &mut Entry) -> Result<(Request, AnswerText), Error> {
        let source = entry.source.take().map(|line| Fields::parse(line.as_bytes()));
        let mut fields = source.transpose().map_err(Error::usage)?;
        let constraints = match &mut fields {
            Some(fields) => fields.take_constraints(&self.shared.constraints)?,
            None => self.shared.constraints.clone(),
        };
        let request = self.request(std::mem::take(&mut entry.prompt), entry.overrides);
        let mut request = request.logit_bias(constraints.logit_bias.iter().copied());
        let Some(fields) = fields.filter(|_| constraints.are_on_text()) else {
            let text = self.vocabulary.as_ref().map(|it| AnswerText::decoded(it, entry.is_chat));
            return Ok((request, text.unwrap_or(AnswerText::None)));
        };
        let codec = self.codec();
        let (reply, grammar) = match self.prompt(fields, &constraints)? {
            Prompt::Chat(conversation) => {
                let tokens = self.model.description().max_positions;
                let limits = Limits::new(tokens, self.needs.encoding_bytes);
                let Encoded { reply, grammar, .. } = codec.encode(&conversation, limits)?;
                (reply, grammar)
            }
            _ => (codec.raw_reply(), constraints.grammar()),
        };
        if let Some(grammar) = grammar {
            let options =
                grammar_options(&self.stop_tokens, self.needs.matcher_bytes, !entry.is_chat);
            request =
                request.processor(constraints.matcher(&grammar, codec.tokenizer(), &options)?);
        }
        Ok((request, AnswerText::parsed(reply, &constraints.stops)))
    }

    fn codec(&self) -> &ChatCodec {
        self.codec.as_ref().expect("a batch with text has a tokenizer")
    }

    /// Makes room to read a line again. Returns the bytes that its encoding may take.
    fn reserve_admission(&mut self, source: &str, constraints: &Constraints) -> usize {
        /// As the queue's JSON, which may escape each byte, in a buffer that doubles, and as text.
        const COPIES: usize = 5;
        let system = self.shared.system.as_ref().map_or(0, String::len);
        let text = source.len() + system + constraints.held_bytes();
        let mut bytes = COPIES * text + parsed_bytes(source.as_bytes());
        let mut encoding = usize::MAX;
        if constraints.are_on_text() {
            encoding = encoding_bytes(source.len() + system) + self.template_bytes();
            bytes += encoding;
            self.needs.has_codec = true;
            self.needs.encoding_bytes = self.needs.encoding_bytes.max(encoding);
        }
        self.needs.admission_bytes = self.needs.admission_bytes.max(bytes);
        encoding
    }

    fn reserve_matcher(
        &mut self,
        grammar: Grammar,
        answer_tokens: usize,
        constraints: &Constraints,
    ) -> Result<(), Error> {
        if self
            .measured
            .as_ref()
            .is_some_and(|(last, tokens)| *last == grammar && *tokens >= answer_tokens)
        {
            return Ok(());
        }
        let tokenizer = self.codec().tokenizer();
        let memory = self.args.model.options().memory;
        let bytes = constraints.matcher_bytes(&grammar, tokenizer, answer_tokens, memory)?;
        self.needs.matcher_bytes = self.needs.matcher_bytes.max(bytes);
        self.measured = Some((grammar, answer_tokens));
        Ok(())
    }

    fn prompt(&self, fields: Fields, constraints: &Constraints) -> Result<Prompt, Error> {
        let thinking = fields.thinking()?;
        let is_raw =
            || fields.raw.unwrap_or(self.args.prompt.raw) || !self.codec().has_chat_template();
        let without_template = |prompt| match fields.system.is_some() || thinking.is_some() {
            true => Err(Error::usage(
                "it has no chat template for its system or thinking\nleave them out",
            )),
            false => Ok(prompt),
        };
        let mut messages = match (fields.tokens, fields.prompt, fields.messages) {
            (Some(tokens), None, None) => return without_template(Prompt::Tokens(tokens)),
            (None, Some(text), None) if is_raw() => return without_template(Prompt::Raw(text)),
            (None, Some(text), None) => vec![ChatMessage::user(text)],
            (None, None, Some(messages)) => messages,
            _ => return Err(Error::usage("give exactly one of prompt, messages and tokens")),
        };
        let lacks_system = messages.first().is_some_and(|first| first.role != Role::System);
        let system = fields.system.or_else(|| self.shared.system.clone().filter(|_| lacks_system));
        messages.splice(..0, system.map(ChatMessage::system));
        let mut conversation = Conversation::new(messages);
        conversation.thinking = thinking.or(self.args.answer.thinking());
        conversation.format = constraints.grammar();
        Ok(Prompt::Chat(Box::new(conversation)))
    }
}
