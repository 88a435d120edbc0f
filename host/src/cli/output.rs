//! Atomic output files: one appears whole or not at all, even after `kill -9`, and takes no page
//! cache.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forebay_checkpoint::folder_of;
use forebay_os::{page_cache, platform, replace_file};

use crate::{Error, Model};

/// Dirty pages count against a cgroup, and cannot be reclaimed until they are written.
const MAX_DIRTY_BYTES: usize = 1 << 20;

pub(super) struct OutputFile {
    path: PathBuf,
    /// An unlinked temporary file, or else the pipe or device at `path`.
    file: File,
    is_temporary: bool,
}

impl OutputFile {
    pub fn create(flag: &str, path: &Path, model: &Model) -> Result<Self, Error> {
        let found = fs::metadata(path).ok();
        let is_same_file = |other: &Path| {
            let identity = |file: &fs::Metadata| (file.dev(), file.ino());
            found.is_some()
                && found.as_ref().map(identity) == fs::metadata(other).ok().as_ref().map(identity)
        };
        if model.checkpoint().paths().any(|part| is_same_file(&part)) {
            return Err(Error::usage(format!(
                "{flag} {} is a part of the model\nname another file",
                path.display()
            )));
        }
        let is_temporary = found.is_none_or(|found| found.is_file());
        let target =
            fs::canonicalize(path).ok().filter(|_| is_temporary).unwrap_or(path.to_owned());
        let file = if is_temporary {
            platform::unlinked_file(folder_of(&target))
        } else {
            File::options().write(true).open(path)
        };
        Ok(Self { file: file.map_err(Error::file("write", path))?, path: target, is_temporary })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// It must be flushed before the file is committed.
    pub fn writer(&self) -> Result<impl Write + Send + use<>, Error> {
        let file = self.file.try_clone().map_err(Error::file("write", &self.path))?;
        Ok(io::BufWriter::new(Uncached { file, dirty_bytes: self.is_temporary.then_some(0) }))
    }

    pub fn write_whole(self, content: &[u8]) -> Result<(), Error> {
        let mut writer = self.writer()?;
        let written = writer.write_all(content).and_then(|()| writer.flush());
        written.map_err(Error::file("write", &self.path))?;
        self.commit()
    }

    pub fn commit(mut self) -> Result<(), Error> {
        if !self.is_temporary {
            return Ok(());
        }
        let copy = |file| {
            self.file.rewind()?;
            io::copy(&mut self.file, &mut Uncached { file, dirty_bytes: Some(0) }).map(drop)
        };
        replace_file(&self.path, copy).map_err(Error::file("write", self.path))
    }
}

struct Uncached {
    file: File,
    /// `None` for a pipe or a device.
    dirty_bytes: Option<usize>,
}

impl Write for Uncached {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        if let Some(dirty_bytes) = &mut self.dirty_bytes {
            *dirty_bytes += written;
            if *dirty_bytes >= MAX_DIRTY_BYTES {
                *dirty_bytes = 0;
                page_cache::sync_and_drop(&self.file)?;
            }
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
