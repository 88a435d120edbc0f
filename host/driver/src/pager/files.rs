//! The open files: the checkpoint's, read-only, and the spill file for state.
//!
//! A checkpoint may have more shards than a process may have descriptors. Then the least recently
//! used are closed, and each is checked to be the same file when it is opened again.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, io};

use forebay_os::{FileIdentity, WeightFile, limits, platform};

use super::disk::{DiskFile, FileId};
use super::error::PagerError;

/// Weight files open in this process, whose pagers share one limit.
static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

struct Source {
    listed: WeightFile,
    file: Option<Arc<DiskFile>>,
    /// Whether direct I/O has not been refused so far. An open file knows better.
    is_direct: bool,
    last_use: u64,
    /// Read since it was last compared with `listed`.
    is_unchecked: bool,
}

pub(super) struct Files {
    sources: Vec<Source>,
    spill: Option<(PathBuf, Arc<DiskFile>)>,
    max_open: usize,
    uses: u64,
}

impl Files {
    /// `spill` says whether a spill file is needed and, if the user has chosen, where.
    pub fn open(
        listed: &[WeightFile],
        spill: Option<Option<&Path>>,
        direct: bool,
    ) -> Result<Self, PagerError> {
        let closed = |listed: &WeightFile| Source {
            listed: listed.clone(),
            file: None,
            is_direct: direct,
            last_use: 0,
            is_unchecked: false,
        };
        let mut files = Self {
            sources: listed.iter().map(closed).collect(),
            spill: spill.map(|chosen| open_spill(chosen, direct)).transpose()?,
            // The other half is for boards, sockets and the program that we are a part of.
            max_open: limits::open_files() / 2,
            uses: 0,
        };
        // Backwards, so that those that stay open are the first to be read.
        for index in (0..listed.len() as u32).rev() {
            files.get(FileId::Weights(index))?;
        }
        Ok(files)
    }

    pub fn get(&mut self, id: FileId) -> Result<Arc<DiskFile>, PagerError> {
        let FileId::Weights(index) = id else {
            let (_, file) = self.spill.as_ref().expect("a plan that spills has a spill file");
            return Ok(Arc::clone(file));
        };
        if self.sources[index as usize].file.is_none() {
            self.make_room()?;
        }
        self.uses += 1;
        let source = &mut self.sources[index as usize];
        source.last_use = self.uses;
        source.open()
    }

    /// The disk that a weight file lies on.
    pub fn device(&self, index: u32) -> u64 {
        self.sources[index as usize].listed.identity.device
    }

    pub fn are_direct(&self) -> bool {
        self.sources.iter().all(Source::is_direct)
    }

    /// Closes files until one more may be open. One with a read in flight has to stay.
    fn make_room(&mut self) -> Result<(), PagerError> {
        while OPEN_FILES.load(Ordering::Relaxed) >= self.max_open {
            let is_idle = |file: &Arc<DiskFile>| Arc::strong_count(file) == 1;
            let idle = self.sources.iter_mut().filter(|it| it.file.as_ref().is_some_and(is_idle));
            let Some(oldest) = idle.min_by_key(|source| source.last_use) else { break };
            oldest.check_if_read()?;
            oldest.close();
        }
        Ok(())
    }

    pub fn note_read(&mut self, id: FileId) {
        if let FileId::Weights(index) = id {
            self.sources[index as usize].is_unchecked = true;
        }
    }

    /// A write changes a file's time before its bytes. So if that time still stands after a read,
    /// the read saw the checkpoint that was planned for.
    pub fn check_unchanged(&mut self) -> Result<(), PagerError> {
        self.sources.iter_mut().try_for_each(Source::check_if_read)
    }

    /// Explains a failed transfer.
    pub fn explain_error(&self, id: FileId, offset: u64, error: io::Error) -> PagerError {
        match id {
            FileId::Weights(index) => {
                let source = &self.sources[index as usize];
                let unreadable =
                    || PagerError::Read { path: source.listed.path.clone(), offset, source: error };
                source.check().err().unwrap_or_else(unreadable)
            }
            FileId::Spill => {
                let folder = self.spill.as_ref().map(|(folder, _)| folder.clone());
                PagerError::Spill { folder: folder.unwrap_or_default(), source: error }
            }
        }
    }
}

impl Source {
    fn open(&mut self) -> Result<Arc<DiskFile>, PagerError> {
        if let Some(file) = &self.file {
            return Ok(Arc::clone(file));
        }
        let path = &self.listed.path;
        let file =
            File::open(path).map_err(|source| PagerError::Open { path: path.clone(), source })?;
        let file = DiskFile::new(file, self.is_direct);
        OPEN_FILES.fetch_add(1, Ordering::Relaxed);
        self.file = Some(Arc::clone(&file));
        self.check().map(|()| file)
    }

    fn close(&mut self) {
        self.is_direct = self.is_direct();
        if self.file.take().is_some() {
            OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn is_direct(&self) -> bool {
        self.file.as_ref().map_or(self.is_direct, |file| file.is_direct())
    }

    fn check_if_read(&mut self) -> Result<(), PagerError> {
        if std::mem::take(&mut self.is_unchecked) { self.check() } else { Ok(()) }
    }

    fn check(&self) -> Result<(), PagerError> {
        let path = || self.listed.path.clone();
        let expected = self.listed.identity;
        let Some(file) = &self.file else { return Ok(()) };
        let metadata =
            file.file().metadata().map_err(|source| PagerError::Open { path: path(), source })?;
        match FileIdentity::of(&metadata) {
            found if found == expected => Ok(()),
            found if found.bytes < expected.bytes => Err(PagerError::Truncated {
                path: path(),
                expected: expected.bytes,
                actual: found.bytes,
            }),
            _ => Err(PagerError::Changed { path: path() }),
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.close();
    }
}

/// Whether the KV cache could spill to the `chosen` folder, or else to a default one.
pub fn can_spill(chosen: Option<&Path>) -> bool {
    open_spill(chosen, false).is_ok()
}

fn open_spill(chosen: Option<&Path>, direct: bool) -> Result<(PathBuf, Arc<DiskFile>), PagerError> {
    let open = |folder: PathBuf| {
        if platform::is_in_memory(&folder) {
            return Err(PagerError::SpillInMemory { folder });
        }
        match platform::unlinked_file(&folder) {
            Ok(file) => Ok((folder, DiskFile::new(file, direct))),
            Err(source) => Err(PagerError::Spill { folder, source }),
        }
    };
    match chosen {
        Some(folder) => open(folder.to_owned()),
        None => open(env::temp_dir()).or_else(|_| open("/var/tmp".into())),
    }
}
