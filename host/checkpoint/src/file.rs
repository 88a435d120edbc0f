//! Opens one of a checkpoint's files, and remembers which file it was.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use forebay_os::{FileIdentity, WeightFile};

use crate::error::{CheckpointError, FormatError};

const LFS_POINTER_START: &[u8] = b"version https://git-lfs";

/// Runs `parse` on the file's content and length, and names the file in any error.
pub(crate) fn parse<T>(
    path: &Path,
    parse: impl FnOnce(BufReader<File>, FileIdentity) -> Result<T, FormatError>,
) -> Result<(WeightFile, T), CheckpointError> {
    let (reader, identity) = open(path).map_err(|reason| reason.at(path))?;
    let parsed = parse(reader, identity).map_err(|reason| reason.at(path))?;
    Ok((WeightFile { path: path.to_owned(), identity }, parsed))
}

/// Whether the folder has this name, be it only as a dangling link.
pub(crate) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The folder that holds `path`. Links are not followed: in a hub cache they lead into `blobs/`,
/// where a file has no siblings by name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn open(path: &Path) -> Result<(BufReader<File>, FileIdentity), FormatError> {
    // Asked before opening, because opening a pipe waits for a writer.
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => {}
        Ok(_) => return Err(FormatError::NotRegular),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let link = fs::read_link(path);
            return Err(
                link.map_or(FormatError::Absent, |target| FormatError::DanglingLink { target })
            );
        }
        Err(error) => return Err(error.into()),
    }
    let file = File::open(path)?;
    let identity = FileIdentity::of(&file.metadata()?);
    let mut reader = BufReader::new(file);
    if reader.fill_buf()?.starts_with(LFS_POINTER_START) {
        return Err(FormatError::LfsPointer);
    }
    Ok((reader, identity))
}
