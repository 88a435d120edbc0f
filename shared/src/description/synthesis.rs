//! `[synthesis]`: the Verilog whose cost on an FPGA `cargo xtask synth` reports.

use alloc::string::String;
use alloc::vec::Vec;
use std::path::PathBuf;

use serde::Deserialize;

/// The parts of a board that Yosys synthesizes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Synthesis {
    /// The folder of `.v` files, from that of the description.
    pub folder: PathBuf,
    /// Each is synthesized alone, with all that it instantiates.
    pub modules: Vec<String>,
}
