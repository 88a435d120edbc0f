//! Reads SentencePiece's `tokenizer.model`, a `ModelProto` of `sentencepiece_model.proto`.
//!
//! Text is encoded as SentencePiece does. `tokenizer_config.json` says what transformers does around
//! that: BOS and EOS, and whether text after an added token gets a space too.

use std::io::Read;
use std::path::Path;

use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{self, Prepend, Replace};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper};

use super::added_tokens::Sidecars;
use super::gguf::{NORMAL, UNKNOWN, UNUSED, USER_DEFINED, ranks};
use super::json::{MAX_TOKENS, open};
use super::protobuf::{Field, for_each_field};
use crate::bpe::{MergeRule, Options};
use crate::error::TextError;
use crate::spec::{Affixes, DecodeRules, TokenizerSpec};

pub(super) const FILE: &str = "tokenizer.model";

/// It is read whole. Gemma's, the largest in use, has under 5 MB.
const MAX_FILE_BYTES: u64 = 64 << 20;

// Values of `TrainerSpec.model_type`.
const UNIGRAM: u64 = 1;
const BPE: u64 = 2;

/// What encoding needs of the file. GGUF has taken over its token types.
#[derive(Default)]
struct Proto<'a> {
    pieces: Vec<&'a str>,
    scores: Vec<f64>,
    types: Vec<i64>,
    model_type: u64,
    space_is_suffix: bool,
    bos: &'a str,
    eos: &'a str,
    rule_name: &'a str,
    has_rule: bool,
    adds_dummy_prefix: bool,
    removes_extra_spaces: bool,
    escapes_spaces: bool,
}

pub(super) fn read(path: &Path) -> Result<TokenizerSpec, TextError> {
    let bytes = read_whole(path)?;
    let proto = Proto::parse(&bytes)
        .ok_or_else(|| TextError::damaged(path, "not a SentencePiece model"))?;
    if let Some(what) = proto.unsupported() {
        return Err(TextError::unsupported(path, what));
    }
    let sidecars = Sidecars::beside(path)?;
    let setting = |name: &str| sidecars.config[name].as_bool();
    let leading_space = proto.adds_dummy_prefix && setting("add_prefix_space") != Some(false);
    let only_at_start = leading_space && setting("legacy") == Some(false);
    let normalizer = proto.normalizer(leading_space && !only_at_start);

    let typed = || proto.pieces.iter().copied().zip(proto.types.iter().copied());
    let added = (0..).zip(typed()).filter(|(_, (_, kind))| (UNKNOWN..=USER_DEFINED).contains(kind));
    let added =
        added.map(|(id, (piece, kind))| (id, AddedToken::from(piece, kind != USER_DEFINED)));
    let mut spec = TokenizerSpec {
        path: path.into(),
        pieces: typed().map(|(piece, kind)| if kind == UNUSED { "" } else { piece }).collect(),
        rule: MergeRule::Ranked(ranks(&proto.scores, &proto.types)),
        options: Options {
            unknown: proto.types.iter().position(|&kind| kind == UNKNOWN).map(|id| id as u32),
            fuse_unknown: true,
            byte_fallback: true,
            ignore_merges: false,
        },
        added: added.collect(),
        normalizer: Some(normalizer.map_err(|cause| TextError::damaged(path, cause))?),
        pre_tokenizer: only_at_start
            .then(|| Metaspace::new('▁', PrependScheme::First, false).into()),
        affixes: Affixes::default(),
        decode_rules: DecodeRules {
            byte_level: false,
            metaspace: true,
            byte_fallback: true,
            leading_space,
        },
        appended_pieces: 0,
        // The three lists, the sorted scores, and a second table of pieces if tokens are added.
        scratch_bytes: 2 * bytes.len() + 40 * proto.pieces.capacity(),
    };
    sidecars.add_tokens(&mut spec)?;
    // The normalizer would put its space before these too.
    spec.added.iter_mut().for_each(|(_, token)| token.normalized = false);

    let affix = |name: &str, own: &str, by_default: bool| {
        let content = sidecars.named_token(name).unwrap_or(own);
        let token = spec.added.iter().find(|(_, token)| token.content == content);
        let is_added = setting(&format!("add_{name}")).unwrap_or(by_default);
        token.filter(|_| is_added).map(|&(id, _)| id).into_iter().collect()
    };
    spec.affixes = Affixes {
        prefix: affix("bos_token", proto.bos, true),
        suffix: affix("eos_token", proto.eos, false),
    };
    Ok(spec)
}

