//! The open files: the checkpoint's, read-only, and the scratch file that state spills to.

use std::env;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::DiskFile;
use super::error::PagerError;
use crate::checkpoint::{FileIdentity, WeightFile};
use crate::os::platform;

/// A file that pages lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileId {
    Weights(u32),
    Spill,
}

struct Source {
    listed: WeightFile,
    file: Arc<DiskFile>,
    /// Read since it was last compared with `listed`.
    is_unchecked: bool,
}

pub(super) struct Files {
    sources: Vec<Source>,
    spill: Option<(PathBuf, Arc<DiskFile>)>,
}

impl Files {
    /// `spill` says whether a scratch file is needed and, if the user has chosen, where.
    pub fn open(
        listed: &[WeightFile],
        spill: Option<Option<&Path>>,
        direct: bool,
    ) -> Result<Self, PagerError> {
        let open = |listed: &WeightFile| {
            let file = File::open(&listed.path)
                .map_err(|source| PagerError::Open { path: listed.path.clone(), source })?;
            let source = Source {
                listed: listed.clone(),
                file: DiskFile::new(file, direct),
                is_unchecked: false,
            };
            source.check().map(|()| source)
        };
        let sources = listed.iter().map(open).collect::<Result<_, _>>()?;
        let spill = spill.map(|chosen| open_spill(chosen, direct)).transpose()?;
        Ok(Self { sources, spill })
    }

    pub fn get(&self, id: FileId) -> &Arc<DiskFile> {
        match (id, &self.spill) {
            (FileId::Weights(index), _) => &self.sources[index as usize].file,
            (FileId::Spill, spill) => {
                &spill.as_ref().expect("a plan that spills has a scratch file").1
            }
        }
    }

    pub fn are_direct(&self) -> bool {
        self.sources.iter().all(|source| source.file.is_direct())
    }

    pub fn note_read(&mut self, id: FileId) {
        if let FileId::Weights(index) = id {
            self.sources[index as usize].is_unchecked = true;
        }
    }

    /// A write changes a file's time before its bytes. So if that time still stands after a read,
    /// the read saw the checkpoint that was planned for.
    pub fn check_unchanged(&mut self) -> Result<(), PagerError> {
        for source in self.sources.iter_mut().filter(|source| source.is_unchecked) {
            source.check()?;
            source.is_unchecked = false;
        }
        Ok(())
    }

    /// Explains a failed transfer.
    pub fn blame(&self, id: FileId, offset: u64, error: io::Error) -> PagerError {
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
    fn check(&self) -> Result<(), PagerError> {
        let (path, expected) = (|| self.listed.path.clone(), self.listed.identity);
        let metadata = self
            .file
            .file()
            .metadata()
            .map_err(|source| PagerError::Open { path: path(), source })?;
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
