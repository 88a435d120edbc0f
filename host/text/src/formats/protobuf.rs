//! Walks the fields of a Protocol Buffers message in place, with no allocation.

/// A field's value, by its wire type.
#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    Varint(u64),
    /// A string, or a nested message.
    Bytes(&'a [u8]),
    Fixed32([u8; 4]),
    Fixed64,
}

/// Hands each field and its number to `visit`. `None` if the message is malformed, or `visit` says
/// that it is.
pub(super) fn for_each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let field = match tag & 7 {
            0 => Field::Varint(varint(&mut message)?),
            1 => message.split_off(..8).map(|_| Field::Fixed64)?,
            2 => {
                let length = usize::try_from(varint(&mut message)?).ok()?;
                Field::Bytes(message.split_off(..length)?)
            }
            5 => Field::Fixed32(message.split_off(..4)?.try_into().ok()?),
            _ => return None,
        };
        visit(tag >> 3, field)?;
    }
    Some(())
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
