//! Reads Kimi's `tiktoken.model`: a line for each token, with its bytes in Base64 and its id.
//!
//! The id is also the rank by which tokens merge. How text is split is only in the model's Python
//! code, so a tokenizer of any other class is refused.

use std::collections::BTreeMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use forebay_checkpoint::read_json;
use serde::Deserialize;
use tokenizers::AddedToken;

use super::json::{in_id_order, open};
use super::json_tables::Vocab;
use super::pre_tokenizers::{KIMI, PreTokenizerKind};
use crate::bpe::{MergeRule, Options};
use crate::byte_level::character_of;
use crate::error::TextError;
use crate::spec::{Affixes, DecodeRules, TokenizerSpec};
use crate::strings::Strings;

const CLASS: &str = "TikTokenTokenizer";

pub(super) fn read(path: &Path) -> Result<TokenizerSpec, TextError> {
    let config_path = path.with_file_name("tokenizer_config.json");
    let config = read_json(&config_path).map_err(TextError::unreadable)?.unwrap_or_default();
    let class = &config["tokenizer_class"];
    let kind = PreTokenizerKind::named(KIMI).filter(|_| class == CLASS);
    let kind =
        kind.ok_or_else(|| TextError::unsupported(&config_path, format!("class {class}")))?;
    let added = BTreeMap::<u32, AddedToken>::deserialize(&config["added_tokens_decoder"]);
    let added = Vec::from_iter(added.map_err(|cause| TextError::damaged(&config_path, cause))?);

    let text =
        std::io::read_to_string(open(path)?).map_err(|cause| TextError::damaged(path, cause))?;
    let vocab = tokens(&text).map_err(|line| {
        TextError::damaged(path, format!("line {line} is not a token and its id"))
    })?;
    // The added tokens follow the last of the file's.
    let next = vocab.ids.iter().max().map(|last| last.saturating_add(1));
    if next
        .is_none_or(|next| added.iter().find(|(id, _)| *id >= next).is_some_and(|it| it.0 != next))
    {
        return Err(TextError::damaged(path, format!("it ends after {} tokens", vocab.ids.len())));
    }
    let scratch_bytes = text.len() + vocab.pieces.heap_bytes() + 8 * vocab.ids.len();
    let pieces = in_id_order(vocab, &added)
        .ok_or_else(|| TextError::damaged(path, "a token id is too large"))?;
    let mut ranks = Vec::from_iter((0..pieces.len() as u32).map(Some));
    added.iter().for_each(|&(id, _)| ranks[id as usize] = None);
    Ok(TokenizerSpec {
        path: path.into(),
        pieces,
        rule: MergeRule::Ranked(ranks),
        options: Options { ignore_merges: kind.ignore_merges, ..Options::default() },
        added,
        normalizer: None,
        pre_tokenizer: Some(kind.build().map_err(|cause| TextError::damaged(path, cause))?),
        affixes: Affixes::default(),
        decode_rules: DecodeRules { byte_level: true, ..DecodeRules::default() },
        appended_pieces: 0,
        scratch_bytes,
    })
}

/// The tokens in GPT-2's alphabet, or the number of the first bad line.
fn tokens(text: &str) -> Result<Vocab, usize> {
    let mut vocab = Vocab { pieces: Strings::default(), ids: Vec::new() };
    let lines = (1usize..).zip(text.lines().map(str::trim));
    for (number, line) in lines.filter(|(_, line)| !line.is_empty()) {
        let (bytes, id) = line.split_once(' ').ok_or(number)?;
        let bytes = BASE64_STANDARD.decode(bytes).map_err(|_| number)?;
        vocab.pieces.push(String::from_iter(bytes.into_iter().map(character_of)));
        vocab.ids.push(id.parse().map_err(|_| number)?);
    }
    Ok(vocab)
}
