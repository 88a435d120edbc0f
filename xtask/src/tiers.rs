//! What a run planned for each tier, beside the most that it was measured to hold.

use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Tiers {
    pub planned_bytes: Bytes,
    pub peak_bytes: Bytes,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Bytes {
    sram: u64,
    hbm: u64,
    pub host: u64,
}

impl Tiers {
    pub fn check_chip(&self) -> Result<()> {
        let (peak, planned) = (self.peak_bytes, self.planned_bytes);
        ensure!((1..=planned.sram).contains(&peak.sram) && peak.hbm <= planned.hbm, "{self:?}");
        Ok(())
    }

    /// The host's tier holds the program's code, so this is only for an optimised build.
    pub fn check_all(&self) -> Result<()> {
        ensure!(self.peak_bytes.host <= self.planned_bytes.host, "{self:?}");
        self.check_chip()
    }
}
