//! What the hub says that a repository holds: a commit, and each file's size and hash.

use std::io::BufReader;

use forebay_shared::size::Size;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::client::{Client, header};
use super::error::HubError;
use super::hash::{SHA1_DIGITS, SHA256_DIGITS};
use super::name::{MAIN, check_file_name, is_hash};

/// A page lists up to 1,000 files, in about 300 kB.
const MAX_PAGES: usize = 100;
const MAX_PAGE_BYTES: u64 = 16 << 20;
/// No reader takes a larger config, index or tokenizer.
const MAX_SMALL_FILE_BYTES: u64 = 1 << 30;

pub(super) struct Listing<'a> {
    client: &'a Client<'a>,
    pub commit: String,
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

/// A file whose name and hash are safe to use in paths.
pub(super) struct RemoteFile<'a> {
    pub name: &'a str,
    pub url: String,
    pub size: u64,
    /// SHA-256 of a large file, or else Git's SHA-1 of the blob.
    pub hash: String,
}

impl<'a> Listing<'a> {
    /// At a branch, a tag or a commit.
    pub fn fetch(client: &'a Client, revision: &str) -> Result<Self, HubError> {
        let url = format!("{}/revision/{}", api(client), escape(revision).replace('/', "%2F"));
        let commit = match is_hash(revision, SHA1_DIGITS) {
            true => Ok(revision.to_owned()),
            false => fetch_page(client, &url).map(|(Revision { sha }, _)| sha),
        };
        commit.and_then(|commit| Self::at(client, commit)).map_err(|error| match error {
            HubError::NoSuchRepository { repo, endpoint, status: 404 } if revision != MAIN => {
                HubError::NoSuchRevision { repo, revision: revision.into(), endpoint }
            }
            error => error,
        })
    }

    fn at(client: &'a Client, commit: String) -> Result<Self, HubError> {
        let api = api(client);
        if !is_hash(&commit, 40) {
            return Err(HubError::BadAnswer { url: api, reason: format!("commit {commit:?}") });
        }

        let mut entries = Vec::new();
        let mut url = format!("{api}/tree/{commit}?recursive=true");
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<Entry>, _) = fetch_page(client, &url)?;
            entries.extend(page.into_iter().filter(|entry| entry.r#type == "file"));
            match next {
                Some(next) => url = next,
                None => return Ok(Self { client, commit, entries }),
            }
        }
        Err(HubError::BadAnswer { url: api, reason: "a list of files without end".into() })
    }

    pub fn names(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.path.as_str()).collect()
    }

    /// A file that is fetched whole before anything is known of the model.
    pub fn small_file(&self, name: &str) -> Result<RemoteFile<'_>, HubError> {
        let file = self.file(name)?;
        if file.size > MAX_SMALL_FILE_BYTES {
            let size = Size(file.size);
            let max = Size(MAX_SMALL_FILE_BYTES);
            return Err(HubError::TooLarge { url: file.url, size, max });
        }
        Ok(file)
    }

    pub fn file(&self, name: &str) -> Result<RemoteFile<'_>, HubError> {
        check_file_name(name)?;
        let Client { settings, repo, .. } = *self.client;
        let entry = self.entries.iter().find(|entry| entry.path == name);
        let entry =
            entry.ok_or_else(|| HubError::NoSuchFile { repo: repo.into(), file: name.into() })?;
        let url = format!("{}/{repo}/resolve/{}/{}", settings.endpoint, self.commit, escape(name));

        let (hash, digits) = entry
            .lfs
            .as_ref()
            .map_or((&entry.oid, SHA1_DIGITS), |large| (&large.oid, SHA256_DIGITS));
        // The hub stars out the hashes of a gated repository for those who may not read it.
        if hash.starts_with('*') {
            return Err(self.client.gated());
        }
        if !is_hash(hash, digits) {
            return Err(HubError::BadAnswer { url, reason: format!("hash {hash:?}") });
        }
        Ok(RemoteFile { name: &entry.path, url, size: entry.size, hash: hash.clone() })
    }
}

fn api(client: &Client) -> String {
    format!("{}/api/models/{}", client.settings.endpoint, client.repo)
}

/// One JSON answer, and the address of the next page.
fn fetch_page<T: DeserializeOwned>(
    client: &Client,
    url: &str,
) -> Result<(T, Option<String>), HubError> {
    let response = client.get(url)?;
    let next = header(&response, "link").and_then(|links| {
        let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
        Some(link.split_once('<')?.1.split_once('>')?.0.to_owned())
    });
    let body = response.into_body().into_with_config().limit(MAX_PAGE_BYTES).reader();
    match serde_json::from_reader(BufReader::new(body)) {
        Ok(page) => Ok((page, next)),
        Err(cause) => Err(HubError::BadAnswer { url: url.into(), reason: cause.to_string() }),
    }
}

fn escape(path: &str) -> String {
    let escape_byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    path.bytes().map(escape_byte).collect()
}
