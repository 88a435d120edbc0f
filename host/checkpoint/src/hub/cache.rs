//! One repository's folder in the standard hub cache.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH              a complete, verified file
//!                     snapshots/COMMIT/FILE   a relative link to a blob
//!                     refs/REVISION           the commit of a branch or tag, such as `main`
//!                     .no_exist/COMMIT/FILE   the repository has no such file
//!                     .forebay/COMMIT/gguf-names-1   ours: all its GGUF files, one to a line
//! .locks/models--OWNER--NAME/HASH.lock        held while that blob is written
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use forebay_os::replace_file;

use super::error::HubError;
use super::name::{HubName, check_file_name, is_hash};
use super::select::{
    SENTENCEPIECE, SHARD_INDEX, SINGLE_FILE, Selection, TOKENIZER_FILES, lacks_other_tokenizer,
};

pub(super) const REPO_PREFIX: &str = "models--";
/// The number is the format's version.
const GGUF_NAMES: &str = "gguf-names-1";
/// The shortest start of a commit's hash that names it, as in Git.
const MIN_COMMIT_DIGITS: usize = 7;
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

    /// The commit that a branch, a tag, a hash or the start of one hash stands for in the cache.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if let Ok(commit) = fs::read_to_string(self.refs().join(revision)) {
            return is_hash(commit.trim(), 40).then(|| commit.trim().into());
        }
        let snapshots = fs::read_dir(self.snapshots()).ok()?.flatten();
        let commits = snapshots.filter_map(|entry| entry.file_name().into_string().ok());
        let mut named = commits.filter(|commit| abbreviates(revision, commit));
        named.next().filter(|_| named.next().is_none())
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
            records: self.folder.join(".forebay").join(commit),
        }
    }

    /// A commit's own hash needs no ref.
    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<(), HubError> {
        if self.commit_of(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        write(&self.refs().join(revision), commit)
    }
}

fn abbreviates(revision: &str, commit: &str) -> bool {
    revision.len() >= MIN_COMMIT_DIGITS && commit.starts_with(revision)
}

/// The files of one commit.
pub(super) struct Snapshot {
    files: PathBuf,
    absences: PathBuf,
    records: PathBuf,
}

impl Snapshot {
    /// The model, if nothing that it needs is missing. Offline, the weights are enough.
    pub fn find_complete(
        &self,
        name: &HubName,
        published: &[String],
        offline: bool,
    ) -> Option<Selection> {
        let mut files = list_entries(&self.files);
        files.retain(|file| self.path(file).is_file());
        let files: Vec<&str> = files.iter().map(String::as_str).collect();

        let selection = Selection::choose_cached(name, &files, published).ok()?;
        let weights = selection.weights(&self.path(SHARD_INDEX)).ok()?;
        // Files that would change the answer if the repository had them.
        let relevant: &[&str] = match selection {
            Selection::Safetensors { .. } if lacks_other_tokenizer(&files) => {
                &[&TOKENIZER_FILES[..], &[SENTENCEPIECE]].concat()
            }
            Selection::Safetensors { .. } => &TOKENIZER_FILES,
            Selection::Gguf { .. } if name.variant.is_none() => &WEIGHT_ENTRIES,
            Selection::Gguf { .. } => &[],
        };
        let is_known = |file: &&str| files.contains(file) || self.absences.join(file).exists();
        let is_complete = weights.iter().all(|file| files.contains(&file.as_str()))
            && (offline || relevant.iter().all(is_known));
        is_complete.then_some(selection)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        if file.is_empty() { self.files.clone() } else { self.files.join(file) }
    }

    pub fn folders(&self) -> [&Path; 3] {
        [&self.files, &self.absences, &self.records]
    }

    pub fn link(&self, file: &str, hash: &str) -> Result<(), HubError> {
        let file = check_file_name(file)?;
        let target = format!("{}blobs/{hash}", "../".repeat(file.components().count() + 1));
        create(&self.files.join(file), |path| set_link(path, target.as_ref()))
    }

    /// Records which of the usual files the repository lacks, so that the next run need not ask.
    pub fn record_absences(&self, present: &[&str]) -> Result<(), HubError> {
        let usual = TOKENIZER_FILES.iter().chain(&WEIGHT_ENTRIES);
        let usual = usual.chain(lacks_other_tokenizer(present).then_some(&SENTENCEPIECE));
        usual.filter(|file| !present.contains(file)).try_for_each(|file| {
            create(&self.absences.join(file), |path| File::create(path).map(drop))
        })
    }

    /// Every GGUF file that the commit has on the hub. Empty if another client wrote the snapshot.
    pub fn published_ggufs(&self) -> Vec<String> {
        let names = fs::read_to_string(self.records.join(GGUF_NAMES)).unwrap_or_default();
        names.lines().map(String::from).collect()
    }

    /// Without these, `:Q4_K_M` would take a cached `UD-Q4_K_M` for the file that is not here.
    pub fn record_ggufs(&self, files: &[&str]) -> Result<(), HubError> {
        let is_gguf = |file: &&str| file.ends_with(".gguf") && check_file_name(file).is_ok();
        let names: Vec<_> = files.iter().copied().filter(is_gguf).collect();
        if self.published_ggufs() == names {
            return Ok(());
        }
        write(&self.records.join(GGUF_NAMES), &(names.join("\n") + "\n"))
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

fn write(path: &Path, text: &str) -> Result<(), HubError> {
    create(path, |path| replace_file(path, |mut file| file.write_all(text.as_bytes())))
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
