//! A header-only checkpoint: a model without its weights, which is enough to plan it.
//!
//! Each weight file becomes a sparse file of its real length that holds only its header, fetched by
//! range requests. These lie in a temporary folder, never in the cache, so nothing can run them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::thread;

use tempfile::TempDir;

use super::cache::{RepoCache, create_parent};
use super::client::{Client, MAX_ATTEMPTS};
use super::download::{self, Download};
use super::error::HubError;
use super::listing::{Listing, RemoteFile};
use super::lookup;
use super::name::HubName;
use super::resolve::find_cached;
use super::select::{SHARD_INDEX, Selection};
use super::settings::Settings;
use crate::gguf;

/// A large model has some hundreds of files, and each costs two round trips.
const CONNECTIONS: usize = 8;
/// The safetensors format's bound. A false length is left for the checkpoint's reader to refuse.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A GGUF header does not state its length, so it is fetched in pieces that grow from this size.
const FIRST_PIECE_BYTES: u64 = 4096;

/// Where a model's headers can be read.
pub struct HeaderOnlyCheckpoint {
    /// What [`Checkpoint::open`](crate::Checkpoint::open) takes.
    pub path: PathBuf,
    /// What to call the model: its path, or its hub name without a revision.
    pub name: PathBuf,
    absent: Option<AbsentWeights>,
}

/// Stands in for weights that are not here.
struct AbsentWeights {
    _sparse_files: TempDir,
    /// The repository's root among those.
    root: PathBuf,
    download_folder: PathBuf,
}

impl HeaderOnlyCheckpoint {
    /// An existing path as it is, a hub name that the cache has whole, or else its headers.
    pub fn of(model: &Path, progress: &mut dyn FnMut(Download)) -> Result<Self, HubError> {
        let Some(name) = model.to_str().filter(|_| model.symlink_metadata().is_err()) else {
            return Ok(Self { path: model.into(), name: model.into(), absent: None });
        };
        let (name, settings) = lookup::in_environment(name)?;
        Self::fetch(&name, &settings, progress)
    }

    /// The folder that the weights would be downloaded to, unless they are here.
    pub fn download_folder(&self) -> Option<&Path> {
        self.absent.as_ref().map(|absent| absent.download_folder.as_path())
    }

    /// How to name one of the checkpoint's files: by its path, or by that in its repository if it
    /// is not here.
    pub fn shown_path<'a>(&self, file: &'a Path) -> &'a Path {
        self.absent.as_ref().and_then(|absent| file.strip_prefix(&absent.root).ok()).unwrap_or(file)
    }

    pub(super) fn fetch(
        name: &HubName,
        settings: &Settings,
        progress: &mut dyn FnMut(Download),
    ) -> Result<Self, HubError> {
        let shown_name = HubName { revision: None, ..name.clone() }.to_string().into();
        if let Some(path) = find_cached(name, settings)? {
            return Ok(Self { path, name: shown_name, absent: None });
        }
        let cache = RepoCache::new(&settings.cache, &name.repo);
        let client = Client::new(settings, &name.repo);
        let listing = Listing::fetch(&client, name.revision_or_main())?;
        let selection = Selection::choose(name, &listing.names())?;
        let folder = TempDir::with_prefix("forebay-headers-")
            .map_err(HubError::at(&std::env::temp_dir()))?;

        // Errors name these files, so their paths say whose they are.
        let root = folder.path().join(&name.repo);
        std::fs::create_dir_all(&root).map_err(HubError::at(&root))?;

        for file in selection.small_files() {
            let remote = listing.small_file(file)?;
            let link = root.join(file);
            create_parent(&link)?;
            download::fetch_blob(&client, &cache, &remote, progress)?;
            let blob = path::absolute(cache.blobs().join(&remote.hash));
            blob.and_then(|blob| symlink(blob, &link)).map_err(HubError::at(&link))?;
        }
        let weights = selection.weights(&root.join(SHARD_INDEX))?;
        let fetch_share =
            |first: usize| {
                weights.iter().skip(first).step_by(CONNECTIONS).try_for_each(|file| {
                    fetch_header(&client, &listing.file(file)?, &root.join(file))
                })
            };
        thread::scope(|scope| {
            let shares: Vec<_> =
                (0..CONNECTIONS).map(|first| scope.spawn(move || fetch_share(first))).collect();
            shares.into_iter().try_for_each(|share| share.join().expect("a fetch does not panic"))
        })?;
        let path = root.join(selection.entry());
        let download_folder = settings.cache.clone();
        let absent = AbsentWeights { _sparse_files: folder, root, download_folder };
        Ok(Self { path, name: shown_name, absent: Some(absent) })
    }
}

fn fetch_header(client: &Client, remote: &RemoteFile, path: &Path) -> Result<(), HubError> {
    let mut start = RemotePrefix { client, remote, bytes: Vec::new(), position: 0, failure: None };
    if remote.name.ends_with(".gguf") {
        gguf::skip_header(&mut start, remote.size);
        start.failure.take().map_or(Ok(()), Err)?;
    } else {
        // The length, and the brace that must follow it.
        start.extend_to(9)?;
        let length = start.bytes.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
        start.extend_to(if length <= MAX_HEADER_BYTES { 8 + length } else { 0 })?;
    }
    create_parent(path)?;
    let write =
        |mut file: File| file.write_all(&start.bytes).and_then(|()| file.set_len(remote.size));
    File::create(path).and_then(write).map_err(HubError::at(path))
}

/// The start of a remote file, which grows as it is read.
struct RemotePrefix<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteFile<'a>,
    bytes: Vec<u8>,
    position: usize,
    /// What ended a read.
    failure: Option<HubError>,
}

impl RemotePrefix<'_> {
    fn extend_to(&mut self, end: u64) -> Result<(), HubError> {
        let end = end.min(self.remote.size);
        let mut failures = 0;
        while (self.bytes.len() as u64) < end {
            match self.transfer(end) {
                Err(HubError::Unreachable { .. }) if failures + 1 < MAX_ATTEMPTS => {
                    failures += 1;
                    thread::sleep(self.client.backoff(failures));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn transfer(&mut self, end: u64) -> Result<(), HubError> {
        let url = &self.remote.url;
        let start = self.bytes.len() as u64;
        let (body, sent) = self.client.get_part(url, start..end, self.remote.size)?;
        // The server may send the whole file, whatever was asked. The rest is left unread.
        self.bytes.truncate(sent.start as usize);
        let end = end.min(sent.end);
        let mut body = body.take(end - sent.start);
        let reason = match body.read_to_end(&mut self.bytes) {
            Ok(_) if self.bytes.len() as u64 == end => return Ok(()),
            Ok(_) => "the server sent too little".to_owned(),
            Err(cause) => cause.to_string(),
        };
        Err(HubError::Unreachable { url: url.clone(), reason })
    }
}

impl Read for RemotePrefix<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.position == self.bytes.len() {
            let end = FIRST_PIECE_BYTES.max(self.position as u64 * 3 / 2);
            self.failure = self.extend_to(end).err();
        }
        if self.failure.is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let count = (&self.bytes[self.position..]).read(into)?;
        self.position += count;
        Ok(count)
    }
}
