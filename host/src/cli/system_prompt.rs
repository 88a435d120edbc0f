//! The flags for a system prompt.

use std::path::PathBuf;

use super::console::note;
use super::stdin::FileFlag;
use super::text_room::read_file;
use crate::Error;

#[derive(Debug, clap::Args)]
pub(super) struct SystemFlags {
    /// The system prompt: instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Read the system prompt from a file
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    system_file: Option<PathBuf>,
}

impl SystemFlags {
    pub fn file(&self) -> FileFlag<'_> {
        ("--system-file", self.system_file.as_deref())
    }

    /// `memory` is the budget.
    pub fn read(&self, memory: Option<u64>) -> Result<Option<String>, Error> {
        let Some(path) = &self.system_file else { return Ok(self.system.clone()) };
        let text = read_file(path, memory)?;
        if text.is_empty() {
            note(format_args!("note: {} is empty, and so is the system prompt", path.display()));
        }
        Ok(Some(text))
    }
}
