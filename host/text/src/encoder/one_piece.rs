//! Normalizes and splits a whole text with the `tokenizers` crate, which knows every component but
//! keeps offsets for each byte of each word.

use tokenizers::models::wordlevel::WordLevel;
use tokenizers::{
    AddedToken, AddedVocabulary, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizer,
    PreTokenizerWrapper,
};

use super::WordEncoder;
use crate::error::TextError;

/// What the crate takes when each byte is a word.
const BYTES_PER_BYTE: usize = 512;

pub(crate) struct OnePiece {
    /// It numbers the added tokens from 0, and `added_ids` has their real ids.
    added: AddedVocabulary,
    added_ids: Vec<u32>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
}

impl OnePiece {
    pub(super) fn new(
        tokens: Vec<(u32, AddedToken)>,
        normalizer: Option<NormalizerWrapper>,
        pre_tokenizer: Option<PreTokenizerWrapper>,
    ) -> tokenizers::Result<Self> {
        let mut added = AddedVocabulary::new();
        let each = tokens.iter().map(|(_, token)| token.clone());
        added.add_tokens(each, &WordLevel::default(), normalizer.as_ref())?;
        let mut added_ids = vec![0; tokens.len()];
        for (id, token) in tokens {
            if let Some(&number) = added.get_vocab().get(&token.content) {
                added_ids[number as usize] = id;
            }
        }
        Ok(Self { added, added_ids, normalizer, pre_tokenizer })
    }

    pub(super) fn encode(
        &self,
        mut pieces: impl Iterator<Item = String>,
        last: &str,
        to: &mut WordEncoder<'_>,
    ) -> Result<(), TextError> {
        let mut text = String::new();
        let mut append = |piece: &str| {
            let what = "the text, which this tokenizer takes only in one piece,";
            to.meter.charge(piece.len().saturating_mul(BYTES_PER_BYTE), what)?;
            text.push_str(piece);
            Ok::<_, TextError>(())
        };
        pieces.try_for_each(|piece| append(&piece))?;
        append(last)?;
        let mut words = self.added.extract_and_normalize(self.normalizer.as_ref(), &text);
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer
                .pre_tokenize(&mut words)
                .map_err(|cause| TextError::Encoding { reason: cause.to_string() })?;
        }
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::Byte) {
            match added {
                Some(added) => {
                    added.iter().try_for_each(|it| to.push_added(self.added_ids[it.id as usize]))?
                }
                None => to.push(word, true)?,
            }
        }
        Ok(())
    }
}
