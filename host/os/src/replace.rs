//! Writes a file so that it appears whole or not at all.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Has `fill` write a draft beside `path`, then syncs that and gives it the name.
pub fn replace_file(path: &Path, fill: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    let draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
    fill(draft.as_file().try_clone()?)?;
    draft.as_file().sync_data()?;
    draft.persist(path).map(drop).map_err(|failed| failed.error)
}
