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

    /// Refuses a text that is far longer than `context` tokens, from its start alone: encoding takes
    /// a hundred times the size of a text.
    #[cfg(feature = "cli")]
    pub(crate) fn check_not_far_beyond(&self, text: &str, context: usize) -> Result<(), Error> {
        /// A shorter start saves too little.
        const FIRST_BYTES: usize = 64 << 10;
        /// A word that is cut may take more tokens than the whole of it.
        const CUT_TOKENS: usize = 1024;
        let mut end = FIRST_BYTES.max(context);
        while end <= text.len() / 2 {
            let tokens = self.0.encode_bare(&text[..text.floor_char_boundary(end)])?.len();
            if tokens > context + CUT_TOKENS {
                return Err(Error::usage(format!(
                    "the prompt's first {end} bytes are {tokens} tokens, which do not fit in the \
                     model's context of {context}\nshorten the prompt"
                )));
            }
            end *= 2;
        }
        Ok(())
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
