//! Reads a hub name out of an address: `hf.co/owner/name:Q6_K`, or a page from the browser.
//!
//! An address only names a model. Requests still go to the configured endpoint and nowhere else.

use percent_encoding::percent_decode_str;

use super::error::HubError;
use super::name::{HubName, Matching};

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
const SCHEMES: [&str; 2] = ["hf://", "huggingface://"];
/// Paths of the site that look like an owner's.
const SECTIONS: [&str; 4] = ["datasets", "spaces", "collections", "papers"];

/// `None` if `model` is no address.
pub(super) fn parse(
    model: &str,
    endpoint: &str,
    matching: Matching,
) -> Option<Result<HubName, HubError>> {
    let mirror = format!("{}/", without_http(endpoint));
    let mut starts = HOSTS.into_iter().chain(SCHEMES).chain([mirror.as_str()]);
    let Some(path) = starts.find_map(|start| strip_start(without_http(model), start)) else {
        return model.contains("://").then(|| Err(HubError::ForeignAddress(model.into())));
    };
    Some(name_in(path, matching).ok_or_else(|| HubError::NotAModelPage(model.into())))
}

fn without_http(address: &str) -> &str {
    strip_start(address, "https://").or(strip_start(address, "http://")).unwrap_or(address)
}

fn strip_start<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (found, rest) = text.split_at_checked(start.len())?;
    found.eq_ignore_ascii_case(start).then_some(rest)
}

/// `path` is what follows the host.
fn name_in(path: &str, matching: Matching) -> Option<HubName> {
    let decode = |text| percent_decode_str(text).decode_utf8().ok();
    let path = path.split('#').next()?;
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let segments: Option<Vec<_>> = path.trim_end_matches('/').split('/').map(decode).collect();
    let segments = segments?;
    let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    let [owner, name, page @ ..] = &segments[..] else { return None };
    if SECTIONS.contains(owner) {
        return None;
    }
    if name.contains([':', '@']) {
        return HubName::parse(&segments.join("/")).ok();
    }

    let (kind, revision, inside) = match page {
        [] => ("tree", &[][..], &[][..]),
        [kind @ ("tree" | "blob" | "resolve" | "raw" | "commit"), rest @ ..] => {
            // A pull request's revision is `refs/pr/7`.
            let length = if rest.first() == Some(&"refs") { 3 } else { 1 };
            let (revision, inside) = rest.split_at_checked(length)?;
            (*kind, revision, inside)
        }
        [.., file] if file.ends_with(".gguf") => ("blob", &[][..], page),
        _ => return None,
    };
    // The page of a repository has this while it shows one of its files.
    let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
    let file = match shown {
        Some(file) => Some(decode(file)?.into_owned()),
        // The address of a file, cut short.
        None if inside.is_empty()
            && matching == Matching::Strict
            && !matches!(kind, "tree" | "commit") =>
        {
            return None;
        }
        None if inside.is_empty() => None,
        None => Some(inside.join("/") + if kind == "tree" { "/" } else { "" }),
    };
    let variant = match file {
        Some(file) if file.ends_with(".gguf") || file.ends_with('/') => Some(file),
        Some(file) if matching == Matching::Strict || !stands_for_repository(&file) => return None,
        _ => None,
    };
    let revision = (!revision.is_empty()).then(|| revision.join("/"));
    HubName::new(&format!("{owner}/{name}"), revision.as_deref(), variant.as_deref()).ok()
}

/// Whether `file` belongs to what `owner/name` means. Other weights would be another model.
fn stands_for_repository(file: &str) -> bool {
    let is_shard = file.starts_with("model") && file.ends_with(".safetensors");
    !file.contains('/') && (is_shard || file.ends_with(".json") || file.ends_with(".md"))
}
