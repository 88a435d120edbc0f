//! Times this machine's cores and disk for a fraction of a second each, alone and together.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use forebay_checkpoint::hub::HeaderOnlyCheckpoint;
use forebay_driver::device::native_kernels;
use forebay_os::limits;
use forebay_planner::Planned;
use forebay_shared::size::MIB;
use forebay_shared::weight::WeightType;

use super::speed::Machine;
use crate::cli::console::note;
use crate::cli::probe::{self, GemvProbe};
use crate::cli::ulimit;
use crate::{Error, Model};

/// Well past the last-level cache of a few cores, and small enough for any machine that plans.
const MAX_WEIGHT_BYTES: u64 = 128 * MIB;
const CORES_TIME: Duration = Duration::from_millis(100);
const DISK_TIME: Duration = Duration::from_millis(200);
const DISK_BUFFER_BYTES: u64 = 16 * MIB;

/// A file on the disk that holds the weights, or would.
pub(super) struct Disk(File);

impl Disk {
    pub fn under(model: &Model, header_only: &HeaderOnlyCheckpoint) -> Option<Self> {
        let checkpoint = model.checkpoint();
        let largest = checkpoint.files().iter().max_by_key(|file| file.identity.bytes)?;
        // The holes of a sparse file would tell nothing.
        let is_filled =
            |file: &File| file.metadata().is_ok_and(|it| 512 * it.blocks() >= it.len() / 4);
        let local = File::open(&largest.path)
            .ok()
            .filter(|it| header_only.download_folder().is_none() && is_filled(it));
        let folder = header_only.download_folder().unwrap_or(checkpoint.folder());
        let folder = folder.ancestors().find(|it| it.is_dir()).unwrap_or(Path::new("."));
        or_note(local.map_or_else(|| probe::scratch_file(folder), Ok)).map(Self)
    }

    pub fn speed(&self) -> Option<f64> {
        or_note(probe::file_speed(&self.0, DISK_BUFFER_BYTES, DISK_TIME))
    }
}

fn or_note<T>(outcome: io::Result<T>) -> Option<T> {
    let explain = |error| {
        let error = Error::file("time", "the model's disk")(error);
        note(format_args!("{error}{}", ulimit::advice(&error)));
    };
    outcome.map_err(explain).ok()
}

pub(super) fn native(
    model: &Model,
    planned: &Planned,
    disk: Option<&Disk>,
) -> Result<Machine, Error> {
    let (ty, columns) = commonest_shape(model);
    let cores: u32 = planned.plan.chips.iter().map(|chip| chip.plan.cores).sum();
    let max_bytes = limits::free_memory().map_or(u64::MAX, |free| free / 2);
    let probe = GemvProbe {
        kernels: native_kernels()?,
        cores: cores.min(limits::physical_cores() as u32),
        ty,
        columns: columns as usize,
        bytes: planned
            .traffic
            .total()
            .min(MAX_WEIGHT_BYTES)
            .min(max_bytes)
            .min(probe::heap_bytes()),
    };
    let (cores, busy_cores, busy_disk) = probe.run(|meter| {
        let (cores, ()) = meter.during(|| thread::sleep(CORES_TIME));
        let (busy_cores, busy_disk) = meter.during(|| disk?.speed());
        (cores, busy_cores, busy_disk)
    });
    let disk = busy_disk.and(disk).and_then(Disk::speed);
    let slowdown = disk.zip(busy_disk).map_or([1.0; 2], |(disk, busy_disk)| {
        [cores / busy_cores, disk / busy_disk].map(|factor| factor.max(1.0))
    });
    Ok(Machine::Native { cores, disk, slowdown })
}

/// The weight type and the number of columns that most bytes of the weights have.
fn commonest_shape(model: &Model) -> (WeightType, u32) {
    let mut bytes_by_shape = HashMap::<_, u64>::new();
    for weight in &model.description().graph.weights {
        *bytes_by_shape.entry((weight.ty, weight.columns)).or_default() += weight.bytes();
    }
    bytes_by_shape.into_iter().max_by_key(|&(_, bytes)| bytes).expect("a model has weights").0
}
