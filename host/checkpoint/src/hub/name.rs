//! Tells a hub name from a mistyped path, and a safe file name from one that leaves its folder.

use std::fmt;
use std::path::Path;

use super::error::HubError;

/// The revision of a name that states none.
pub(super) const MAIN: &str = "main";

/// `owner/name`, with an optional `@revision`, and an optional `:Q4_K_M`, `:folder/` or `:file.gguf`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct HubName {
    pub repo: String,
    /// A branch, a tag or a commit.
    pub revision: Option<String>,
    pub variant: Option<String>,
}

/// How closely a name must fit. What removes files takes no likely meaning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Matching {
    Lenient,
    Strict,
}

impl HubName {
    /// The owner may be left out, and the revision may stand before or after the variant.
    pub fn parse(model: &str) -> Result<Self, HubError> {
        fn split(text: &str, mark: char) -> (&str, Option<&str>) {
            text.split_once(mark).map_or((text, None), |(start, end)| (start, Some(end)))
        }
        let (start, variant) = split(model, ':');
        let (repo, revision) = split(start, '@');
        let (variant, revision) = match variant.filter(|it| !it.ends_with(".gguf")) {
            Some(variant) if revision.is_none() => {
                let (variant, revision) = split(variant, '@');
                (Some(variant), revision)
            }
            _ => (variant, revision),
        };
        let is_weights_file = repo.ends_with(".gguf") || repo.ends_with(".safetensors");
        match Self::new(repo, revision, variant) {
            Ok(name) if variant.is_some() || !is_weights_file => Ok(name),
            Err(error @ HubError::UnsafeName(_)) if repo.contains('/') => Err(error),
            _ => Err(HubError::NoSuchPath(model.into())),
        }
    }

    /// Every part is safe to use in a path.
    pub fn new(
        repo: &str,
        revision: Option<&str>,
        variant: Option<&str>,
    ) -> Result<Self, HubError> {
        if !repo.splitn(2, '/').all(is_word) || [revision, variant].contains(&Some("")) {
            return Err(HubError::NoSuchPath(repo.into()));
        }
        revision.map(check_file_name).transpose()?;
        variant.map(|it| check_file_name(it.strip_suffix('/').unwrap_or(it))).transpose()?;
        Ok(Self {
            repo: repo.into(),
            revision: revision.map(String::from),
            variant: variant.map(String::from),
        })
    }

    pub fn has_owner(&self) -> bool {
        self.repo.contains('/')
    }

    pub fn revision_or_main(&self) -> &str {
        self.revision.as_deref().unwrap_or(MAIN)
    }

    pub fn with_variant(&self, variant: Option<String>) -> Self {
        Self { variant, ..self.clone() }
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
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
