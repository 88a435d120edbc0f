//! Picks, from the names of a repository's files, the few that a model needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::error::HubError;
use super::name::HubName;
use crate::error::CheckpointError;
use crate::json;

const CONFIG: &str = "config.json";
pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const SHARD_INDEX: &str = "model.safetensors.index.json";
/// A snapshot is not whole while it lacks one of these that its repository may have.
pub(super) const TOKENIZER_FILES: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];
const OPTIONAL_FILES: [&str; 6] = [
    "tiktoken.model",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];

pub(super) enum Selection {
    Safetensors {
        small_files: Vec<&'static str>,
    },
    /// Every part, in order.
    Gguf {
        parts: Vec<String>,
    },
}

impl Selection {
    pub fn choose(name: &HubName, files: &[&str]) -> Result<Self, HubError> {
        if name.variant.is_none() && has_safetensors(files) {
            let all =
                [CONFIG, SHARD_INDEX].into_iter().chain(TOKENIZER_FILES).chain(OPTIONAL_FILES);
            return Ok(Self::Safetensors {
                small_files: all.filter(|file| files.contains(file)).collect(),
            });
        }

        let models: BTreeSet<_> = files.iter().filter_map(|file| GgufName::parse(file)).collect();
        let matches: Vec<_> =
            models.iter().filter(|model| model.matches(name.variant.as_deref())).collect();
        let repo = name.repo.clone();
        match (matches.as_slice(), &name.variant) {
            ([model], _) => Ok(Self::Gguf { parts: model.parts().collect() }),
            ([], None) => Err(HubError::NoWeights { repo }),
            _ if models.is_empty() => Err(HubError::NoSuchFile { repo, file: "GGUF file".into() }),
            _ => {
                let offered = if matches.is_empty() { models.iter().collect() } else { matches };
                let first_parts = offered.iter().filter_map(|model| model.parts().next());
                let choices = first_parts.map(|file| format!("{repo}:{file}")).collect();
                Err(HubError::Choose { model: name.to_string(), choices })
            }
        }
    }

    /// For each model among `files`, the variant that names only that one.
    pub fn variants(files: &[&str]) -> Vec<Option<String>> {
        let ggufs: BTreeSet<_> = files.iter().filter_map(|file| GgufName::parse(file)).collect();
        let ggufs = ggufs.iter().filter(|model| model.matches(None));
        let first_parts = ggufs.map(|model| model.parts().next());
        has_safetensors(files).then_some(None).into_iter().chain(first_parts).collect()
    }

    pub fn small_files(&self) -> &[&'static str] {
        match self {
            Self::Safetensors { small_files } => small_files,
            Self::Gguf { .. } => &[],
        }
    }

    /// The files that hold tensors. The shards of a sharded model are those that `index` names.
    pub fn weights(&self, index: &Path) -> Result<Vec<String>, HubError> {
        match self {
            Self::Gguf { parts } => Ok(parts.clone()),
            _ if self.small_files().contains(&SHARD_INDEX) => {
                read_shard_names(index).map_err(|cause| HubError::BadIndex {
                    path: index.into(),
                    reason: cause.reason.to_string(),
                })
            }
            Self::Safetensors { .. } => Ok(vec![SINGLE_FILE.into()]),
        }
    }

    /// What the checkpoint's reader opens, relative to the snapshot.
    pub fn entry(&self) -> &str {
        match self {
            Self::Safetensors { .. } => "",
            Self::Gguf { parts } => &parts[0],
        }
    }
}

fn has_safetensors(files: &[&str]) -> bool {
    files.contains(&CONFIG) && (files.contains(&SINGLE_FILE) || files.contains(&SHARD_INDEX))
}

fn read_shard_names(index: &Path) -> Result<Vec<String>, CheckpointError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = json::read_as(index)?;
    Ok(BTreeSet::from_iter(index.weight_map.into_values()).into_iter().collect())
}

/// `STEM.gguf`, or all of `STEM-00001-of-00003.gguf` and the other parts.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GgufName<'a> {
    stem: &'a str,
    split_into: Option<u32>,
}

impl<'a> GgufName<'a> {
    fn parse(file: &'a str) -> Option<Self> {
        let whole = file.strip_suffix(".gguf")?;
        let number = |digits: &str| digits.parse().ok().filter(|&n| n > 0 && digits.len() == 5);
        let split = whole.rsplit_once("-of-").and_then(|(rest, count)| {
            let (stem, part) = rest.rsplit_once('-')?;
            Some(Self { stem, split_into: Some(number(part).and(number(count))?) })
        });
        Some(split.unwrap_or(Self { stem: whole, split_into: None }))
    }

    fn parts(&self) -> impl Iterator<Item = String> {
        (1..=self.split_into.unwrap_or(1)).map(|part| match self.split_into {
            Some(count) => format!("{}-{part:05}-of-{count:05}.gguf", self.stem),
            None => format!("{}.gguf", self.stem),
        })
    }

    /// A file name matches itself, and a type matches as a whole word: `F16` is not in `BF16`, nor
    /// `Q4_K` in `Q4_K_M`. Vision projectors and importance matrices match only by name.
    fn matches(&self, variant: Option<&str>) -> bool {
        if let Some(file) = variant.and_then(GgufName::parse) {
            return file == *self;
        }
        let stem = self.stem.to_ascii_uppercase();
        let has_word = |word: &str| {
            stem.match_indices(&word.to_ascii_uppercase()).any(|(at, found)| {
                !stem[..at].ends_with(char::is_alphanumeric)
                    && !stem[at + found.len()..]
                        .starts_with(|c: char| c.is_alphanumeric() || c == '_')
            })
        };
        let base = stem.rsplit('/').next().unwrap_or_default();
        !base.contains("MMPROJ") && !base.starts_with("IMATRIX") && variant.is_none_or(has_word)
    }
}
