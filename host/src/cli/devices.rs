//! `forebay devices`: boots each board with no model, and prints its descriptor.

use std::path::PathBuf;

use forebay_driver::device::{BoardSpec, Device, DeviceError};
use forebay_shared::device::{Descriptor, WIRE_VERSION};
use forebay_shared::flash::ImageHeader;
use forebay_shared::size::Size;
use serde_json::{Value, json};

use super::console::{print, print_json};
use super::firmware;
use crate::Error;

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
    if args.json {
        let boards = boards.iter().map(|(name, found)| match found {
            Ok(report) => report.json(name),
            Err(error) => json!({"name": name, "ready": false, "reason": error.to_string()}),
        });
        return print_json(&json!({"boards": boards.collect::<Vec<_>>()}));
    }
    boards.iter().try_for_each(|(name, found)| match found {
        Ok(report @ BoardReport { outdated: Some(error), .. }) => {
            let reason = error.to_string().replace('\n', "; ");
            print(format_args!("{name:13} not ready: {}; {reason}\n", report.text()))
        }
        Ok(report) => print(format_args!("{name:13} ready: {}\n", report.text())),
        Err(error) => {
            print(format_args!("{name:13} not ready: {}\n", error.to_string().replace('\n', "; ")))
        }
    })
}

struct BoardReport {
    descriptor: Descriptor,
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
            "reason": self.outdated.as_ref().map(ToString::to_string), "cores": cores, "kernels": Descriptor::text(kernels),
            "staged_only": *staged != 0, "firmware": self.image.as_ref().map(firmware::header_json),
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
        text
    }
}
