//! Rebuilds a tokenizer from GGUF metadata: byte-level BPE (`gpt2`), SentencePiece (`llama`), or
//! SentencePiece's pieces with a list of merges (`gemma4`).

use forebay_checkpoint::GgufMetadata;
use tokenizers::AddedToken;
use tokenizers::normalizers::{self, NFC, Prepend, Replace};

use super::json_tables::MergeList;
use super::pre_tokenizers::PreTokenizerKind;
use crate::bpe::{MergeRule, Options};
use crate::error::TextError;
use crate::spec::{Affixes, DecodeRules, TokenizerSpec};
use crate::strings::Strings;

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";

// Token types, from the GGUF specification.
pub(super) const NORMAL: i64 = 1;
pub(super) const UNKNOWN: i64 = 2;
pub(super) const CONTROL: i64 = 3;
pub(super) const USER_DEFINED: i64 = 4;
pub(super) const UNUSED: i64 = 5;

pub(super) fn read(metadata: &GgufMetadata) -> Result<TokenizerSpec, TextError> {
    let path = &metadata.file().path;
    let tokens = read_strings(metadata, TOKENS)?;
    let types = metadata.integers(TOKEN_TYPES).map_err(TextError::unreadable)?;
    let mut types = types.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
    if types.len() != tokens.len() {
        return Err(TextError::damaged(path, format!("{TOKEN_TYPES} has the wrong length")));
    }
    if metadata.is_ollama_gemma3() {
        let scores = metadata.floats(SCORES).map_err(TextError::unreadable)?;
        super::ollama::restore_token_types(&tokens, &scores.unwrap_or_default(), &mut types);
    }

    let typed = || tokens.iter().zip(types.iter().copied());
    let added = (0..).zip(typed()).filter(|(_, (_, kind))| (UNKNOWN..=USER_DEFINED).contains(kind));
    let mut spec = TokenizerSpec {
        path: path.clone(),
        pieces: typed().map(|(piece, kind)| if kind == UNUSED { "" } else { piece }).collect(),
        rule: MergeRule::Ranked(Vec::new()),
        options: Options::default(),
        added: added
            .map(|(id, (piece, kind))| {
                (id, AddedToken::from(piece, kind != USER_DEFINED).normalized(false))
            })
            .collect(),
        normalizer: None,
        pre_tokenizer: None,
        affixes: Affixes::default(),
        decode_rules: DecodeRules::default(),
        appended_pieces: 0,
        scratch_bytes: heap_bytes(&tokens) + size_of_val(types.as_slice()),
    };
    drop(tokens);

    let adds_bos = match metadata.string("tokenizer.ggml.model").unwrap_or_default() {
        "gpt2" => read_byte_level(metadata, &mut spec)?,
        "llama" => read_sentencepiece(metadata, &types, &mut spec).map(|()| true)?,
        "gemma4" => read_gemma4(metadata, &types, &mut spec).map(|()| true)?,
        other => return Err(TextError::unsupported(path, format!("model {other:?}"))),
    };
    let affix = |name: &str, by_default: bool| {
        let is_added = metadata.boolean(&format!("tokenizer.ggml.add_{name}_token"));
        let id = metadata.integer(&format!("tokenizer.ggml.{name}_token_id"));
        let id = id.and_then(|id| u32::try_from(id).ok());
        id.filter(|_| is_added.unwrap_or(by_default)).into_iter().collect()
    };
    spec.affixes = Affixes { prefix: affix("bos", adds_bos), suffix: affix("eos", false) };
    Ok(spec)
}

/// Returns whether this kind of tokenizer starts a text with BOS by default.
fn read_byte_level(metadata: &GgufMetadata, spec: &mut TokenizerSpec) -> Result<bool, TextError> {
    let path = &metadata.file().path;
    let name = metadata.string("tokenizer.ggml.pre").unwrap_or("default");
    let kind = PreTokenizerKind::named(name)
        .ok_or_else(|| TextError::unsupported(path, format!("tokenizer.ggml.pre {name:?}")))?;
    if let Some(scheme) = metadata.string(PREPEND_SCHEME).filter(|&scheme| scheme != "never") {
        return Err(TextError::unsupported(path, format!("{PREPEND_SCHEME} {scheme:?}")));
    }

    read_merges(metadata, spec)?;
    spec.options.ignore_merges = kind.ignore_merges;
    let nfc = kind.nfc || metadata.boolean("tokenizer.ggml.normalizer.nfc") == Some(true);
    spec.normalizer = nfc.then(|| NFC.into());
    spec.pre_tokenizer = Some(kind.build().map_err(|cause| TextError::damaged(path, cause))?);
    spec.decode_rules.byte_level = true;
    Ok(kind.adds_bos)
}

