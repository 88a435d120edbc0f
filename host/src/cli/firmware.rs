//! What `forebay inspect` says of a firmware image, or of a flash and its A/B slots.

use std::fmt::Write;
use std::path::Path;

use forebay_shared::flash::file::{Contents, ImageFileError};
use forebay_shared::flash::{FlashError, FlashSlotState, ImageHeader};
use forebay_shared::size::Size;
use serde_json::{Value, json};

use super::console::{print, print_json};
use crate::Error;

/// `None` if the file is neither.
pub(super) fn inspect(path: &Path, json: bool) -> Option<Result<(), Error>> {
    let (report, text) = match Contents::open(path) {
        Err(ImageFileError::Io(_) | ImageFileError::Flash(FlashError::NotAnImage)) => return None,
        Err(reason) => return Some(Err(Error::file("use", path)(std::io::Error::other(reason)))),
        Ok(Contents::Image(image)) => (
            json!({"kind": "image", "image": header_json(&image.header)}),
            format!("image   {}\n", header_text(&image.header)),
        ),
        Ok(Contents::Flash(map, scan)) => {
            let [bytes, room] = [map.bytes, map.room()].map(|bytes| Size(bytes.into()));
            let mut text = format!("flash   {bytes}, with two slots for up to {room}\n");
            let slots = scan.0.iter().zip(['A', 'B']).map(|(slot, letter)| {
                let (state, header) = match slot {
                    Ok(slot) => (state_name(slot.state), Some(slot.header)),
                    Err(FlashError::NotAnImage) => ("empty", None),
                    Err(_) => ("damaged", None),
                };
                let image = header.map(|it| format!(": {}", header_text(&it))).unwrap_or_default();
                let _ = writeln!(text, "slot {letter}  {state}{image}");
                json!({"slot": letter, "state": state, "image": header.as_ref().map(header_json)})
            });
            let slots: Vec<_> = slots.collect();
            let boots = scan.newest(FlashSlotState::Confirmed).or(scan.any()).map(|it| it.letter());
            text += &boots.map_or("boots   nothing\n".into(), |it| format!("boots   slot {it}\n"));
            (json!({"kind": "flash", "bytes": map.bytes, "slots": slots, "boots": boots}), text)
        }
    };
    Some(if json { print_json(&report) } else { print(text) })
}

fn state_name(state: FlashSlotState) -> &'static str {
    match state {
        FlashSlotState::Sealed => "untried",
        FlashSlotState::Tried => "on trial",
        FlashSlotState::Confirmed => "confirmed",
        FlashSlotState::Rejected => "rejected",
    }
}

pub(super) fn header_json(header: &ImageHeader) -> Value {
    json!({
        "board": header.board(), "version": header.version(), "bytes": header.payload_bytes,
        "checksum": header.payload_checksum, "wire_version": header.wire_version,
    })
}

fn header_text(header: &ImageHeader) -> String {
    format!(
        "{} {}, {}, checksum {:08x}, wire version {}",
        header.board().escape_debug(),
        header.version().escape_debug(),
        Size(header.payload_bytes.into()),
        header.payload_checksum,
        header.wire_version
    )
}
