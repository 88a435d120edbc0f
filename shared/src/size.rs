//! Parses and prints byte sizes, such as `512MiB`.

use std::str::FromStr;
use std::string::{String, ToString};
use std::{fmt, format};

/// A kibibyte.
pub const KIB: u64 = 1 << 10;
/// A mebibyte.
pub const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A number of bytes. It is shown rounded, in binary units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    /// The exact size, as a flag would take it.
    pub fn as_flag(self) -> String {
        match self.0 {
            bytes if bytes >= MIB && bytes.is_multiple_of(MIB) => format!("{}MiB", bytes / MIB),
            bytes if bytes >= KIB && bytes.is_multiple_of(KIB) => format!("{}KiB", bytes / KIB),
            bytes => bytes.to_string(),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, name) = match self.0 {
            0..KIB => (1, "B"),
            KIB..MIB => (KIB, "KiB"),
            bytes if bytes < 10 * GIB => (MIB, "MiB"),
            _ => (GIB, "GiB"),
        };
        let count = self.0 as f64 / unit as f64;
        let decimals = usize::from(count < 100.0 && !self.0.is_multiple_of(unit));
        f.pad(&format!("{count:.decimals$} {name}"))
    }
}

/// A text that does not spell a size.
#[derive(Debug, thiserror::Error)]
#[error("write a size like 512MiB, 512M, 0.5GiB, 2GB or 1048576")]
pub struct NotASize;

impl FromStr for Size {
    type Err = NotASize;

    /// A lone letter is binary, as in Docker.
    fn from_str(text: &str) -> Result<Self, NotASize> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let number = &text[..digits];
        let unit = text[digits..].trim_start();
        let power = |letter: &str| {
            Some(["k", "m", "g", "t"].iter().position(|known| *known == letter)? as i32 + 1)
        };
        let factor = match unit.split_at_checked(1) {
            None if unit.is_empty() => Some(1.0),
            Some(("b", "")) => Some(1.0),
            Some((letter, "" | "i" | "ib")) => power(letter).map(|power| 1024f64.powi(power)),
            Some((letter, "b")) => power(letter).map(|power| 1000f64.powi(power)),
            _ => None,
        };
        let bytes = number.parse::<f64>().or(Err(NotASize))? * factor.ok_or(NotASize)?;
        (bytes < 2f64.powi(60)).then(|| Self(bytes.round() as u64)).ok_or(NotASize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_documented_spelling() {
        for (text, bytes) in [
            ("512MiB", 512 * MIB),
            ("512M", 512 * MIB),
            ("0.5GiB", 512 * MIB),
            ("2GB", 2_000_000_000),
            ("2g", 2 * GIB),
            (" 64 KiB", 64 * KIB),
            ("1000", 1000),
            ("0", 0),
        ] {
            assert_eq!(text.parse::<Size>().unwrap(), Size(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_a_size() {
        for text in ["", "MiB", "-1", "1,5G", "1.2.3", "12 parsecs", "1e3", "9999999T", "1é"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
