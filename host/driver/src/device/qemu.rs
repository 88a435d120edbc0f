//! QEMU's command line for an emulated board: its RAM is shared memory, and its UART the doorbell.

use std::env;
use std::process::Command;
use std::time::Duration;

use forebay_shared::description::{Description, Qemu};

use super::emulated::{Emulated, Inherited, Invocation};

/// The cache of translated code, which would otherwise grow outside the budget.
const CODE_CACHE_MIB: u64 = 16;

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn invocation(
    qemu: &Qemu,
    board: &Emulated,
    cores: u32,
    files: &Inherited,
) -> Invocation {
    let Inherited { ram_path, ram_bytes, flash, rom, doorbell } = files;
    let mut command = Command::new(&qemu.program);
    // The cores start where the code is.
    let mut entered = Description::clone(&board.description);
    entered.memory.firmware = board.description.code();
    command.args(qemu.command_line(&entered, cores, ram_path, *ram_bytes));
    if let Some(rom) = rom {
        let start = entered.memory.firmware.start;
        command
            .args(["-device", &format!("loader,file=/dev/fd/{rom},addr={start:#x},force-raw=on")]);
    }
    command.args(["-accel", &format!("tcg,tb-size={CODE_CACHE_MIB}")]);
    command.args(["-chardev", &format!("socket,id=bell,fd={doorbell}")]);
    command.args(["-serial", "chardev:bell"]);
    if board.description.flash.is_some() {
        let readonly = if board.writes_flash { "off" } else { "on" };
        command.arg("-drive").arg(format!(
            "if=pflash,format=raw,file=/dev/fd/{flash},file.locking=off,readonly={readonly}"
        ));
    }
    let debugger = env::var("FOREBAY_GDB").ok().filter(|address| !address.is_empty());
    command.args(debugger.iter().flat_map(|address| ["-S", "-gdb", address]));
    let timeout = if debugger.is_some() { Duration::MAX } else { TIMEOUT };
    Invocation { command, name: "QEMU", timeout, exits_on_hang_up: false }
}
