//! `[rates]`: how fast a board's parts are, from which `forebay plan` predicts a step's cycles.
//!
//! Nothing is built from them, and no run reads them. `docs/planning.md` says how to get each.

use serde::Deserialize;

/// The rates of one chip. A bandwidth that is left out is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rates {
    /// The clock that the others count in, if it is not `ticks_per_second`.
    pub cycles_per_second: Option<Rate>,
    /// One core's FP32 operations outside GEMMs and attention, with their loads and stores.
    pub core_flops_per_cycle: Rate,
    /// One core's multiply-adds in attention and with float weights. By default each is two flops.
    pub core_multiply_adds_per_cycle: Option<Rate>,
    /// One core's multiply-adds with quantized weights. By default they are as fast as with floats.
    pub core_quantized_multiply_adds_per_cycle: Option<Rate>,
    /// The matrix engine's multiply-adds, of all its queues together.
    pub engine_multiply_adds_per_cycle: Option<Rate>,
    /// SRAM's bandwidth.
    pub sram_bytes_per_cycle: Option<Rate>,
    /// HBM's bandwidth.
    pub hbm_bytes_per_cycle: Option<Rate>,
    /// From the start of a transfer to its first byte.
    #[serde(default)]
    pub hbm_latency_cycles: u32,
    /// What the firmware spends on an operation of any size.
    #[serde(default)]
    pub operation_cycles: u32,
    /// What it spends on a GEMM beyond that, to choose its tiles and set up its pipeline.
    #[serde(default)]
    pub gemm_cycles: u32,
    /// What a core spends on a tile of a GEMM, to start and to wait for the DMA and the engine.
    #[serde(default)]
    pub tile_cycles: u32,
    /// Between the host and the chip.
    pub link_bytes_per_second: Option<Rate>,
    /// Of the host's disk. By default it is measured.
    pub disk_bytes_per_second: Option<Rate>,
}

/// A number above 0, within a range in which no time overflows.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Rate(f64);

impl Rate {
    /// The number.
    pub const fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Rate {
    type Error = &'static str;

    fn try_from(rate: f64) -> Result<Self, Self::Error> {
        let is_sound = (1e-9..=1e18).contains(&rate);
        is_sound.then_some(Self(rate)).ok_or("a rate must be from 1e-9 to 1e18, like 0.05 or 25e9")
    }
}
