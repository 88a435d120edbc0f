//! The tokenizer: added tokens, normalizer, pre-tokenizer, BPE and post-processor, in that order.

use std::fmt;

use forebay_checkpoint::Checkpoint;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::{
    AddedVocabulary, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizer,
    PreTokenizerWrapper,
};

use crate::bpe::Bpe;
use crate::chat::{ChatTemplate, Message};
use crate::config::Config;
use crate::error::TextError;
use crate::formats;
use crate::memory::TrimOnDrop;
use crate::spec::{Affixes, TokenizerSpec};
use crate::vocabulary::Vocabulary;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    /// Finds the added tokens in a text. It numbers them from 0, and `added_ids` has their real
    /// ids.
    added: AddedVocabulary,
    added_ids: Vec<u32>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    bpe: Bpe,
    affixes: Affixes,
    config: Config,
    vocabulary: Vocabulary,
    /// Last, so that it is dropped after the tables.
    _trim: TrimOnDrop,
}

impl Tokenizer {
    /// Loads the tokenizer inside a GGUF, or else the `tokenizer.json` beside the weights.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, TextError> {
        let _trim_scratch = TrimOnDrop;
        let spec = formats::read(checkpoint)?;
        let vocabulary = Vocabulary::new(&spec);
        let TokenizerSpec {
            path, pieces, rule, options, normalizer, pre_tokenizer, affixes, ..
        } = spec;
        let bpe = Bpe::new(pieces, rule, options).map_err(|why| TextError::damaged(&path, why))?;

        let mut added = AddedVocabulary::new();
        let tokens = spec.added.iter().map(|(_, token)| token.clone());
        added
            .add_tokens(tokens, &WordLevel::default(), normalizer.as_ref())
            .map_err(|cause| TextError::damaged(&path, cause))?;
        let mut added_ids = vec![0; spec.added.len()];
        for (id, token) in spec.added {
            if let Some(&number) = added.get_vocab().get(&token.content) {
                added_ids[number as usize] = id;
            }
        }

        let config = Config::read(checkpoint, &bpe)?;
        Ok(Self {
            added,
            added_ids,
            normalizer,
            pre_tokenizer,
            bpe,
            affixes,
            config,
            vocabulary,
            _trim: TrimOnDrop,
        })
    }

    /// Encodes `text` with the special tokens that this tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, TextError> {
        Ok([self.affixes.prefix.as_slice(), &self.encode_bare(text)?, &self.affixes.suffix]
            .concat())
    }

    /// A conversation by the model's chat template, ready for the assistant's next turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, TextError> {
        self.encode_bare(&self.chat_template()?.render(messages)?)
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

    /// Encodes `text` with no special tokens but those written in it.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let mut words = self.added.extract_and_normalize(self.normalizer.as_ref(), text);
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer
                .pre_tokenize(&mut words)
                .map_err(|cause| TextError::Encoding { reason: cause.to_string() })?;
        }
        let mut tokens = Vec::new();
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::Byte) {
            match added {
                Some(added) => tokens.extend(added.iter().map(|it| self.added_ids[it.id as usize])),
                None => self.bpe.encode(word, &mut tokens),
            }
        }
        Ok(tokens)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocabulary", &self.vocabulary).finish_non_exhaustive()
    }
}
