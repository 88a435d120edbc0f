//! The alphabet in which byte-level BPE writes bytes as characters.

/// GPT-2's alphabet: a printable Latin-1 byte is itself, and the 68 others follow from U+0100 on.
pub(crate) fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// The inverse of [`byte_of`].
pub(crate) fn character_of(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7f..=0xa0 => code - 0x7f + 0x121,
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).unwrap_or_default()
}
