//! Picks, from the names of a repository's files, the few that a model needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::error::HubError;
use super::gguf_name::GgufName;
use super::name::HubName;
use crate::error::CheckpointError;
use crate::{adapter, json};

const CONFIG: &str = "config.json";
pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const SHARD_INDEX: &str = "model.safetensors.index.json";
/// A snapshot is not whole while it lacks one of these that its repository may have.
pub(super) const TOKENIZER_FILES: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];
/// It is needed only where [`lacks_other_tokenizer`] holds.
pub(super) const SENTENCEPIECE: &str = "tokenizer.model";
const OPTIONAL_FILES: [&str; 9] = [
    "tiktoken.model",
    "added_tokens.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "encoding/encoding_dsv32.py",
    "encoding/encoding_dsv4.py",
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
    /// Among all the files of a commit.
    pub fn choose(name: &HubName, files: &[&str]) -> Result<Self, HubError> {
        refuse_adapter(name, files)?;
        Self::choose_cached(name, files, &[])
    }

    /// Among some of them. One that fits `name` worse than another of the `published` is no match.
    pub fn choose_cached(
        name: &HubName,
        files: &[&str],
        published: &[String],
    ) -> Result<Self, HubError> {
        if name.variant.is_none() && has_safetensors(files) {
            let all =
                [CONFIG, SHARD_INDEX].into_iter().chain(TOKENIZER_FILES).chain(OPTIONAL_FILES);
            let all = all.chain(lacks_other_tokenizer(files).then_some(SENTENCEPIECE));
            return Ok(Self::Safetensors {
                small_files: all.filter(|file| files.contains(file)).collect(),
            });
        }

        let present = GgufName::all(files.iter().copied());
        let all = GgufName::all(files.iter().copied().chain(published.iter().map(String::as_str)));
        let mut matches = GgufName::best_matches(&all, name.variant.as_deref());
        matches.retain(|model| present.contains(model));
        let repo = name.repo.clone();
        match (matches.as_slice(), &name.variant) {
            ([model], _) => Ok(Self::Gguf { parts: model.parts().collect() }),
            ([], None) => Err(HubError::NoWeights { repo }),
            _ if present.is_empty() => Err(HubError::NoSuchFile { repo, file: "GGUF file".into() }),
            ([], _) => Err(unclear(name, present.iter().filter_map(|it| it.parts().next()))),
            _ => Err(unclear(name, matches.iter().filter_map(|it| it.parts().next()))),
        }
    }

    /// Whether `name` means this, whatever other files the repository has.
    pub fn is_exact_match(&self, name: &HubName) -> bool {
        let gguf = GgufName::parse(self.entry()).zip(name.variant.as_deref());
        gguf.is_none_or(|(gguf, variant)| gguf.is_exact_match(variant))
    }

    /// For each model among `files`, the variant that names only that one.
    pub fn variants(files: &[&str]) -> Vec<Option<String>> {
        let ggufs = GgufName::models(&GgufName::all(files.iter().copied()));
        let first_parts = ggufs.iter().map(|model| model.parts().next());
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

/// The error that offers `files` in the place of `name`'s variant.
pub(super) fn unclear(name: &HubName, files: impl IntoIterator<Item = String>) -> HubError {
    let choices = files.into_iter().map(|file| name.with_variant(Some(file)).to_string());
    HubError::Choose { model: name.to_string(), choices: choices.collect() }
}

pub(super) fn lacks_other_tokenizer(files: &[&str]) -> bool {
    !files.contains(&"tokenizer.json") && !files.contains(&"tiktoken.model")
}

/// Refuses a name that stands for an adapter, or for safetensors with one beside them. A GGUF in an
/// adapter's repository is an export, and says for itself what it is.
pub(super) fn refuse_adapter(name: &HubName, files: &[&str]) -> Result<(), HubError> {
    let has_gguf = files.iter().any(|file| file.ends_with(".gguf"));
    let means_safetensors = name.variant.is_none() && (has_safetensors(files) || !has_gguf);
    match adapter::FILES.into_iter().find(|file| means_safetensors && files.contains(file)) {
        Some(file) => Err(HubError::Adapter { repo: name.repo.clone(), file }),
        None => Ok(()),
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
