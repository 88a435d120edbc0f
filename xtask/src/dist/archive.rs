//! A `.tar.gz` whose bytes depend only on the names and the contents of its files.

use std::collections::BTreeMap;
use std::io::Seek;
use std::process::Command;

use anyhow::Result;

use crate::workspace;

/// The time of every file: the start of 2020. GNU tar warns of a time of 0.
const MODIFIED: u64 = 1_577_836_800;

#[derive(Clone, Default)]
pub struct Archive(BTreeMap<String, Entry>);

#[derive(Clone)]
struct Entry {
    mode: u32,
    bytes: Vec<u8>,
}

impl Archive {
    pub fn add(&mut self, path: &str, bytes: Vec<u8>) {
        self.0.insert(path.to_owned(), Entry { mode: 0o644, bytes });
    }

    pub fn add_program(&mut self, path: &str, bytes: Vec<u8>) {
        self.0.insert(path.to_owned(), Entry { mode: 0o755, bytes });
    }

    /// With all its files inside `folder`.
    pub fn to_tar_gz(&self, folder: &str) -> Result<Vec<u8>> {
        let mut tar = tar::Builder::new(tempfile::tempfile()?);
        for (path, Entry { mode, bytes }) in &self.0 {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(tar::EntryType::Regular);
            header.set_size(bytes.len() as u64);
            header.set_mode(*mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(MODIFIED);
            tar.append_data(&mut header, format!("{folder}/{path}"), &bytes[..])?;
        }
        let mut file = tar.into_inner()?;
        file.rewind()?;
        // `-n` leaves out the time.
        workspace::output(Command::new("gzip").args(["-9", "-n"]).env_remove("GZIP").stdin(file))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn neither_the_order_of_its_files_nor_the_clock_shows_in_an_archive() {
        let [mut first, mut second] = [Archive::default(), Archive::default()];
        first.add("folder/file", b"text".into());
        first.add_program("forebay", b"code".into());
        second.add_program("forebay", b"code".into());
        second.add("folder/file", b"text".into());
        let bytes = first.to_tar_gz("release").unwrap();
        assert_eq!(bytes, second.to_tar_gz("release").unwrap());
        assert_eq!(bytes[4..8], [0; 4], "the time in gzip's header");

        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.tar.gz"), bytes).unwrap();
        let mut tar = Command::new("tar");
        workspace::run(tar.args(["-xpzf", "a.tar.gz"]).current_dir(&folder)).unwrap();
        for (path, text, mode) in [("folder/file", "text", 0o644), ("forebay", "code", 0o755)] {
            let file = folder.path().join("release").join(path);
            let metadata = file.metadata().unwrap();
            assert_eq!(fs::read_to_string(file).unwrap(), text);
            assert_eq!((metadata.mode() & 0o777, metadata.mtime()), (mode, MODIFIED as i64));
        }
    }
}
