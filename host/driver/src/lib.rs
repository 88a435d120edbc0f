//! The host driver: transports to a board, the pager that feeds it, and the step engine.
//!
//! It runs a verified plan, and knows no model and no file format. With `forebay-planner` and
//! `forebay-shared` it is all that a host needs:
//!
//! ```
//! use forebay_driver::device::{Device, Transport};
//! use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Setup, WeightFile};
//! use forebay_planner::Planned;
//!
//! fn next_logits(
//!     transport: impl Transport + 'static,
//!     planned: Planned,
//!     prompt: &[u32],
//!     logits: &mut [f32],
//! ) -> Result<(), Box<dyn std::error::Error>> {
//!     let device = Device::open("my-board", transport)?;
//!     let files = [WeightFile::at("weights.bin")?];
//!     let mut engine = Engine::start(planned, Setup::on_devices(vec![device], &files))?;
//!     let sequence = SequenceId { model: 0, slot: 0 };
//!     engine.step(&[BatchEntry::new(sequence, prompt, 1)])?;
//!     engine.read_result(0, logits);
//!     Ok(())
//! }
//! ```
//!
//! `tests/own_transport/main.rs` is a whole program of this kind.

pub mod device;
pub mod engine;
pub mod pager;
