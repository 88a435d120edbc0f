//! Reads `tokenizer.json` as a stream, so that neither the file nor a tree of it is ever in memory.
//!
//! Truncation and padding are not read: a prompt is never cut. Nor is dropout, which is for
//! training.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use forebay_checkpoint::stream_json;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use super::added_tokens::Sidecars;
use super::json_tables::{MergeList, Vocab};
use crate::bpe::{MergeRule, Options};
use crate::error::TextError;
use crate::spec::{Affixes, DecodeRules, TokenizerSpec};
use crate::strings::Strings;

/// Sixteen times the largest vocabulary in use. A table has an entry for every id up to its last.
pub(super) const MAX_TOKENS: u32 = 1 << 22;

#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    added_tokens: Vec<NumberedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    model: Model,
}

#[derive(Deserialize)]
struct NumberedToken {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

#[derive(Deserialize)]
struct Model {
    r#type: Option<String>,
    vocab: Vocab,
    merges: Option<MergeList>,
    unk_token: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

pub(super) fn read(path: &Path) -> Result<TokenizerSpec, TextError> {
    let Document { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model } =
        parse(path)?;
    let Some(MergeList(halves)) = model.merges else {
        let kind = model.r#type.as_deref().unwrap_or("without merges");
        return Err(TextError::unsupported(path, format!("model {kind}")));
    };
    let mut affixes = model.continuing_subword_prefix.iter().chain(&model.end_of_word_suffix);
    if let Some(affix) = affixes.find(|affix| !affix.is_empty()) {
        return Err(TextError::unsupported(path, format!("word marker {affix:?}")));
    }

    let mut added: Vec<_> = added_tokens.into_iter().map(|it| (it.id, it.token)).collect();
    added.sort_by_key(|&(id, _)| id);
    let scratch_bytes = model.vocab.pieces.heap_bytes() + 8 * model.vocab.ids.len();
    let pieces = in_id_order(model.vocab, &added)
        .ok_or_else(|| TextError::damaged(path, format!("a token id is over {MAX_TOKENS}")))?;
    let id_of = |name: String| pieces.iter().position(|piece| piece == name.as_bytes());
    let options = Options {
        unknown: model.unk_token.and_then(id_of).map(|id| id as u32),
        fuse_unknown: model.fuse_unk.unwrap_or(false),
        byte_fallback: model.byte_fallback.unwrap_or(false),
        ignore_merges: model.ignore_merges.unwrap_or(false),
    };

    let mut affixes = Affixes::default();
    let mut decode_rules = DecodeRules::default();
    for component in components(&post_processor, "processors") {
        let unsupported = || TextError::unsupported(path, format!("post_processor {component}"));
        read_post_processor(component, &mut affixes).ok_or_else(unsupported)?;
    }
    for component in components(&decoder, "decoders") {
        let unsupported = || TextError::unsupported(path, format!("decoder {component}"));
        read_decoder(component, &mut decode_rules).ok_or_else(unsupported)?;
    }
    let mut spec = TokenizerSpec {
        path: path.into(),
        pieces,
        rule: MergeRule::Listed(halves),
        options,
        added,
        normalizer,
        pre_tokenizer,
        affixes,
        decode_rules,
        appended_pieces: 0,
        scratch_bytes,
    };
    Sidecars::beside(path)?.add_tokens(&mut spec)?;
    Ok(spec)
}

fn parse(path: &Path) -> Result<Document, TextError> {
    serde_json::from_reader(stream_json(open(path)?)).map_err(|cause| match cause.is_io() {
        true => {
            TextError::Unreadable { path: path.into(), reason: io::Error::from(cause).to_string() }
        }
        false => TextError::damaged(path, cause),
    })
}

/// Opens a text file, past any byte-order mark.
pub(super) fn open(path: &Path) -> Result<File, TextError> {
    let unreadable = |reason: String| TextError::Unreadable { path: path.into(), reason };
    // Asked before opening, because opening a pipe waits for a writer.
    let metadata = path.metadata().map_err(|cause| unreadable(cause.to_string()))?;
    if !metadata.is_file() || metadata.len() > Strings::MAX_BYTES as u64 {
        return Err(unreadable("not a regular file of at most 1 GiB".into()));
    }
    let open = || {
        let mut file = File::open(path)?;
        let mut start = [0; 3];
        if file.read_exact(&mut start).is_err() || start != "\u{feff}".as_bytes() {
            file.rewind()?;
        }
        Ok(file)
    };
    open().map_err(|cause: io::Error| unreadable(cause.to_string()))
}

pub(super) fn in_id_order(vocab: Vocab, added: &[(u32, AddedToken)]) -> Option<Strings> {
    let Vocab { mut pieces, mut ids } = vocab;
    for (id, token) in added {
        pieces.push(&token.content);
        ids.push(*id);
    }
    let last = Some(ids.iter().max().map_or(0, |&id| id)).filter(|&id| id <= MAX_TOKENS)?;
    let mut entries = vec![u32::MAX; last as usize + 1];
    for (entry, id) in (0..).zip(ids) {
        entries[id as usize] = entry;
    }
    Some(entries.into_iter().map(|entry| pieces.get(entry)).collect())
}

/// A stage's components: none, itself, or the list under `key` of a `Sequence`.
fn components<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(inner) => inner.iter().flat_map(|component| components(component, key)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn read_post_processor(component: &Value, affixes: &mut Affixes) -> Option<()> {
    let (before, after): (Vec<u32>, Vec<u32>) = match component["type"].as_str()? {
        "ByteLevel" => return Some(()),
        "RobertaProcessing" | "BertProcessing" => {
            let id = |key: &str| u32::deserialize(&component[key][1]).ok();
            (vec![id("cls")?], vec![id("sep")?])
        }
        "TemplateProcessing" => {
            let items = component["single"].as_array()?;
            let text = items.iter().position(|item| item["Sequence"].is_object())?;
            let ids = |items: &[Value]| {
                let each = items.iter().map(|item| {
                    let name = item["SpecialToken"]["id"].as_str()?;
                    Vec::<u32>::deserialize(&component["special_tokens"][name]["ids"]).ok()
                });
                Some(each.collect::<Option<Vec<_>>>()?.concat())
            };
            (ids(&items[..text])?, ids(&items[text + 1..])?)
        }
        _ => return None,
    };
    affixes.prefix.splice(..0, before);
    affixes.suffix.extend(after);
    Some(())
}

fn read_decoder(component: &Value, decode_rules: &mut DecodeRules) -> Option<()> {
    match component["type"].as_str()? {
        "Fuse" => {}
        "ByteLevel" => decode_rules.byte_level = true,
        "ByteFallback" => decode_rules.byte_fallback = true,
        "Replace" if component["pattern"]["String"] == "▁" && component["content"] == " " => {
            decode_rules.metaspace = true;
        }
        "Strip"
            if component["content"] == " " && component["start"] == 1 && component["stop"] == 0 =>
        {
            decode_rules.leading_space = true;
        }
        "Metaspace" if component["replacement"] == "▁" => {
            decode_rules.metaspace = true;
            decode_rules.leading_space =
                component["prepend_scheme"] != "never" && component["add_prefix_space"] != false;
        }
        _ => return None,
    }
    Some(())
}
