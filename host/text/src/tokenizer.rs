//! Turns text and conversations into token ids.

use std::fmt;

use forebay_checkpoint::Checkpoint;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::{
    AddedVocabulary, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizer,
    PreTokenizerWrapper,
};

use super::bpe::Bpe;
use super::chat::ChatTemplate;
use super::config::Config;
use super::memory::TrimOnDrop;
use super::source::{Frame, Source};
use super::{Message, TextError, Vocabulary};

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    /// Finds the added tokens in a text. It numbers them from 0, and `added_ids` has their real ids.
    added: AddedVocabulary,
    added_ids: Vec<u32>,
    normalizer: Option<NormalizerWrapper>,
    word_splitter: Option<PreTokenizerWrapper>,
    bpe: Bpe,
    frame: Frame,
    config: Config,
    vocabulary: Vocabulary,
    /// Last, so that it is dropped after the tables.
    _trim: TrimOnDrop,
}

impl Tokenizer {
    /// Loads the tokenizer inside a GGUF, or else the `tokenizer.json` beside the weights.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, TextError> {
        let _trim_scratch = TrimOnDrop;
        let source = Source::read(checkpoint)?;
        let vocabulary = Vocabulary::new(&source);
        let Source { path, pieces, rule, options, normalizer, word_splitter, frame, .. } = source;
        let bpe = Bpe::new(pieces, rule, options).map_err(|why| TextError::damaged(&path, why))?;

        let mut added = AddedVocabulary::new();
        let tokens = source.added.iter().map(|(_, token)| token.clone());
        added
            .add_tokens(tokens, &WordLevel::default(), normalizer.as_ref())
            .map_err(|cause| TextError::damaged(&path, cause))?;
        let mut added_ids = vec![0; source.added.len()];
        for (id, token) in source.added {
            if let Some(&number) = added.get_vocab().get(&token.content) {
                added_ids[number as usize] = id;
            }
        }

        let config = Config::read(checkpoint, &bpe)?;
        Ok(Self {
            added,
            added_ids,
            normalizer,
            word_splitter,
            bpe,
            frame,
            config,
            vocabulary,
            _trim: TrimOnDrop,
        })
    }

    /// With the special tokens that this tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, TextError> {
        Ok([self.frame.before.as_slice(), &self.encode_bare(text)?, &self.frame.after].concat())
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

    pub fn chat_template(&self) -> Result<&ChatTemplate, TextError> {
        self.config.template.as_ref().ok_or(TextError::NoChatTemplate)
    }

    /// With no special tokens but those that `text` spells.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let mut words = self.added.extract_and_normalize(self.normalizer.as_ref(), text);
        if let Some(splitter) = &self.word_splitter {
            splitter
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
