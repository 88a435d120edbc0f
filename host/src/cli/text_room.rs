//! The memory in which a command reads its files and encodes its prompts, before the board starts.

use std::path::Path;

use forebay_text::UNLIMITED_BYTES_PER_BYTE;

use super::flags::check_fits;
use super::text_file::TextFile;
use crate::session::budget::{MIN_TEXT_BYTES, text_room};
use crate::{Error, Model, Options};

/// What a compiled template needs beside itself to render a short message.
const RENDERING_BYTES: usize = 512 << 10;
const MAX_FILE_BYTES: usize = 16 << 20;
/// A file may be one part in this many of the room, since its buffer doubles and it is copied.
const FILE_SHARE: usize = 8;

/// Reads a file that a flag names, and that is needed whole.
pub(super) fn read_file(path: &Path, memory: Option<u64>) -> Result<String, Error> {
    let max_bytes = MAX_FILE_BYTES.min(text_room(memory)? / FILE_SHARE);
    let advice =
        if max_bytes < MAX_FILE_BYTES { "shorten it, or raise --memory" } else { "shorten it" };
    TextFile::read_whole(path, max_bytes, advice)
}

/// The heap for text, which holds a compiled chat template of `template_bytes`. That is the model's
/// need and not the text's, so a budget without room for it is refused as too small for the model.
pub(super) fn with_template(
    model: &Model,
    options: &Options,
    template_bytes: usize,
) -> Result<usize, Error> {
    let room = text_room(options.memory)?;
    let needed = template_bytes + RENDERING_BYTES;
    if needed <= room {
        return Ok(room);
    }
    // The plan counts this much for each byte of text, beside the loaded tokenizer.
    let text_bytes = (needed as u64 - MIN_TEXT_BYTES).div_ceil(UNLIMITED_BYTES_PER_BYTE as u64);
    check_fits(model, &options.clone().vocabulary_only(text_bytes)).map(|()| needed)
}