fn read_sentencepiece(
    metadata: &GgufMetadata,
    types: &[i64],
    spec: &mut TokenizerSpec,
) -> Result<(), TextError> {
    let path = &metadata.file().path;
    let scores = metadata.floats(SCORES).map_err(TextError::unreadable)?;
    let scores = scores.filter(|scores| scores.len() == types.len());
    let scores = scores.ok_or_else(|| TextError::damaged(path, format!("no full {SCORES}")))?;
    spec.rule = MergeRule::Ranked(ranks(&scores, types));
    spec.options = Options {
        unknown: types.iter().position(|&kind| kind == UNKNOWN).map(|id| id as u32),
        fuse_unknown: true,
        byte_fallback: true,
        ignore_merges: false,
    };

    let leading_space = metadata.boolean("tokenizer.ggml.add_space_prefix");
    let leading_space = leading_space.unwrap_or(!metadata.is_ollama_gemma3());
    let metaspace = Replace::new(" ", "▁").map_err(|cause| TextError::damaged(path, cause))?;
    let prepend = leading_space.then(|| Prepend::new("▁".into()).into());
    let components = prepend.into_iter().chain([metaspace.into()]).collect();
    spec.normalizer = Some(normalizers::Sequence::new(components).into());
    spec.decode_rules =
        DecodeRules { byte_level: false, metaspace: true, byte_fallback: true, leading_space };

    // Phi-3's role tokens strip the white space after them (`rstrip`), which GGUF has no key for.
    if metadata.string("general.architecture") == Some("phi3") {
        for (_, token) in &mut spec.added {
            token.rstrip = !["<unk>", "<s>", "<|endoftext|>"].contains(&token.content.as_str());
        }
    }
    Ok(())
}

fn read_gemma4(
    metadata: &GgufMetadata,
    types: &[i64],
    spec: &mut TokenizerSpec,
) -> Result<(), TextError> {
    read_merges(metadata, spec)?;
    spec.options.unknown = types.iter().position(|&kind| kind == UNKNOWN).map(|id| id as u32);
    spec.options.fuse_unknown = true;
    spec.options.byte_fallback = true;
    let metaspace =
        Replace::new(" ", "▁").map_err(|cause| TextError::damaged(&spec.path, cause))?;
    spec.normalizer = Some(metaspace.into());
    spec.decode_rules = DecodeRules { metaspace: true, byte_fallback: true, ..Default::default() };
    Ok(())
}

fn read_merges(metadata: &GgufMetadata, spec: &mut TokenizerSpec) -> Result<(), TextError> {
    let path = &metadata.file().path;
    let lines = read_strings(metadata, MERGES)?;
    let text_bytes = lines.iter().map(|line| line.len().saturating_sub(1)).sum();
    let mut merges = MergeList(Strings::with_capacity(2 * lines.len(), text_bytes));
    for line in &lines {
        merges.push_joined(line).map_err(|reason| TextError::damaged(path, reason))?;
    }
    spec.scratch_bytes = spec.scratch_bytes.max(heap_bytes(&lines) + 8 * spec.pieces.len());
    drop(lines);

    spec.rule = MergeRule::Listed(merges.0);
    Ok(())
}

/// The higher a token's score, the lower its rank. Only text tokens are made by merging.
pub(super) fn ranks(scores: &[f64], types: &[i64]) -> Vec<Option<u32>> {
    let mut levels = scores.to_vec();
    levels.sort_unstable_by(|a, b| b.total_cmp(a));
    levels.dedup();
    let rank = |(id, (score, kind)): (u32, (&f64, &i64))| match *kind {
        UNKNOWN | CONTROL => None,
        // A file converted without the SentencePiece model has no real scores, but ids follow them.
        _ if levels.len() == 1 => Some(id),
        _ => Some(levels.partition_point(|level| level > score) as u32),
    };
    (0..).zip(scores.iter().zip(types)).map(rank).collect()
}

fn read_strings(metadata: &GgufMetadata, key: &str) -> Result<Vec<String>, TextError> {
    let strings = metadata.strings(key).map_err(TextError::unreadable)?;
    strings
        .filter(|strings| heap_bytes(strings) <= Strings::MAX_BYTES)
        .ok_or_else(|| TextError::damaged(&metadata.file().path, format!("no usable {key}")))
}

/// With the header and the rounding that `malloc` adds to each.
fn heap_bytes(strings: &[String]) -> usize {
    let block = |string: &String| (string.len() + 8).next_multiple_of(16).max(32);
    size_of_val(strings) + strings.iter().map(block).sum::<usize>()
}
