//! The text that perplexity is scored on.
//!
//! `text.txt` is model-written prose, made for this purpose, so that every machine has it and no
//! model was trained on it. It is frozen: figures on another text do not compare.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use forebay_shared::flash::checksum;

use crate::workspace;

const FIXED_TEXT: &str = "xtask/src/bench/perplexity/text.txt";
const FIXED_CRC_32: u32 = 0x5e31_d137;

#[derive(Debug, clap::Args)]
pub struct TextFlag {
    /// Prose to score [default: the checkout's fixed text, which fills 8 windows]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
}

pub struct Text {
    pub path: PathBuf,
    pub words: String,
    /// For a table's caption.
    pub name: String,
}

impl TextFlag {
    pub fn open(&self) -> Result<Text> {
        let path = self.text.clone().unwrap_or_else(|| workspace::root().join(FIXED_TEXT));
        let unreadable = || format!("--text: cannot read {}", path.display());
        let words = fs::read_to_string(&path).with_context(unreadable)?;
        let crc = checksum(words.as_bytes());
        ensure!(
            self.text.is_some() || crc == FIXED_CRC_32,
            "{FIXED_TEXT} has changed\n  restore it, or name a text with --text"
        );
        let name = match crc {
            FIXED_CRC_32 => "the fixed text".into(),
            _ => format!("a text whose CRC-32 is {crc:08x}"),
        };
        Ok(Text { path, words, name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixed_text_is_unchanged_and_no_other_takes_its_name() {
        assert_eq!(TextFlag { text: None }.open().unwrap().name, "the fixed text");
        let other = tempfile::NamedTempFile::new().unwrap();
        fs::write(&other, "123456789").unwrap();
        let other = TextFlag { text: Some(other.path().into()) }.open().unwrap();
        assert_eq!(other.name, "a text whose CRC-32 is cbf43926");
    }
}
