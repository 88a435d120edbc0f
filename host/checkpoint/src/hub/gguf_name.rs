//! Finds the GGUF models that a quant tag, a folder or a file name means among a repository's files.

use std::collections::BTreeSet;

use crate::companion::{Role, is_quant_type};

/// Words before a type that make another quantization of it: `UD-Q4_K_M` is not `Q4_K_M`.
const QUALIFIERS: [&str; 4] = ["UD", "I1", "IMAT", "IMATRIX"];
const FLOAT_TYPES: [&str; 5] = ["F16", "BF16", "F32", "FP16", "FP32"];

/// `STEM.gguf`, or all of `STEM-00001-of-00003.gguf` and the other parts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GgufName<'a> {
    stem: &'a str,
    split_into: Option<u32>,
}

impl<'a> GgufName<'a> {
    pub fn parse(file: &'a str) -> Option<Self> {
        let whole = file.strip_suffix(".gguf")?;
        let number = |digits: &str| digits.parse().ok().filter(|&n| n > 0 && digits.len() == 5);
        let split = whole.rsplit_once("-of-").and_then(|(rest, count)| {
            let (stem, part) = rest.rsplit_once('-')?;
            Some(Self { stem, split_into: Some(number(part).and(number(count))?) })
        });
        Some(split.unwrap_or(Self { stem: whole, split_into: None }))
    }

    pub fn all(files: impl IntoIterator<Item = &'a str>) -> BTreeSet<Self> {
        files.into_iter().filter_map(Self::parse).collect()
    }

    /// Those that are no companions.
    pub fn models(all: &BTreeSet<Self>) -> Vec<Self> {
        let has_model = all.iter().any(|name| name.role() < Role::Head);
        let first_left_out = if has_model { Role::Head } else { Role::NoModel };
        all.iter().copied().filter(|name| name.role() < first_left_out).collect()
    }

    /// Those that `variant` fits best. A companion is found only by a variant that says what it is.
    pub fn best_matches(all: &BTreeSet<Self>, variant: Option<&str>) -> Vec<Self> {
        let mut matches = match variant {
            Some(variant) if variant.ends_with(".gguf") || Role::of(variant) == Role::Head => {
                all.iter().copied().collect()
            }
            _ => Self::models(all),
        };
        matches.retain(|name| variant.is_none_or(|variant| name.matches(variant)));
        let rank = |name: &Self| (name.role(), variant.is_some_and(|tag| !name.has_tag(tag)));
        let best = matches.iter().map(rank).min();
        matches.retain(|name| Some(rank(name)) == best);
        matches
    }

    pub fn parts(&self) -> impl Iterator<Item = String> {
        (1..=self.split_into.unwrap_or(1)).map(|part| match self.split_into {
            Some(count) => format!("{}-{part:05}-of-{count:05}.gguf", self.stem),
            None => format!("{}.gguf", self.stem),
        })
    }

    /// Whether no other file of the repository could fit `variant` better than this match.
    pub fn is_exact_match(&self, variant: &str) -> bool {
        variant.ends_with(".gguf")
            || (self.role() == Role::Model && (variant.ends_with('/') || self.has_tag(variant)))
    }

    fn role(&self) -> Role {
        Role::of(self.stem)
    }

    /// A tag matches as a whole word: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
    fn matches(&self, variant: &str) -> bool {
        if let Some(file) = GgufName::parse(variant) {
            return file == *self;
        }
        if variant.ends_with('/') {
            return self.stem.starts_with(variant);
        }
        let stem = self.stem.to_ascii_uppercase();
        stem.match_indices(&variant.to_ascii_uppercase()).any(|(at, found)| {
            !stem[..at].ends_with(char::is_alphanumeric)
                && !stem[at + found.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
        })
    }

    /// Whether `tag` is all of the name from its first type on, with that type's qualifier. A file
    /// whose own name lacks the tag goes by its folder's.
    fn has_tag(&self, tag: &str) -> bool {
        let stem = self.stem.to_ascii_uppercase();
        let tag = tag.to_ascii_uppercase();
        let tagged = stem.rsplit('/').find(|name| name.contains(&tag)).unwrap_or_default();
        let is_separator = |c: char| !c.is_alphanumeric();
        let is_type = |word: &str| is_quant_type(word) || FLOAT_TYPES.contains(&word);
        tagged.strip_suffix(&tag).is_some_and(|model| {
            let mut words = model.split(is_separator).filter(|word| !word.is_empty());
            let is_qualified = words.clone().next_back().is_some_and(|it| QUALIFIERS.contains(&it));
            !model.ends_with(char::is_alphanumeric) && !is_qualified && !words.any(is_type)
        })
    }
}
