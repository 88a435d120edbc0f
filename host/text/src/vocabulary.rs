//! Streaming detokenization: turns tokens back into text, one at a time, from a table of the bytes
//! of each.

use std::fmt;
use std::sync::Arc;

use crate::byte_level::byte_of;
use crate::harmony::{Harmony, Markers};
use crate::spec::{DecodeRules, TokenizerSpec};
use crate::strings::Strings;

/// What each token prints. It is small, and its clones share one table.
#[derive(Clone)]
pub struct Vocabulary {
    printed: Arc<Strings>,
    special: Arc<SpecialTokens>,
    leading_space: bool,
    harmony: Option<Markers>,
}

/// The names of the special tokens, in the order of their ids.
struct SpecialTokens {
    ids: Box<[u32]>,
    names: Strings,
}

impl Vocabulary {
    pub(crate) fn new(spec: &TokenizerSpec) -> Self {
        let printed = (0..).zip(spec.pieces.iter()).map(|(id, piece)| {
            let added = spec.added.binary_search_by_key(&id, |&(id, _)| id);
            match added.map(|at| spec.added[at].1.special) {
                Ok(true) => Vec::new(),
                // An added token is stored as plain text, even in a byte-level vocabulary.
                Ok(false) => {
                    piece_bytes(piece, DecodeRules { byte_level: false, ..spec.decode_rules })
                }
                Err(_) => piece_bytes(piece, spec.decode_rules),
            }
        });
        let special = spec.added.iter().filter(|(_, token)| token.special);
        let ids: Box<[u32]> = special.map(|&(id, _)| id).collect();
        let names = ids.iter().map(|&id| spec.pieces.get(id)).collect();
        Self {
            printed: Arc::new(printed.collect()),
            special: Arc::new(SpecialTokens { ids, names }),
            leading_space: spec.decode_rules.leading_space,
            harmony: Markers::of(spec),
        }
    }

    /// A decoder for a text that starts with its first token, such as an answer in a chat.
    ///
    /// gpt-oss's channels come out as other models write them: reasoning inside `<think>`, and a
    /// call inside `<tool_call>`.
    pub fn decoder(&self) -> Decoder {
        let harmony = self.harmony.map(Harmony::new);
        Decoder { strips_space: self.leading_space, harmony, ..self.continuing_decoder() }
    }

    /// A decoder for tokens that go on from a raw prompt.
    ///
    /// SentencePiece starts a text with a space that is not printed. Here a first space is real.
    pub fn continuing_decoder(&self) -> Decoder {
        Decoder {
            vocabulary: self.clone(),
            pending: Vec::new(),
            strips_space: false,
            harmony: None,
        }
    }

    /// The bytes of `token`: none for a special token or an unknown id.
    #[doc(hidden)] // For `forebay`, which re-exports this type but does not promise this method.
    pub fn printed(&self, token: u32) -> &[u8] {
        self.printed.get(token)
    }

    /// The bytes that `token` stands for: those that it prints, or a special token's name. An
    /// unknown id has none.
    pub fn spelling(&self, token: u32) -> &[u8] {
        match self.special.ids.binary_search(&token) {
            Ok(index) => self.special.names.get(index as u32),
            Err(_) => self.printed.get(token),
        }
    }

    pub(crate) fn token_count(&self) -> usize {
        self.printed.len()
    }

    /// Whether [`decoder`](Self::decoder) leaves out a first space.
    pub(crate) fn strips_space(&self) -> bool {
        self.leading_space
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let SpecialTokens { ids, names } = &*self.special;
        self.printed.heap_bytes() + names.heap_bytes() + size_of_val(&**ids)
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vocabulary").field("tokens", &self.printed.len()).finish_non_exhaustive()
    }
}

/// Decodes a stream of tokens. Its chunks, joined, are the text of all the tokens.
///
/// Special tokens and unknown ids print nothing. Bytes that form no character print as U+FFFD.
#[derive(Clone, Debug)]
pub struct Decoder {
    vocabulary: Vocabulary,
    /// The start of a character whose other bytes may come with the next token.
    pending: Vec<u8>,
    strips_space: bool,
    harmony: Option<Harmony>,
}

impl Decoder {
    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        let mut bytes = self.vocabulary.printed.get(token);
        if !bytes.is_empty() && std::mem::take(&mut self.strips_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend_from_slice(bytes);

        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.pending.len() - if is_incomplete { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(self.pending.drain(..whole).as_slice()).into_owned();
        match &mut self.harmony {
            Some(harmony) => harmony.push(token, text),
            None => text,
        }
    }

    /// What is left when the tokens end: U+FFFD if they ended inside a character.
    pub fn finish(&mut self) -> String {
        let rest = String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned();
        rest + self.harmony.as_mut().map_or("", Harmony::close)
    }
}

/// The bytes that a piece stands for.
fn piece_bytes(piece: &[u8], decode_rules: DecodeRules) -> Vec<u8> {
    let text = String::from_utf8_lossy(piece);
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    let digits = digits.filter(|digits| decode_rules.byte_fallback && digits.len() == 2);
    if let Some(byte) = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        vec![byte]
    } else if decode_rules.byte_level {
        text.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| piece.into())
    } else if decode_rules.metaspace {
        text.replace('▁', " ").into()
    } else {
        piece.into()
    }
}
