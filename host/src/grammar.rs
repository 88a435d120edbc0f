//! Structured output: a JSON schema or a grammar, as a [`LogitsProcessor`].

use forebay_text::{GrammarOptions, Matcher, Syntax};

use crate::error::Error;
use crate::sampler::{LogitsProcessor, ProcessorError};
use crate::tokenizer::Tokenizer;

/// The texts that an answer may be.
///
/// It holds only its source, which [`check`](Self::check) and [`compile`](Self::compile) read. Their
/// errors are of kind [`Usage`](crate::ErrorKind::Usage) if it is malformed or cannot be enforced,
/// and [`DoesNotFit`](crate::ErrorKind::DoesNotFit) if it needs more memory than it is given.
///
/// ```no_run
/// use forebay::{Grammar, GrammarOptions, Message, Model, Options, Request};
///
/// let model = Model::open("SmolLM2-135M-Instruct")?;
/// let tokenizer = model.tokenizer()?;
/// let mut options = GrammarOptions::default();
/// options.stop_tokens = model.stop_tokens().to_vec();
/// let matcher = Grammar::choice(["yes", "no"]).compile(&tokenizer, &options)?;
///
/// let prompt = tokenizer.encode_chat(&[Message::user("Is ice cold?")])?;
/// let mut session = model.load(&Options::default())?;
/// let mut decoder = tokenizer.vocabulary().decoder();
/// for token in session.generate_with(Request::new(prompt).processor(matcher))? {
///     print!("{}", decoder.push(token?));
/// }
/// # Ok::<(), forebay::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grammar(forebay_text::Grammar);

impl Grammar {
    /// JSON that is valid under `schema`. A keyword that cannot be enforced is refused by name.
    pub fn json_schema(schema: &str) -> Self {
        Self::new(Syntax::JsonSchema, schema)
    }

    /// As [`json_schema`](Self::json_schema), but without the keywords that cannot be enforced. So
    /// the answer may break those.
    pub fn lenient_json_schema(schema: &str) -> Self {
        Self::new(Syntax::LenientJsonSchema, schema)
    }

    /// Any JSON object.
    pub fn json_object() -> Self {
        Self::json_schema(r#"{"type": "object"}"#)
    }

    /// A grammar in llama.cpp's GBNF.
    pub fn gbnf(grammar: &str) -> Self {
        Self::new(Syntax::Gbnf, grammar)
    }

    /// The texts that `regex` matches whole. Its `\d` and `\w` are ASCII's.
    pub fn regex(regex: &str) -> Self {
        Self::new(Syntax::Regex, regex)
    }

    /// Exactly one of `texts`.
    pub fn choice(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(forebay_text::Grammar::choice(texts))
    }

    /// A grammar in llguidance's Lark. It may hold schemas as `%json {...}`, tokens as `<[12]>` or
    /// `<name>`, and [other grammars](Self::with) as `@name`.
    pub fn lark(grammar: &str) -> Self {
        Self::new(Syntax::Lark, grammar)
    }

    /// Makes `@name` in this Lark grammar stand for `part`.
    pub fn with(self, name: &str, part: Self) -> Self {
        Self(self.0.with(name, part.0))
    }

    /// Whether it can be enforced within `max_bytes`, as far as that does not depend on a model.
    pub fn check(&self, max_bytes: usize) -> Result<(), Error> {
        Ok(self.0.check(max_bytes)?)
    }

    /// A processor for one answer. A tokenizer's first grammar also builds its token trie.
    pub fn compile(
        &self,
        tokenizer: &Tokenizer,
        options: &GrammarOptions,
    ) -> Result<GrammarMatcher, Error> {
        Ok(GrammarMatcher(self.0.compile(&tokenizer.0, options)?))
    }

    /// A [`max_bytes`](GrammarOptions::max_bytes) for this grammar and an answer of so many tokens,
    /// to [reserve](crate::Options::reserve) before a model is loaded. Finding it takes no more than
    /// `room`.
    pub fn memory(
        &self,
        tokenizer: &Tokenizer,
        answer_tokens: usize,
        room: usize,
    ) -> Result<usize, Error> {
        Ok(self.0.memory(&tokenizer.0, answer_tokens, room)?)
    }

    fn new(syntax: Syntax, text: &str) -> Self {
        Self(forebay_text::Grammar::new(syntax, text))
    }
}

/// A compiled [`Grammar`], and how far one answer has come in it.
///
/// It outlives its tokenizer. A clone is independent, so clone a fresh one for each answer.
#[derive(Clone, Debug)]
pub struct GrammarMatcher(Matcher);

impl GrammarMatcher {
    /// Also fails its answer rather than grow in a shared heap, whose free bytes `room` gives.
    pub fn within(self, room: impl Fn() -> usize + Send + Sync + 'static) -> Self {
        Self(self.0.within(room))
    }

    /// What it holds at present, without the token trie. A clone takes no more.
    pub fn heap_bytes(&self) -> usize {
        self.0.heap_bytes()
    }
}

impl LogitsProcessor for GrammarMatcher {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        Ok(self.0.mask(logits)?)
    }

    fn accept(&mut self, token: u32) -> Result<(), ProcessorError> {
        Ok(self.0.accept(token)?)
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        self.0.forced_tokens().collect()
    }

    fn allowed_tokens(&mut self, draft: &[u32]) -> usize {
        self.0.allowed_prefix(draft)
    }

    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}
