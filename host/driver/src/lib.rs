//! The host driver: transports to a board, the pager that feeds it, and the step engine.
//!
//! It runs a verified plan, and knows no model and no file format.

#![allow(missing_docs)]

pub mod device;
pub mod engine;
pub mod pager;
