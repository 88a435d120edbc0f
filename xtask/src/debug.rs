//! `cargo xtask debug`: runs a `forebay` command on an emulated board that waits for gdb.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use forebay_shared::description;

use crate::board::BoardFlag;
use crate::host::HostFlag;
use crate::{build, workspace};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
    /// The port on this machine's loopback address that gdb connects to
    #[arg(long, default_value_t = 1234)]
    port: u16,
    #[command(flatten)]
    host: HostFlag,
    /// The command to run, and its arguments
    #[arg(last = true, default_value = "selftest")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    let board = args.board.open()?;
    let name = board.name();
    ensure!(board.description.qemu.is_some(), "{name} does not run in QEMU: use its own debugger");
    let flash = build::build(&board)?.bootable;
    std::fs::copy(board.output(build::LINES), description::line_table(&flash))?;

    let address = format!("127.0.0.1:{}", args.port);
    eprintln!(
        "{name} will wait at its first instruction. In another terminal, run\n  \
         gdb-multiarch {} -d {} -ex 'target remote {address}' -ex 'hbreak forebay_main' -ex continue",
        board.output("firmware.elf").display(),
        workspace::root().display()
    );
    let mut forebay = args.host.command(&board.file, &args.command[0].to_string_lossy());
    forebay.arg("--flash").arg(flash).args(&args.command[1..]);
    workspace::run(forebay.env("FOREBAY_GDB", format!("tcp:{address}")))
}
