//! The `Chips` trait: the step loop's interface to local chips and to remote MPI ranks.

use std::os::fd::BorrowedFd;

use crate::engine::error::EngineError;
use crate::engine::step::{Packet, StepInput};

/// Some of a plan's chips: this machine's, or those of the other MPI ranks. No method blocks.
pub trait Chips {
    /// Has the chips run a step, as soon as they can.
    fn begin_step(&mut self, input: &StepInput);

    /// Whether they have yet to finish what they were last given.
    fn is_busy(&self) -> bool;

    /// Does all that can be done without waiting. Returns what the chips have posted for the others.
    fn progress(&mut self) -> Result<Vec<Packet>, EngineError>;

    /// Gives the chips what the others have posted.
    fn deliver(&mut self, packets: Vec<Packet>);

    /// One of these is readable when `progress` has work.
    fn poll_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// After a sleep on `poll_fds`: fails if a chip has died or timed out.
    fn check_health(&mut self, readable: &[bool]) -> Result<(), EngineError>;

    /// Copies these chips' columns of the last step's result number `output` to their place in `row`.
    fn read_result(&self, output: usize, row: &mut [f32]);
}
