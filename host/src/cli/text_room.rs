//! The memory in which `run` encodes its prompts, before the board starts.

use forebay_text::UNLIMITED_BYTES_PER_BYTE;

use super::flags::check_fits;
use crate::session::budget::{MIN_TEXT_BYTES, text_room};
use crate::{Error, Model, Options};

/// What a compiled template needs beside itself to render a short message.
const RENDERING_BYTES: usize = 512 << 10;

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
