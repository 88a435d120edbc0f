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

impl Bytes {
    pub fn total(&self) -> u64 {
        self.sram + self.hbm + self.host
    }
}

impl Tiers {
    pub fn check(&self) -> Result<()> {
        let peak = self.peak_bytes;
        let planned = self.planned_bytes;
        let holds = (1..=planned.sram).contains(&peak.sram)
            && peak.hbm <= planned.hbm
            && peak.host <= planned.host;
        ensure!(holds, "a peak exceeds the plan: {self:?}");
        Ok(())
    }
}
