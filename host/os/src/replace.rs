//! Replaces a file atomically, so that it appears whole or not at all.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Has `fill` write a temporary file beside `path`, then syncs and renames it.
pub fn replace_file(path: &Path, fill: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    let temporary = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
    fill(temporary.as_file().try_clone()?)?;
    temporary.as_file().sync_data()?;
    temporary.persist(path).map(drop).map_err(|failed| failed.error)
}
