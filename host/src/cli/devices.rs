//! `forebay devices`: boots each board with no model, and prints its descriptor and its matrix
//! engine. Then it lists the GPUs.

use std::path::PathBuf;

use forebay_driver::device::{BoardSpec, Device, DeviceError, Gpu};
use forebay_shared::device::{Descriptor, EngineCapabilities, WIRE_VERSION};
use forebay_shared::flash::ImageHeader;
use forebay_shared::size::Size;
use serde_json::{Value, json};

use super::console::{note, print, print_json};
use super::{engine, firmware};
use crate::Error;

/// Past the column of names.
const INDENT: usize = 18;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  forebay devices --json")]
pub(super) struct Args {
    /// Only this board
    #[arg(long, value_name = "NAME")]
    board: Option<String>,
    /// The flash file that an emulated board boots
    #[arg(long, value_name = "FILE", requires = "board")]
    flash: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let boards = match &args.board {
        Some(name) => vec![(name.as_str(), Ok(describe(name, args)?))],
        None => BoardSpec::NAMES.iter().map(|&name| (name, describe(name, args))).collect(),
    };
    let wants_gpus = args.board.as_deref().is_none_or(|name| name == BoardSpec::NAMES[0]);
    let gpus = wants_gpus.then(Gpu::all).transpose().unwrap_or_else(|error| {
        note(error.to_string().lines().next().unwrap_or_default());
        None
    });
    let gpus = gpus.unwrap_or_default();
    if args.json {
        let boards = boards.iter().map(|(name, found)| match found {
            Ok(report) => report.json(name),
            Err(error) => json!({"name": name, "ready": false, "reason": error.to_string()}),
        });
        let gpus: Vec<_> = gpus.iter().map(engine::gpu_json).collect();
        return print_json(&json!({"boards": boards.collect::<Vec<_>>(), "gpus": gpus}));
    }
    boards.iter().try_for_each(|(name, found)| match found {
        Ok(report @ BoardReport { outdated: Some(error), .. }) => {
            let reason = error.to_string().replace('\n', "; ");
            print(format_args!("{name:15} not ready: {}; {reason}\n", report.text()))
        }
        Ok(report) => {
            let takes = report.engine.map(|it| engine::capabilities_text(&it, INDENT));
            print(format_args!("{name:15} ready: {}\n{}", report.text(), takes.unwrap_or_default()))
        }
        Err(error) => {
            print(format_args!("{name:15} not ready: {}\n", error.to_string().replace('\n', "; ")))
        }
    })?;
    gpus.iter().try_for_each(|gpu| print(gpu_text(gpu)))
}

fn gpu_text(gpu: &Gpu) -> String {
    let Gpu { name, shaders, capabilities, .. } = gpu;
    format!(
        "{:15} GPU: {name}, {}, {shaders}, {} for weights; its driver takes {} of RAM\n{}",
        format!("vulkan:{}", gpu.number),
        gpu.kind.name(),
        Size(capabilities.memory_bytes),
        Size(gpu.host_bytes),
        engine::capabilities_text(capabilities, INDENT)
    )
}

struct BoardReport {
    descriptor: Descriptor,
    engine: Option<EngineCapabilities>,
    image: Option<ImageHeader>,
    /// SRAM and HBM, unless each run sizes them.
    bank_bytes: Option<[u64; 2]>,
    /// Why it runs no model until its firmware is updated.
    outdated: Option<DeviceError>,
}

fn describe(name: &str, args: &Args) -> Result<BoardReport, DeviceError> {
    let board = BoardSpec::new(name, args.flash.as_deref(), true)?;
    let device = Device::for_maintenance(&board, board.default_cores() as u32, 0)?;
    let outdated = Some(device.wire_version()).filter(|&version| version != WIRE_VERSION);
    let outdated = outdated.map(|version| DeviceError::Wire {
        board: board.name(),
        version,
        remedy: board.update_remedy(),
    });
    let bank_bytes = board.fixed_layout().map(|layout| layout.banks.map(|bank| bank.bytes));
    Ok(BoardReport {
        descriptor: *device.descriptor(),
        engine: device.matrix_engine().copied(),
        image: device.image(),
        bank_bytes,
        outdated,
    })
}

impl BoardReport {
    fn json(&self, name: &str) -> Value {
        let Descriptor { cores, kernels, staged, .. } = &self.descriptor;
        json!({
            "name": name, "ready": self.outdated.is_none(),
            "reason": self.outdated.as_ref().map(ToString::to_string),
            "cores": cores, "kernels": Descriptor::text(kernels),
            "staged_only": *staged != 0, "firmware": self.image.as_ref().map(firmware::header_json),
            "engine": self.engine.as_ref().map(engine::capabilities_json),
            "sram_bytes": self.bank_bytes.map(|it| it[0]), "hbm_bytes": self.bank_bytes.map(|it| it[1]),
        })
    }

    fn text(&self) -> String {
        let Descriptor { cores, kernels, staged, .. } = &self.descriptor;
        let access = if *staged == 0 { "direct or staged" } else { "staged" };
        let mut text = format!("{cores} cores, {} kernels, {access}", Descriptor::text(kernels));
        let banks = self.bank_bytes.map(|banks| banks.map(Size));
        text.extend(banks.map(|[sram, hbm]| format!(", {sram} of SRAM, {hbm} of HBM")));
        text.extend(self.image.map(|image| format!(", firmware {}", image.version())));
        text.extend(self.engine.map(|it| format!(", matrix engine {}", it.name().escape_debug())));
        text
    }
}
