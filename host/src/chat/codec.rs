//! The chat codec: renders a conversation through the chat template into a prompt, and sets up the
//! parser of its answer.

use forebay_text::{Limits, UNLIMITED_BYTES_PER_BYTE};

use super::constraint::{Constraint, Opening, is_quoted};
use super::conversation::Conversation;
use super::dialect::{Dialect, PastCalls};
use super::family::{Arguments, Family, GEMMA, LLAMA};
use super::render::render;
use super::reply::{Part, ReplyParser, Syntax, THINKING, thinking_markers};
use super::signatures::{Signatures, hash};
use super::tool::Tool;
use super::tool_calls;
use crate::error::Error;
use crate::grammar::Grammar;
use crate::tokenizer::Tokenizer;

/// The first three make a vocabulary gpt-oss's.
const HARMONY_MARKERS: [&str; 5] =
    ["<|message|>", "<|channel|>", "<|end|>", "<|start|>", "<|constrain|>"];

/// The [`Limits::bytes`] within which a request of this size is encoded, unless it is made to be
/// costly. The constant part is for the compiled template and its fuel.
#[doc(hidden)] // For the command and its server.
pub fn encoding_bytes(request_bytes: usize) -> usize {
    request_bytes.saturating_mul(UNLIMITED_BYTES_PER_BYTE).saturating_add(1 << 20)
}

/// A conversation, ready for the model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Encoded {
    /// What the model continues.
    pub prompt: Vec<u32>,
    /// Takes the tokens of the answer.
    pub reply: ReplyParser,
    /// Holds the answer to its format, or its calls to their schemas. [Compile](Grammar::compile)
    /// it, and make it a [processor](crate::Request::processor) of the request.
    pub grammar: Option<Grammar>,
    /// For [`GrammarOptions`](crate::GrammarOptions): whether the prompt ends inside the answer.
    pub continues_text: bool,
}

