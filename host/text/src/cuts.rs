//! Where a word can be cut without changing its tokens.
//!
//! A merge joins two pieces into a third. So if no piece has the characters `a` and `b` side by
//! side, nothing ever merges across the place where they meet, and each side can be merged alone.

use crate::strings::Strings;

const HASH_BITS: u32 = 18;
pub(crate) const TABLE_BYTES: usize = (1 << HASH_BITS) / 8;

pub(crate) struct Cuts {
    /// A bit for the hash of each pair of neighbours. A collision only loses a cut.
    neighbours: Vec<u8>,
    /// Whether a longer piece has a byte's piece, such as `<0x0A>`, inside it.
    bytes_merge: bool,
}

fn is_byte(piece: &[u8]) -> bool {
    matches!(piece, [b'<', b'0', b'x', _, _, b'>'])
}

fn bit(left: char, right: char) -> (usize, u8) {
    let pair = u64::from(left) << 32 | u64::from(right);
    let hash = (pair.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS)) as usize;
    (hash / 8, 1 << (hash % 8))
}

impl Cuts {
    pub fn new(pieces: &Strings) -> Self {
        let mut cuts = Self { neighbours: vec![0; TABLE_BYTES], bytes_merge: false };
        for piece in pieces.iter() {
            cuts.bytes_merge |= !is_byte(piece) && piece.windows(6).any(is_byte);
            let text = String::from_utf8_lossy(piece);
            for (left, right) in text.chars().zip(text.chars().skip(1)) {
                let (byte, mask) = bit(left, right);
                cuts.neighbours[byte] |= mask;
            }
        }
        cuts
    }

    /// Whether no token spans the place where these two pieces meet.
    pub fn is_between(&self, left: &[u8], right: &[u8]) -> bool {
        if !self.bytes_merge && (is_byte(left) || is_byte(right)) {
            return true;
        }
        let last = str::from_utf8(left).ok().and_then(|it| it.chars().next_back());
        let first = str::from_utf8(right).ok().and_then(|it| it.chars().next());
        last.zip(first).is_some_and(|(last, first)| {
            let (byte, mask) = bit(last, first);
            self.neighbours[byte] & mask == 0
        })
    }
}
