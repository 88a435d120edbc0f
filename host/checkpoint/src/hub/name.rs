//! Tells a hub name from a mistyped path, and a safe file name from one that leaves its folder.

use std::fmt;
use std::path::Path;

use super::error::HubError;

/// `owner/name`, with an optional `:Q4_K_M` or `:file.gguf`.
#[derive(Debug, PartialEq)]
pub(super) struct HubName {
    pub repo: String,
    pub variant: Option<String>,
}

impl HubName {
    /// Parses a model that is known not to exist as a path.
    pub fn parse(model: &str) -> Result<Self, HubError> {
        let (repo, variant) = match model.split_once(':') {
            Some((repo, variant)) => (repo, Some(variant)),
            None => (model, None),
        };
        let is_name = repo.split_once('/').is_some_and(|(owner, name)| {
            let is_weights_file = name.ends_with(".gguf") || name.ends_with(".safetensors");
            is_word(owner) && is_word(name) && (variant.is_some() || !is_weights_file)
        });
        if !is_name || variant == Some("") {
            return Err(HubError::NoSuchPath(model.into()));
        }
        variant.map(check_file_name).transpose()?;
        Ok(Self { repo: repo.into(), variant: variant.map(String::from) })
    }

    /// Parses the name of something in the cache, where other clients also put names with no owner.
    pub fn parse_cached(model: &str) -> Result<Self, HubError> {
        if is_word(model) && Path::new(model).symlink_metadata().is_err() {
            return Ok(Self { repo: model.into(), variant: None });
        }
        Self::parse(model).map_err(|_| HubError::NotAName(model.into()))
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.variant.iter().try_for_each(|variant| write!(f, ":{variant}"))
    }
}

/// The hub's rule for an owner or a repository.
fn is_word(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && (1..=96).contains(&word.len())
        && !word.starts_with(['.', '-'])
        && !word.contains("--")
        && !word.contains("..")
}

/// Accepts only a plain relative path. Every name from the network passes here before it is used.
pub(super) fn check_file_name(file: &str) -> Result<&Path, HubError> {
    let is_plain = |part: &str| {
        !matches!(part, "" | "." | "..") && !part.contains(|c: char| c == '\\' || c.is_control())
    };
    match file.split('/').all(is_plain) {
        true => Ok(Path::new(file)),
        false => Err(HubError::UnsafeName(file.into())),
    }
}

/// Whether `text` is a hash of `digits` hex digits, and so is safe as a file name.
pub(super) fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
