//! HTML escaping. Names come from the checkpoint, and may hold anything.

use std::fmt::{self, Write};

/// Displays as text inside an element.
pub(super) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(letter)),
            _ if letter.is_control() => write!(f, "{}", letter.escape_debug()),
            _ => f.write_char(letter),
        })
    }
}
