//! `forebay devices`: boots each board with no model, and prints what it says of itself.

use std::path::PathBuf;

use forebay_shared::device::{BootRequest, Descriptor, Layout};
use serde_json::json;

use super::{print, print_json};
use crate::Error;
use crate::device::{BoardSpec, Device, DeviceError};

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
            Ok(Descriptor { cores, kernels, staged, .. }) => {
                json!({"name": name, "ready": true, "cores": cores, "kernels": Descriptor::text(kernels), "staged_only": *staged != 0})
            }
            Err(error) => json!({"name": name, "ready": false, "reason": error.to_string()}),
        });
        return print_json(&json!({"boards": boards.collect::<Vec<_>>()}));
    }
    boards.iter().try_for_each(|(name, found)| match found {
        Ok(Descriptor { cores, kernels, staged, .. }) => {
            let access = if *staged == 0 { "direct or staged" } else { "staged" };
            print(format_args!(
                "{name:14}ready: {cores} cores, {} kernels, {access}\n",
                Descriptor::text(kernels)
            ))
        }
        Err(error) => {
            print(format_args!("{name:14}not ready: {}\n", error.to_string().replace('\n', "; ")))
        }
    })
}

fn describe(name: &str, args: &Args) -> Result<Descriptor, DeviceError> {
    let board = BoardSpec::new(name, args.flash.as_deref(), true)?;
    let request = BootRequest::new(Layout::packed(0, 0, 0), board.default_cores() as u32, false);
    Ok(*Device::start(&board, &request)?.descriptor())
}
