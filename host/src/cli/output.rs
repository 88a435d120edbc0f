//! Atomic output files: one appears whole or not at all, even after `kill -9`, and takes no page
//! cache.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use forebay_os::PendingFile;
use forebay_os::page_cache::UncachedWriter;

use crate::{Error, Model};

pub(super) struct OutputFile {
    path: PathBuf,
    target: Target,
}

enum Target {
    Regular(PendingFile),
    /// A pipe or a device, which is written in place.
    Stream(File),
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
        let target = if found.is_none_or(|found| found.is_file()) {
            // A link stays a link.
            let real = fs::canonicalize(path);
            PendingFile::create(real.as_deref().unwrap_or(path)).map(Target::Regular)
        } else {
            File::options().write(true).open(path).map(Target::Stream)
        };
        Ok(Self { target: target.map_err(Error::file("write", path))?, path: path.to_owned() })
    }

    /// Lets only its owner read a regular file.
    pub fn private(self) -> Result<Self, Error> {
        if let Target::Regular(pending) = &self.target {
            let changed = pending.file().set_permissions(Permissions::from_mode(0o600));
            changed.map_err(Error::file("write", &self.path))?;
        }
        Ok(self)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// It must be flushed before the file is committed.
    pub fn writer(&self) -> Result<impl Write + Send + use<>, Error> {
        let file = match &self.target {
            Target::Regular(pending) => pending.file(),
            Target::Stream(file) => file,
        };
        let file = file.try_clone().map_err(Error::file("write", &self.path))?;
        Ok(BufWriter::new(UncachedWriter::new(file)))
    }

    /// Has `fill` write all of it, and commits it.
    pub fn write_with(
        self,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut writer = self.writer()?;
        let written = fill(&mut writer).and_then(|()| writer.flush());
        written.map_err(Error::file("write", &self.path))?;
        self.commit()
    }

    pub fn commit(self) -> Result<(), Error> {
        match self.target {
            Target::Regular(pending) => pending.commit().map_err(Error::file("write", self.path)),
            Target::Stream(_) => Ok(()),
        }
    }
}
