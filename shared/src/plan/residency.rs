//! Which tier holds each tensor.

use alloc::vec::Vec;
use core::fmt;

use serde::{Deserialize, Serialize};

use super::NameId;
use crate::program::Bank;

/// A level of memory, the fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// On the chip, next to the cores.
    Sram,
    /// The device's large memory.
    Hbm,
    /// The host's RAM.
    Host,
    /// The checkpoint, or a spill file.
    Disk,
}

impl From<Bank> for Tier {
    fn from(bank: Bank) -> Self {
        if bank == Bank::SRAM { Self::Sram } else { Self::Hbm }
    }
}

/// Which tiers hold the weights between their uses. All modes give the same bits.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ExecutionResidency {
    /// They are loaded once, and stay on the device.
    #[default]
    FullyResident,
    /// They are kept in host RAM, and pass through a staging ring on the device.
    LayerwiseHost,
    /// What fits stays in memory. The rest is read from disk for each pass.
    DenseDiskStream,
}

impl fmt::Display for ExecutionResidency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::FullyResident => "fully-resident",
            Self::LayerwiseHost => "layerwise-host",
            Self::DenseDiskStream => "dense-disk-stream",
        })
    }
}

/// What a tensor is to its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Read from the checkpoint, or trained.
    Weight,
    /// The rows of a table that a step looks up.
    Input,
    /// Outlives a step: the KV cache, recurrent state, or an activation saved for a backward pass.
    State,
    /// Lives inside one step.
    Intermediate,
    /// Read by the host after a step.
    Result,
}

/// The part of a tensor that one tier holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The tensor.
    pub tensor: NameId,
    /// One bit for each program that uses it.
    pub programs: u32,
    /// The chip that uses it.
    pub chip: u32,
    /// What it is.
    pub role: Role,
    /// The tier.
    pub tier: Tier,
    /// The size of this part.
    pub bytes: u64,
}

/// What a chip's largest program takes while it runs: scratch and intermediates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserve {
    /// In SRAM.
    pub sram_bytes: u64,
    /// In HBM.
    pub hbm_bytes: u64,
}

/// The tier of every tensor. One that is split between tiers has a placement in each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResidencyPlan {
    /// Which tiers hold the weights.
    pub mode: ExecutionResidency,
    /// The SRAM that each chip needs.
    pub sram_bytes: u64,
    /// The HBM that each chip needs; 0 where it has none.
    pub hbm_bytes: u64,
    /// The host's RAM: its own process, its tables and its cache of pages.
    pub host_bytes: u64,
    /// For each chip.
    pub reserve: Vec<Reserve>,
    /// The KV cache, and other state that outlives a step.
    pub placed: Vec<Placement>,
    /// Weights, inputs, results and spilled intermediates that lie outside SRAM.
    pub off_chip: Vec<Placement>,
    /// Weights, inputs, results and intermediates that lie in SRAM.
    pub in_sram: Vec<Placement>,
}

impl ResidencyPlan {
    /// Files a placement in the list that it belongs to.
    pub fn record(&mut self, placement: Placement) {
        match (placement.role, placement.tier) {
            (Role::State, _) => self.placed.push(placement),
            (_, Tier::Sram) => self.in_sram.push(placement),
            _ => self.off_chip.push(placement),
        }
    }

    /// Every placement.
    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.placed.iter().chain(&self.off_chip).chain(&self.in_sram)
    }

    /// What lies in one chip's SRAM.
    pub fn on_chip(&self, chip: u32) -> impl Iterator<Item = &Placement> {
        self.placements().filter(move |part| part.chip == chip && part.tier == Tier::Sram)
    }

    /// The slowest tier that holds a part of `tensor` while `program` runs.
    pub fn tier_of(&self, program: u32, tensor: NameId) -> Option<Tier> {
        let bit = 1u32.checked_shl(program)?;
        let parts = self.placements().filter(|part| part.tensor == tensor);
        parts.filter(|part| part.programs & bit != 0).map(|part| part.tier).max()
    }
}
