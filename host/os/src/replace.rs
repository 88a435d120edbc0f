//! Replaces a file atomically: it appears whole or not at all, is written once, and leaves nothing
//! else behind, even after `kill -9`.
//!
//! On Linux the new file has no name until it is complete (`O_TMPFILE`). No call puts such a file in
//! the place of another, so it then has a temporary name for the moment between `linkat` and
//! `rename`. Without `O_TMPFILE` it has that name all along. A [`TemporaryName`] covers both.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::platform;

/// A file that is still being written. Dropping it leaves its path as it was.
#[derive(Debug)]
pub struct PendingFile {
    file: File,
    path: PathBuf,
    name: Option<TemporaryName>,
}

impl PendingFile {
    /// Starts the file that will be `path`.
    pub fn create(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        match platform::linkable_file(path.parent().unwrap_or(&path)) {
            Ok(file) => Ok(Self { file, path, name: None }),
            Err(_) => Self::named(path),
        }
    }

    fn named(path: PathBuf) -> io::Result<Self> {
        let name = TemporaryName::beside(&path);
        Ok(Self { file: File::create_new(&name.path)?, path, name: Some(name) })
    }

    /// For writing.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Syncs the file, and gives it its path.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_data()?;
        if let Some(name) = &self.name {
            return fs::rename(&name.path, &self.path);
        }
        match platform::link(&self.file, &self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let name = TemporaryName::beside(&self.path);
                platform::link(&self.file, &name.path)?;
                fs::rename(&name.path, &self.path)
            }
            linked => linked,
        }
    }
}

/// Has `fill` write a [`PendingFile`], and commits it.
pub fn replace_file(path: &Path, fill: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    let pending = PendingFile::create(path)?;
    fill(pending.file.try_clone()?)?;
    pending.commit()
}

/// A name that is removed when this is dropped, and when this process dies.
#[derive(Debug)]
struct TemporaryName {
    path: PathBuf,
    /// A shell that waits for the end of a pipe from this process, and then removes the name. It has
    /// a process group of its own, so that a signal to ours spares it. A system without a shell has
    /// none.
    cleaner: Option<Child>,
}

impl TemporaryName {
    fn beside(path: &Path) -> Self {
        let random = RandomState::new().hash_one(());
        let path = path.with_file_name(format!(".forebay-{random:016x}.tmp"));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r line; command -p rm -f -- "$1""#, "sh"]).arg(&path);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { cleaner: shell.env_clear().process_group(0).spawn().ok(), path }
    }
}

impl Drop for TemporaryName {
    fn drop(&mut self) {
        // After a rename there is nothing to remove.
        let _ = fs::remove_file(&self.path);
        if let Some(cleaner) = &mut self.cleaner {
            let _ = cleaner.kill();
            let _ = cleaner.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn entries(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_file_changes_only_when_it_is_committed_and_is_never_copied() {
        use std::os::unix::fs::MetadataExt;
        let creators: [fn(&Path) -> _; 2] =
            [PendingFile::create, |path| PendingFile::named(path.into())];
        for create in creators {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("file");
            for (before, content) in [(None, "first"), (Some("first"), "second")] {
                drop(create(&path).unwrap());
                let pending = create(&path).unwrap();
                pending.file().write_all(content.as_bytes()).unwrap();
                let inode = pending.file().metadata().unwrap().ino();
                assert_eq!(fs::read_to_string(&path).ok().as_deref(), before);
                pending.commit().unwrap();
                assert_eq!(fs::read_to_string(&path).unwrap(), content);
                assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
                assert_eq!(entries(folder.path()), 1);
            }
        }
    }

    #[test]
    fn a_temporary_name_goes_when_its_process_dies() {
        let folder = tempfile::tempdir().unwrap();
        let mut pending = PendingFile::named(folder.path().join("-a file")).unwrap();
        assert_eq!(entries(folder.path()), 1);
        // A death closes the pipe, as `wait` does.
        let mut cleaner = pending.name.as_mut().unwrap().cleaner.take().unwrap();
        assert!(cleaner.wait().unwrap().success());
        assert_eq!(entries(folder.path()), 0);
    }
}
