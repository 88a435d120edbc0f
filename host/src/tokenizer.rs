//! The library's tokenizer, which fails with the crate's one [`Error`].

use forebay_text::{Message, Vocabulary};

use crate::error::Error;

/// A model's tokenizer and chat template.
pub struct Tokenizer(pub(crate) forebay_text::Tokenizer);

impl Tokenizer {
    /// Encodes `text` as it is, with the special tokens that this tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.0.encode(text)?)
    }

    /// Encodes a conversation by the model's chat template, ready for the assistant's next turn.
    ///
    /// The only special tokens are those that the template writes.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        Ok(self.0.encode_chat(messages)?)
    }

    /// Whether the model has a template for [`encode_chat`](Self::encode_chat). Base models do not.
    pub fn has_chat_template(&self) -> bool {
        self.0.has_chat_template()
    }

    /// The table that turns tokens back into text. It stays valid when the tokenizer is dropped.
    pub fn vocabulary(&self) -> Vocabulary {
        self.0.vocabulary()
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