/// A tokenizer, with what it takes to encode conversations and parse answers.
#[derive(Debug)]
pub struct ChatCodec {
    tokenizer: Tokenizer,
    /// The markers that are special tokens, and so print nothing.
    special_markers: Vec<(u32, &'static str)>,
    /// The tokens of [`HARMONY_MARKERS`], if the vocabulary has gpt-oss's channels.
    harmony: Vec<(u32, &'static str)>,
    stop_tokens: Vec<u32>,
}

impl ChatCodec {
    /// `stop_tokens` are the model's. The tokenizer may know more.
    pub fn new(tokenizer: Tokenizer, stop_tokens: &[u32]) -> Self {
        let vocabulary = tokenizer.vocabulary();
        let token = |marker| match tokenizer.0.encode_bare(marker, Limits::NONE).ok()?[..] {
            [token] => Some(token),
            _ => None,
        };
        let markers = thinking_markers().chain(tool_calls::markers());
        let special_markers = markers
            .filter_map(|marker| Some((token(marker)?, marker)))
            .filter(|&(token, _)| vocabulary.printed(token).is_empty())
            .collect();
        let has_channels = HARMONY_MARKERS[..3].iter().all(|&marker| token(marker).is_some());
        let harmony = HARMONY_MARKERS.into_iter().filter(|_| has_channels);
        let harmony = harmony.filter_map(|marker| Some((token(marker)?, marker))).collect();
        let stop_tokens = [stop_tokens, tokenizer.0.stop_tokens()].concat();
        Self { tokenizer, special_markers, harmony, stop_tokens }
    }

    /// The tokenizer that it was made with.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The tokens that end an answer.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Whether it can [`encode`](Self::encode) conversations. A base model's cannot.
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer.has_chat_template()
    }

    /// What the compiled chat template takes of each encoding's limits.
    #[cfg(feature = "cli")]
    pub(crate) fn template_bytes(&self) -> usize {
        self.tokenizer.0.chat_template().map_or(0, |template| template.compiled_bytes())
    }

    /// Encodes a raw prompt, with the special tokens that the tokenizer puts around any text.
    pub fn encode_raw(&self, text: &str, limits: Limits) -> Result<Vec<u32>, Error> {
        Ok(self.tokenizer.0.encode_within(text, limits)?)
    }

    /// Encodes `text` with no special tokens but those written in it.
    pub fn encode_bare(&self, text: &str, limits: Limits) -> Result<Vec<u32>, Error> {
        Ok(self.tokenizer.0.encode_bare(text, limits)?)
    }

    /// For an answer that continues a raw prompt, and is all content.
    pub fn raw_reply(&self) -> ReplyParser {
        let vocabulary = self.tokenizer.vocabulary();
        let decoder = vocabulary.continuing_decoder();
        ReplyParser::new(vocabulary, decoder, Syntax::default(), Part::Content, "")
    }

    /// The prompt of a conversation, and what it takes to read and to hold the answer.
    ///
    /// A strict tool whose schema cannot be enforced is an error of kind
    /// [`Usage`](crate::ErrorKind::Usage), which names the keyword.
    pub fn encode(&self, conversation: &Conversation, limits: Limits) -> Result<Encoded, Error> {
        let required = conversation.required_tools()?;
        let prefill = conversation.prefill()?;
        let template =
            self.tokenizer.0.chat_template_for(!conversation.offered_tools().is_empty())?;
        let is_harmony = !self.harmony.is_empty();
        let dialect = Dialect::of(template, is_harmony, &conversation.messages, limits)?;

        // A required call comes at once, unless reasoning is asked for.
        let thinking = conversation.thinking.or(required.map(|_| false));
        let rendered = |thinking| render(template, &dialect, conversation, thinking, limits);
        let mut text = match rendered(thinking) {
            // A model that always reasons may have a template that refuses to turn that off.
            Err(error) if thinking != conversation.thinking => rendered(None).map_err(|_| error)?,
            text => text?,
        };
        if is_harmony && required.is_some() && prefill.is_some() {
            return Err(Error::usage(
                "this model cannot call a tool in a message that it continues",
            ));
        }
        let mut opening = match prefill {
            Some(_) if is_harmony => Opening::Content,
            Some(start) if !start.is_empty() => opening_inside(start),
            _ if is_harmony && (required.is_none() || thinking == Some(true)) => {
                Opening::MayReason(THINKING[0])
            }
            _ => opening_after(&text, template.text(), thinking),
        };
        let may_reason = matches!(opening, Opening::MayReason(_) | Opening::Reasoning(_));
        let waits = may_reason && thinking == Some(true);
        let mut prefix = String::new();
        if let Some(tools) = required.filter(|_| !is_harmony && !waits) {
            prefix = forced_prefix(dialect.family, tools);
            let closing = match opening {
                Opening::Reasoning(close) => format!("\n{close}\n\n"),
                _ => String::new(),
            };
            text.reserve_exact(closing.len() + prefix.len());
            text.extend([closing.as_str(), &prefix]);
            opening = Opening::Call(prefix.len());
        }
        let prompt = self.encode_bare(&text, limits.less(text.capacity(), "the prompt")?)?;
        drop(text);

        // A model that knows no tools, and may write only calls, would repeat its first.
        let is_untrained = dialect.past_calls == PastCalls::Inlined;
        let is_held =
            required.is_some() || conversation.offered_tools().iter().any(|it| it.is_strict);
        let constraint = Constraint {
            family: dialect.family,
            special_markers: if is_harmony { &self.harmony } else { &self.special_markers },
            opening,
            tools: required.unwrap_or(conversation.offered_tools()),
            requires_call: required.is_some(),
            is_one_call: conversation.one_call_at_most
                || required.is_some_and(|it| it.len() == 1)
                || (is_untrained && is_held),
            format: conversation.format.as_ref(),
        };
        let room = limits.less(4 * prompt.capacity(), "the prompt")?.bytes;
        let grammar = constraint.grammar(&self.tokenizer, room)?;
        let may_be_bare = dialect.reads_tools && !tool_calls::is_marked_in(template.text());
        let syntax = self.syntax(conversation, &constraint, grammar.is_some(), may_be_bare);

        let is_mid_text = prefill.is_some_and(|start| !start.is_empty());
        let continues_text = is_mid_text || !prefix.is_empty();
        let vocabulary = self.tokenizer.vocabulary();
        let mut decoder = match continues_text && !is_harmony {
            true => vocabulary.continuing_decoder(),
            false => vocabulary.decoder(),
        };
        if let Some(&(message, _)) = self.harmony.first().filter(|_| prefill.is_some()) {
            // The prompt has the header of the message.
            decoder.push(message);
        }
        let first = match opening {
            Opening::Reasoning(close) => Part::Reasoning(close),
            Opening::Content => Part::Content,
            _ => Part::Start,
        };
        let reply = ReplyParser::new(vocabulary, decoder, syntax, first, &prefix);
        let reply = if is_mid_text { reply.mid_text() } else { reply };
        Ok(Encoded { prompt, reply, grammar, continues_text })
    }

    /// If a grammar holds the answer, the parser takes for calls only what that has held.
    fn syntax(
        &self,
        conversation: &Conversation,
        &Constraint { family, tools, is_one_call, .. }: &Constraint,
        is_held: bool,
        may_be_bare: bool,
    ) -> Syntax {
        let is_parsed =
            |marker: &str| !tools.is_empty() || !tool_calls::markers().any(|it| it == marker);
        let has_tags = matches!(family.arguments, Arguments::Tagged(_));
        let past_calls = conversation.messages.iter().flat_map(|message| &message.tool_calls);
        Syntax {
            special_markers: self
                .special_markers
                .iter()
                .copied()
                .filter(|it| is_parsed(it.1))
                .collect(),
            tools: Signatures::new(tools, |root, schema| {
                is_held && has_tags && is_quoted(root, schema)
            }),
            held_openers: is_held.then_some(family.openers),
            has_bare_calls: !tools.is_empty() && ((may_be_bare && !is_held) || *family == LLAMA),
            is_one_call,
            is_harmony: !self.harmony.is_empty(),
            has_late_thoughts: *family == GEMMA && conversation.format.is_none(),
            ids: past_calls.map(|call| hash(&call.id)).collect(),
        }
    }
}

/// Where the start of an answer ends.
fn opening_inside(start: &str) -> Opening {
    let open = THINKING.into_iter().find(|[open, close]| start.rfind(open) > start.rfind(close));
    open.map_or(Opening::Content, |[_, close]| Opening::Reasoning(close))
}

/// A model reasons only with markers that its template knows.
fn opening_after(prompt: &str, template: &str, thinking: Option<bool>) -> Opening {
    let prompt = prompt.trim_end();
    if let Some([_, close]) = THINKING.into_iter().find(|[open, _]| prompt.ends_with(open)) {
        return Opening::Reasoning(close);
    }
    let known = THINKING.into_iter().find(|pair| pair.iter().any(|it| template.contains(it)));
    let possible = known.filter(|[_, close]| thinking != Some(false) && !prompt.ends_with(close));
    possible.map_or(Opening::Plain, Opening::MayReason)
}

/// The start of an answer that can only go on as a call of one of `tools`.
fn forced_prefix(family: &Family, tools: &[Tool]) -> String {
    match tools {
        [only] => [family.begin, &family.head(only.name())].concat(),
        _ => [family.begin, family.before_name].concat(),
    }
}
