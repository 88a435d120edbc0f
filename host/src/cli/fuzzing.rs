//! The command's parsers, as the fuzzers reach them. No release promises any of this.

use std::path::Path;

use super::chat::prompt_cache::PromptCache;
pub use crate::chat::fuzzing::parse_reply;
use crate::scheduler::SequenceSlot;
use crate::{Error, Session};

/// Restores a prompt cache as `chat` does. Returns the tokens whose state the session then holds.
pub fn restore_prompt_cache(path: &Path, session: &mut Session) -> Result<Vec<u32>, Error> {
    let model = session.model.clone();
    if let Some(saved) = PromptCache::new(path, &model)?.open()? {
        saved.restore(session)?;
    }
    Ok(session.engine.tokens(SequenceSlot::FIRST.sequence()).to_vec())
}
