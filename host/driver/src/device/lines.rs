//! Finds the source line of a firmware trap, in the line table that xtask leaves beside a flash.
//!
//! Its first line is the checksum of the image that it is for. Each other is `ADDRESS FILE:LINE`.

use std::fs;
use std::path::Path;

/// `cause`, with the source line of the `pc` that it ends in, if `table` is that of the running image.
pub(super) fn locate(cause: &str, table: &Path, image_checksum: u32) -> Option<String> {
    let (_, pc) = cause.rsplit_once("pc 0x")?;
    let pc = u64::from_str_radix(pc, 16).ok()?;
    let table = fs::read_to_string(table).ok()?;
    let mut lines = table.trim_start_matches('\u{feff}').lines().filter(|line| !line.is_empty());
    u32::from_str_radix(lines.next()?, 16).ok().filter(|&sum| sum == image_checksum)?;
    let rows = lines.map_while(|line| {
        let (address, place) = line.split_once(' ')?;
        Some((u64::from_str_radix(address, 16).ok()?, place))
    });
    let (_, place) = rows.take_while(|&(address, _)| address <= pc).last()?;
    (!place.starts_with('?')).then(|| format!("{cause}, which is {place}"))
}
