//! What the host may ask of a bare-metal board besides running programs.

use serde::{Deserialize, Serialize};

use super::Table;

/// One page of an image, as it lies in the tables.
pub type ImagePage = [u32; crate::flash::PAGE / 4];

/// A request that is answered by [`Event::Done`](super::Event::Done).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Upkeep {
    /// Answer with the most stack that any core has used, in bytes.
    MeasureStack,
    /// Start an update with the image header that is this table's one page.
    BeginImage(Table<ImagePage>),
    /// Write the next pages of the payload.
    AppendImage(Table<ImagePage>),
    /// Read the image back, and have the next boot try it.
    SealImage,
    /// Keep the image that is on trial, if its payload has this checksum.
    ConfirmImage(u32),
    /// Fail on purpose, to prove that the cause reaches the host.
    Provoke(Mishap),
}

/// A way to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mishap {
    /// Panic.
    Panic,
    /// Execute an illegal instruction.
    Trap,
    /// Recurse without end.
    StackOverflow,
}
