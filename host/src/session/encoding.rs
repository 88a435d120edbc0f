//! The methods of a [`Tokenizer`] that fail with the crate's one [`Error`].

use crate::error::Error;
use crate::text::{Message, Tokenizer};

impl Tokenizer {
    /// Encodes `text` as it is, with the special tokens that this tokenizer puts around any text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.encode_framed(text)?)
    }

    /// Encodes a conversation by the model's chat template, ready for the assistant's next turn.
    ///
    /// The only special tokens are those that the template writes.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        Ok(self.encode_bare(&self.chat_template()?.render(messages)?)?)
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
            let tokens = self.encode_bare(&text[..text.floor_char_boundary(end)])?.len();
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
