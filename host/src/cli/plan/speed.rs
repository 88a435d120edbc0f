//! Predicts decode speed. Reading and computing overlap, so a token takes as long as its slowest part.

use std::collections::HashMap;
use std::fs;
use std::ops::Add;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use forebay_shared::plan::Plan;
use forebay_shared::weight::WeightType;

use crate::cli::note;
use crate::device::native_kernels;
use crate::hub::Outline;
use crate::planner::{Planned, TokenCost};
use crate::size::MIB;
use crate::{Error, Model, probe};

/// Well past the last-level cache of a few cores, and small enough for any machine that plans.
const MOST_PROBE_BYTES: u64 = 128 * MIB;
const DISK_PROBE_BYTES: u64 = 16 * MIB;
const DISK_PROBE_TIME: Duration = Duration::from_millis(300);

/// What one chip does in a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rates {
    /// Bytes of SRAM and of HBM.
    pub banks: [f64; 2],
    /// Bytes from the host.
    pub link: f64,
    pub operations: f64,
}

/// Speeds are in bytes a second. That of the disk is known only where it matters.
#[derive(Clone, Copy, Debug)]
pub(super) enum Machine {
    /// All chips share this machine's cores, which get through weights at the speed `cores`.
    Native {
        cores: f64,
        disk: Option<f64>,
    },
    Described {
        rates: Rates,
        disk: Option<f64>,
    },
    /// An emulator, or a board whose speed nobody has stated.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    pub tokens_per_second: f64,
    pub bound_by: &'static str,
}

/// For the first token of a sequence, and for the one that fills the context.
pub(super) struct Forecast {
    pub machine: Machine,
    pub costs: [TokenCost; 2],
    pub speeds: Option<[Speed; 2]>,
}

/// Of all chips together.
pub(super) fn cost(plan: &Plan, length: u32) -> TokenCost {
    plan.chips.iter().map(|chip| TokenCost::of(chip, length)).fold(TokenCost::default(), Add::add)
}

impl Machine {
    pub fn forecast(self, Planned { plan, context, .. }: &Planned) -> Forecast {
        let speeds = self.speed(plan, 1).zip(self.speed(plan, *context)).map(Into::into);
        Forecast { machine: self, costs: [1, *context].map(|length| cost(plan, length)), speeds }
    }

    pub fn disk(&self) -> Option<f64> {
        match *self {
            Self::Native { disk, .. } | Self::Described { disk, .. } => disk,
            Self::Unknown => None,
        }
    }

    /// For the token that makes a sequence `length` long.
    pub fn speed(&self, plan: &Plan, length: u32) -> Option<Speed> {
        let all = cost(plan, length);
        let mut seconds =
            vec![("disk", if all.disk > 0 { all.disk as f64 / self.disk()? } else { 0.0 })];
        match *self {
            // A copy from the host's cache reads each byte and writes it, on the same cores.
            Self::Native { cores, .. } => {
                seconds
                    .push(("cores", (all.banks[0] + all.banks[1] + 2 * all.host) as f64 / cores));
            }
            Self::Described { rates, .. } => {
                for cost in plan.chips.iter().map(|chip| TokenCost::of(chip, length)) {
                    seconds.extend([
                        ("sram", cost.banks[0] as f64 / rates.banks[0]),
                        ("hbm", cost.banks[1] as f64 / rates.banks[1]),
                        ("link", (cost.host + cost.disk) as f64 / rates.link),
                        ("arithmetic", cost.operations as f64 / rates.operations),
                    ]);
                }
            }
            Self::Unknown => return None,
        }
        let (bound_by, seconds) = seconds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Speed { tokens_per_second: seconds.recip(), bound_by })
    }
}

/// Times the kernels on made-up weights of the model's commonest type and width.
pub(super) fn measure_cores(model: &Model, planned: &Planned) -> Result<f64, Error> {
    let mut bytes_by_shape = HashMap::<(WeightType, u32), u64>::new();
    for weight in &model.description().graph.weights {
        *bytes_by_shape.entry((weight.ty, weight.columns)).or_default() +=
            weight.row_bytes() * u64::from(weight.rows) * weight.matrices.len() as u64;
    }
    let commonest = bytes_by_shape.into_iter().max_by_key(|&(_, bytes)| bytes);
    let ((ty, columns), _) = commonest.expect("a model has weights");
    let cores = planned.plan.chips.iter().map(|chip| chip.plan.cores).sum();
    let room = crate::os::limits::free_memory().map_or(u64::MAX, |free| free / 2);
    let bytes = planned.traffic.total().min(MOST_PROBE_BYTES).min(room);
    Ok(probe::kernel_speed(native_kernels()?, cores, ty, columns as usize, bytes))
}

/// Times the disk that holds the weights, or would. Holes in a sparse file would tell nothing.
pub(super) fn measure_disk(model: &Model, outline: &Outline) -> Option<f64> {
    let checkpoint = model.checkpoint();
    let largest = checkpoint.files().iter().max_by_key(|file| file.identity.bytes)?;
    let is_filled = fs::metadata(&largest.path).is_ok_and(|it| 512 * it.blocks() >= it.len() / 4);
    let speed = match outline.download_folder() {
        None if is_filled => probe::disk_speed(&largest.path, DISK_PROBE_BYTES, DISK_PROBE_TIME),
        folder => {
            let existing = folder.unwrap_or(checkpoint.folder()).ancestors().find(|it| it.is_dir());
            probe::folder_speed(
                existing.unwrap_or(Path::new(".")),
                DISK_PROBE_BYTES,
                DISK_PROBE_TIME,
            )
        }
    };
    speed.map_err(|error| note(format_args!("no speed is predicted for streaming: {error}"))).ok()
}
