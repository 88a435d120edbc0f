//! The execution context of a step (one forward pass): program, inputs, pages, workers and
//! collectives.

use core::sync::atomic::AtomicU32;

use forebay_shared::plan::Program;

use super::input::Input;
use super::pages::Pages;
use super::parallel_for::Workers;
use super::peers::Peers;

pub(super) struct Step<'s, 'a> {
    pub workers: &'s mut Workers<'a>,
    pub pages: Pages<'s, 'a>,
    pub peers: &'s mut Peers<'a>,
    pub input: Input<'s>,
    pub program: Program<'s, [AtomicU32]>,
    /// The choices of cache-aware routing so far, and those that it has changed.
    pub preferred_choices: u64,
    pub changed_choices: u64,
}
