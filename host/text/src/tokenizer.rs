//! The tokenizer: added tokens, normalizer, pre-tokenizer, BPE and post-processor, in that order.

use std::sync::{Arc, OnceLock};
use std::{fmt, iter};

use forebay_checkpoint::Checkpoint;

use crate::bpe::Bpe;
use crate::chat::{ChatTemplate, Message};
use crate::config::Config;
use crate::encoder::{Encoder, Overflow, WordEncoder};
use crate::error::TextError;
use crate::formats;
use crate::grammar::TokenTrie;
use crate::limits::Limits;
use crate::memory::TrimOnDrop;
use crate::spec::{Affixes, TokenizerSpec};
use crate::vocabulary::Vocabulary;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    pub(crate) encoder: Encoder,
    pub(crate) bpe: Bpe,
    affixes: Affixes,
    config: Config,
    vocabulary: Vocabulary,
    /// The added tokens that print.
    added_text_tokens: Vec<u32>,
    /// Built for the first grammar.
    trie: OnceLock<Arc<TokenTrie>>,
    /// Last, so that it is dropped after the tables.
    _trim: TrimOnDrop,
}

impl Tokenizer {
    /// Loads the tokenizer inside a GGUF, or else the one beside the weights.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, TextError> {
        Self::load_for(checkpoint, usize::MAX)
    }

    /// The same for a model with so many `embeddings`. A token that only a file beside the tokenizer
    /// lists stays plain text if it would have none.
    pub fn load_for(checkpoint: &Checkpoint, embeddings: usize) -> Result<Self, TextError> {
        let _trim_scratch = TrimOnDrop;
        let mut spec = formats::read(checkpoint)?;
        let usable = embeddings.max(spec.pieces.len() - spec.appended_pieces);
        spec.added.retain(|&(id, _)| (id as usize) < usable);
        let vocabulary = Vocabulary::new(&spec);
        let TokenizerSpec {
            path, pieces, rule, options, normalizer, pre_tokenizer, affixes, ..
        } = spec;
        let bpe = Bpe::new(pieces, rule, options).map_err(|why| TextError::damaged(&path, why))?;

        let added = spec.added.iter().map(|&(id, _)| id);
        let added_text_tokens = added.filter(|&id| !vocabulary.printed(id).is_empty()).collect();
        let encoder = Encoder::new(spec.added, normalizer, pre_tokenizer)
            .map_err(|cause| TextError::damaged(&path, cause))?;
        let config = Config::read(checkpoint, &bpe)?;
        Ok(Self {
            encoder,
            bpe,
            affixes,
            config,
            vocabulary,
            added_text_tokens,
            trie: OnceLock::new(),
            _trim: TrimOnDrop,
        })
    }

    /// Encodes `text` with the special tokens that this tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, TextError> {
        self.encode_within(text, Limits::NONE)
    }

    /// As [`encode`](Self::encode), or a refusal as soon as a limit is reached.
    pub fn encode_within(&self, text: &str, limits: Limits) -> Result<Vec<u32>, TextError> {
        self.encode_between(&self.affixes, iter::empty(), text, limits, Overflow::Refuse)
    }

    /// As [`encode_within`](Self::encode_within), for the text that `pieces` make. It takes no more
    /// of them once it has reached the limit.
    pub fn encode_stream<E: From<TextError>>(
        &self,
        pieces: impl Iterator<Item = Result<String, E>>,
        limits: Limits,
        overflow: Overflow,
    ) -> Result<Vec<u32>, E> {
        let mut failure = None;
        let pieces = pieces.map_while(|piece| piece.map_err(|error| failure = Some(error)).ok());
        let ids = self.encode_between(&self.affixes, pieces, "", limits, overflow);
        failure.map_or_else(|| Ok(ids?), Err)
    }

    /// Encodes `text` with no special tokens but those written in it.
    pub fn encode_bare(&self, text: &str, limits: Limits) -> Result<Vec<u32>, TextError> {
        self.encode_between(&Affixes::default(), iter::empty(), text, limits, Overflow::Refuse)
    }

    /// A conversation by the model's chat template, ready for the assistant's next turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, TextError> {
        self.encode_chat_within(messages, Limits::NONE)
    }

    /// As [`encode_chat`](Self::encode_chat), or a refusal as soon as a limit is reached.
    pub fn encode_chat_within(
        &self,
        messages: &[Message],
        limits: Limits,
    ) -> Result<Vec<u32>, TextError> {
        let prompt = self.chat_template()?.render(messages, limits)?;
        self.encode_bare(&prompt, limits.less(prompt.capacity(), "the prompt")?)
    }

    /// Whether the model has a template for [`encode_chat`](Self::encode_chat). Base models do not.
    pub fn has_chat_template(&self) -> bool {
        self.config.template.is_some()
    }

    /// The table that turns tokens back into text. It stays valid when the tokenizer is dropped.
    pub fn vocabulary(&self) -> Vocabulary {
        self.vocabulary.clone()
    }

    /// The tokens that end an answer, as far as the tokenizer's files say.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.config.stop_tokens
    }

    /// The model's chat template, or the error that it has none.
    pub fn chat_template(&self) -> Result<&ChatTemplate, TextError> {
        self.config.template.as_ref().ok_or(TextError::NoChatTemplate)
    }

    /// With tools, the template named `tool_use` comes first.
    pub fn chat_template_for(&self, has_tools: bool) -> Result<&ChatTemplate, TextError> {
        let named = self.config.tool_template.as_ref().filter(|_| has_tools);
        named.map_or_else(|| self.chat_template(), Ok)
    }

    pub(crate) fn added_text_tokens(&self) -> &[u32] {
        &self.added_text_tokens
    }

    pub(crate) fn trie(&self) -> &Arc<TokenTrie> {
        self.trie
            .get_or_init(|| Arc::new(TokenTrie::new(self.vocabulary(), &self.added_text_tokens)))
    }

    fn encode_between(
        &self,
        affixes: &Affixes,
        pieces: impl Iterator<Item = String>,
        last: &str,
        limits: Limits,
        overflow: Overflow,
    ) -> Result<Vec<u32>, TextError> {
        let mut words = WordEncoder::new(&self.bpe, limits, overflow)?;
        let outcome = words
            .push_ids(&affixes.prefix)
            .and_then(|()| self.encoder.encode(pieces, last, &mut words))
            .and_then(|()| words.push_ids(&affixes.suffix));
        match outcome {
            Err(TextError::TooManyTokens { .. }) if overflow == Overflow::KeepStart => {}
            outcome => outcome?,
        }
        Ok(words.into_ids())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocabulary", &self.vocabulary).finish_non_exhaustive()
    }
}
