//! Adds the tokens that only the small files beside a tokenizer list, as transformers does.
//!
//! These are `added_tokens_decoder` in `tokenizer_config.json`, or else `added_tokens.json`; and
//! then the special tokens, such as `eos_token`. As in transformers, a stated id gives only the
//! order: a text that is a token keeps its id, and any other gets the next free one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenizers::AddedToken;

use crate::config::read_or_null;
use crate::error::TextError;
use crate::spec::TokenizerSpec;

const CONFIG: &str = "tokenizer_config.json";
const DECODER: &str = "added_tokens_decoder";
const LEGACY_FILE: &str = "added_tokens.json";

/// In the order in which transformers adds them. Other keys that end in `_token` follow.
const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

/// A listed token as parsed JSON, and in the maps here.
const LISTED_TOKEN_BYTES: usize = 1536;

/// The files that say how to use a tokenizer.
pub(super) struct Sidecars {
    config_path: PathBuf,
    pub config: Value,
    /// `special_tokens_map.json`, which counts only for a config without [`DECODER`].
    special_map: Value,
}

impl Sidecars {
    pub fn beside(tokenizer: &Path) -> Result<Self, TextError> {
        let config_path = tokenizer.with_file_name(CONFIG);
        let config = read_or_null(&config_path)?;
        let special_map = match config[DECODER].is_null() {
            true => read_or_null(&tokenizer.with_file_name("special_tokens_map.json"))?,
            false => Value::Null,
        };
        Ok(Self { config_path, config, special_map })
    }

    /// The text of a special token such as `bos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        content(self.setting(name))
    }

    pub fn add_tokens(&self, spec: &mut TokenizerSpec) -> Result<(), TextError> {
        let special = self.special_tokens();
        let mut tokens = match &self.config[DECODER] {
            Value::Null => self.legacy_tokens(spec, &special)?,
            decoder => self.decoder_tokens(decoder)?,
        };
        spec.scratch_bytes += (tokens.len() + special.len()) * LISTED_TOKEN_BYTES;

        let own = spec.added.iter().map(|(_, token)| token);
        let mut known: HashSet<_> = own.chain(&tokens).map(|it| it.content.clone()).collect();
        tokens.extend(special.into_iter().filter(|token| known.insert(token.content.clone())));
        tokens.retain(|token| !token.content.is_empty());
        insert(tokens, spec);
        Ok(())
    }

    fn setting(&self, name: &str) -> &Value {
        self.special_map.get(name).unwrap_or(&self.config[name])
    }

    fn special_tokens(&self) -> Vec<AddedToken> {
        let settings = self.config.as_object().into_iter().flatten();
        let own = settings.filter(|(key, _)| key.ends_with("_token") && !NAMED.contains(&&key[..]));
        let mut entries = Vec::from(NAMED.map(|name| self.setting(name)));
        entries.extend(own.map(|(_, entry)| entry));
        for list in LISTS.iter().flat_map(|name| [&self.config[name], &self.special_map[name]]) {
            entries.extend(list.as_array().into_iter().flatten());
            entries.extend(list.as_object().into_iter().flat_map(|by_name| by_name.values()));
        }
        entries.into_iter().filter_map(|entry| token(entry, true)).collect()
    }

    fn decoder_tokens(&self, decoder: &Value) -> Result<Vec<AddedToken>, TextError> {
        let entry = |(id, entry): (&String, &Value)| {
            let mut token = token(entry, entry["special"] == true)?;
            token.special |= NAMED.iter().any(|it| self.named_token(it) == Some(&token.content));
            Some((id.parse::<u32>().ok()?, token))
        };
        let by_id: Option<BTreeMap<_, _>> =
            decoder.as_object().and_then(|entries| entries.iter().map(entry).collect());
        by_id.map(|by_id| by_id.into_values().collect()).ok_or_else(|| {
            TextError::damaged(&self.config_path, format!("{DECODER} must map ids to tokens"))
        })
    }

    /// These have no flags, so the tokenizer's own entry for an id comes first.
    fn legacy_tokens(
        &self,
        spec: &TokenizerSpec,
        special: &[AddedToken],
    ) -> Result<Vec<AddedToken>, TextError> {
        let path = self.config_path.with_file_name(LEGACY_FILE);
        let ids: Option<HashMap<String, u32>> = serde_json::from_value(read_or_null(&path)?)
            .map_err(|cause| TextError::damaged(&path, cause))?;
        let mut listed = Vec::from_iter(ids.into_iter().flatten().map(|(text, id)| (id, text)));
        listed.retain(|(id, _)| spec.added.binary_search_by_key(id, |&(id, _)| id).is_err());
        listed.sort_unstable();
        let special: HashSet<_> = special.iter().map(|token| &token.content).collect();
        Ok(listed.iter().map(|(_, text)| AddedToken::from(text, special.contains(text))).collect())
    }
}

/// A token is its text, or an object with its text and flags.
fn content(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str())
}

fn token(entry: &Value, special: bool) -> Option<AddedToken> {
    Some(AddedToken {
        content: content(entry)?.to_owned(),
        single_word: entry["single_word"] == true,
        lstrip: entry["lstrip"] == true,
        rstrip: entry["rstrip"] == true,
        normalized: entry["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}

/// Makes each of `tokens` an added token. One that is already gets the new flags, but stays special.
fn insert(tokens: Vec<AddedToken>, spec: &mut TokenizerSpec) {
    let mut ids: HashMap<Vec<u8>, Option<u32>> =
        tokens.iter().map(|token| (token.content.clone().into_bytes(), None)).collect();
    let added = spec.added.iter().rev().map(|(id, token)| (*id, token.content.as_bytes()));
    for (id, piece) in added.chain((0..).zip(spec.pieces.iter())) {
        if let Some(found) = ids.get_mut(piece) {
            found.get_or_insert(id);
        }
    }

    let mut by_id = BTreeMap::from_iter(std::mem::take(&mut spec.added));
    let mut new_pieces = Vec::new();
    for mut token in tokens {
        let id =
            *ids.entry(token.content.clone().into_bytes()).or_default().get_or_insert_with(|| {
                new_pieces.push(token.content.clone());
                (spec.pieces.len() + new_pieces.len() - 1) as u32
            });
        // One character, such as a `pad_token` of "!", is text in any answer, and must print.
        token.special &= token.content.chars().nth(1).is_some();
        token.special |= by_id.get(&id).is_some_and(|old| old.special);
        by_id.insert(id, token);
    }
    spec.added = by_id.into_iter().collect();
    spec.appended_pieces = new_pieces.len();
    if !new_pieces.is_empty() {
        spec.pieces = spec.pieces.iter().chain(new_pieces.iter().map(String::as_bytes)).collect();
    }
}