fn read_whole(path: &Path) -> Result<Vec<u8>, TextError> {
    let unreadable = |reason: String| TextError::Unreadable { path: path.into(), reason };
    let mut file = open(path)?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_FILE_BYTES) {
        return Err(unreadable("larger than 64 MiB, the limit for a SentencePiece model".into()));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|cause| unreadable(cause.to_string()))?;
    Ok(bytes)
}

impl<'a> Proto<'a> {
    fn parse(file: &'a [u8]) -> Option<Self> {
        let mut proto = Self {
            model_type: UNIGRAM,
            bos: "<s>",
            eos: "</s>",
            adds_dummy_prefix: true,
            removes_extra_spaces: true,
            escapes_spaces: true,
            ..Self::default()
        };
        // The pieces come first, so a file that is cut between two fields lacks the last message.
        let mut is_whole = false;
        for_each_field(file, |number, field| match (number, field) {
            (1, Field::Bytes(piece)) => proto.read_piece(piece),
            (2, Field::Bytes(spec)) => proto.read_trainer_spec(spec),
            (3, Field::Bytes(spec)) => {
                is_whole = true;
                proto.read_normalizer_spec(spec)
            }
            _ => Some(()),
        })?;
        (is_whole && !proto.pieces.is_empty()).then_some(proto)
    }

    fn read_piece(&mut self, message: &'a [u8]) -> Option<()> {
        let mut piece = "";
        let mut score = 0.0;
        let mut kind = NORMAL;
        for_each_field(message, |number, field| {
            match (number, field) {
                (1, Field::Bytes(text)) => piece = str::from_utf8(text).ok()?,
                (2, Field::Fixed32(bits)) => score = f32::from_le_bytes(bits),
                (3, Field::Varint(code)) => kind = code.try_into().ok()?,
                _ => {}
            }
            Some(())
        })?;
        self.pieces.push(piece);
        self.scores.push(score.into());
        self.types.push(kind);
        (!piece.is_empty() && self.pieces.len() <= MAX_TOKENS as usize).then_some(())
    }

    fn read_trainer_spec(&mut self, message: &'a [u8]) -> Option<()> {
        for_each_field(message, |number, field| {
            match (number, field) {
                (3, Field::Varint(code)) => self.model_type = code,
                (24, Field::Varint(flag)) => self.space_is_suffix = flag != 0,
                (46, Field::Bytes(text)) => self.bos = str::from_utf8(text).ok()?,
                (47, Field::Bytes(text)) => self.eos = str::from_utf8(text).ok()?,
                _ => {}
            }
            Some(())
        })
    }

    fn read_normalizer_spec(&mut self, message: &'a [u8]) -> Option<()> {
        for_each_field(message, |number, field| {
            match (number, field) {
                (1, Field::Bytes(text)) => self.rule_name = str::from_utf8(text).ok()?,
                (2, Field::Bytes(character_map)) => self.has_rule = !character_map.is_empty(),
                (3, Field::Varint(flag)) => self.adds_dummy_prefix = flag != 0,
                (4, Field::Varint(flag)) => self.removes_extra_spaces = flag != 0,
                (5, Field::Varint(flag)) => self.escapes_spaces = flag != 0,
                _ => {}
            }
            Some(())
        })
    }

    fn unsupported(&self) -> Option<String> {
        match self.model_type {
            UNIGRAM => Some("model Unigram".into()),
            BPE if self.has_rule => Some(format!("normalization rule {:?}", self.rule_name)),
            BPE if self.space_is_suffix => Some("treat_whitespace_as_suffix".into()),
            BPE if !self.escapes_spaces => Some("escape_whitespaces of false".into()),
            BPE => None,
            other => Some(format!("model_type {other}")),
        }
    }

    /// `prepends` puts a space before each text between added tokens.
    fn normalizer(&self, prepends: bool) -> tokenizers::Result<NormalizerWrapper> {
        let mut steps: Vec<NormalizerWrapper> = Vec::new();
        if self.removes_extra_spaces {
            for (pattern, with) in [(" {2,}", " "), (r"\A | \z", "")] {
                steps.push(Replace::new(ReplacePattern::Regex(pattern.into()), with)?.into());
            }
        }
        steps.extend(prepends.then(|| Prepend::new("▁".into()).into()));
        steps.push(Replace::new(" ", "▁")?.into());
        Ok(normalizers::Sequence::new(steps).into())
    }
}
