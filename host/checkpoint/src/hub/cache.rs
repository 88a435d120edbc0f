//! One repository's folder in the standard hub cache.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH              a complete, verified file
//!                     snapshots/COMMIT/FILE   a relative link to a blob
//!                     refs/main               the commit in use
//!                     .no_exist/COMMIT/FILE   the repository has no such file
//! .locks/models--OWNER--NAME/HASH.lock        held while that blob is written
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use forebay_os::replace_file;

use super::error::HubError;
use super::name::{HubName, check_file_name, is_hash};
use super::select::{SHARD_INDEX, SINGLE_FILE, Selection, TOKENIZER_FILES};

pub(super) const REPO_PREFIX: &str = "models--";
const WEIGHT_ENTRIES: [&str; 2] = [SINGLE_FILE, SHARD_INDEX];

pub(super) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("{REPO_PREFIX}{}", repo.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn locks(&self) -> &Path {
        &self.locks
    }

    pub fn snapshots(&self) -> PathBuf {
        self.folder.join("snapshots")
    }

    pub fn refs(&self) -> PathBuf {
        self.folder.join("refs")
    }

    /// The commit in use.
    pub fn main(&self) -> Option<String> {
        let commit = fs::read_to_string(self.refs().join("main")).ok()?;
        is_hash(commit.trim(), 40).then(|| commit.trim().into())
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn lock(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot {
            files: self.snapshots().join(commit),
            absences: self.folder.join(".no_exist").join(commit),
        }
    }

    pub fn set_main(&self, commit: &str) -> Result<(), HubError> {
        if self.main().is_some_and(|main| main == commit) {
            return Ok(());
        }
        create(&self.folder.join("refs/main"), |path| {
            replace_file(path, |mut file| file.write_all(commit.as_bytes()))
        })
    }

    /// The model's path, if nothing that it needs is missing. Offline, the weights are enough.
    pub fn find_complete(&self, name: &HubName, offline: bool) -> Option<PathBuf> {
        let snapshot = self.snapshot(&self.main()?);
        let mut files = list_entries(&snapshot.files);
        files.retain(|file| snapshot.path(file).is_file());
        let files: Vec<&str> = files.iter().map(String::as_str).collect();

        let selection = Selection::choose(name, &files).ok()?;
        let weights = selection.weights(&snapshot.path(SHARD_INDEX)).ok()?;
        // Files that would change the answer if the repository had them.
        let relevant: &[&str] = match selection {
            Selection::Safetensors { .. } => &TOKENIZER_FILES,
            Selection::Gguf { .. } if name.variant.is_none() => &WEIGHT_ENTRIES,
            Selection::Gguf { .. } => &[],
        };
        let is_known = |file: &&str| files.contains(file) || snapshot.absences.join(file).exists();
        let is_complete = weights.iter().all(|file| files.contains(&file.as_str()))
            && (offline || relevant.iter().all(is_known));
        is_complete.then(|| snapshot.path(selection.entry()))
    }
}

/// The files of one commit.
pub(super) struct Snapshot {
    files: PathBuf,
    absences: PathBuf,
}

impl Snapshot {
    pub fn path(&self, file: &str) -> PathBuf {
        if file.is_empty() { self.files.clone() } else { self.files.join(file) }
    }

    pub fn folders(&self) -> [&Path; 2] {
        [&self.files, &self.absences]
    }

    pub fn link(&self, file: &str, hash: &str) -> Result<(), HubError> {
        let file = check_file_name(file)?;
        let target = format!("{}blobs/{hash}", "../".repeat(file.components().count() + 1));
        create(&self.files.join(file), |path| set_link(path, target.as_ref()))
    }

    /// Records which of the usual files the repository lacks, so that the next run need not ask.
    pub fn record_absences(&self, present: &[&str]) -> Result<(), HubError> {
        let usual = TOKENIZER_FILES.iter().chain(&WEIGHT_ENTRIES);
        usual.filter(|file| !present.contains(file)).try_for_each(|file| {
            create(&self.absences.join(file), |path| File::create(path).map(drop))
        })
    }
}

/// The relative paths of the files under `folder`, and of its links, dangling or not.
pub(super) fn list_entries(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(list_entries(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files
}

pub(super) fn create_parent(path: &Path) -> Result<(), HubError> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(HubError::at(parent)))
}

/// Makes the folder of `path`, and has `make` create it.
fn create(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), HubError> {
    create_parent(path)?;
    make(path).map_err(HubError::at(path))
}

/// A link appears whole, so it needs no temporary name that a kill could leave. A right one is left
/// alone, since another run may be reading through it, or may just have made it.
fn set_link(path: &Path, target: &Path) -> io::Result<()> {
    let is_right = || fs::read_link(path).is_ok_and(|found| found == target);
    let link = || symlink(target, path).or_else(|error| is_right().then_some(()).ok_or(error));
    link().or_else(|_| {
        // If it cannot be removed, the second try says that it exists.
        let _ = fs::remove_file(path);
        link()
    })
}
