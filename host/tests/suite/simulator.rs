//! How the host starts a port's own simulator, with shell scripts in its place.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Output;

use forebay_shared::description::{BoardFile, Simulator};
use forebay_shared::flash::ImageHeader;
use tempfile::TempDir;

use crate::fixture::{assert_refused, forebay, scratch};

const DESCRIPTION: &str = r#"
name = "script"
cores = 1
ticks_per_second = 1000
build = { target = "none", binary = "none" }
banks = { table_bytes = 0x1000, sram_bytes = 0x1000, hbm_bytes = 0 }

[memory]
firmware = { start = 0x1_2000, bytes = 0x8000 }
shared = { start = 0x2_0000, bytes = 0x1_0000 }
stack_bytes = 0x1000
guard_bytes = 0

[simulator]
ram_start = 0x1_0000
build_command = ["make"]
sources = ["rtl"]
timeout_seconds = 2
"#;

/// A folder as `cargo xtask flash` leaves it.
struct Flashed(TempDir);

impl Flashed {
    fn new(script: &str) -> Self {
        let this = Self(scratch());
        let description = BoardFile::parse(DESCRIPTION).unwrap();
        let payload = b"the payload";
        let header = ImageHeader::new(&description.target(), "1.0.0", payload);
        let flash = this.path("flash.img");
        fs::write(&flash, [&header.to_page()[..], payload].concat()).unwrap();
        fs::write(this.path("board.toml"), DESCRIPTION).unwrap();
        fs::create_dir(this.path("rtl")).unwrap();
        fs::write(this.path("rtl/top.v"), "module top; endmodule").unwrap();

        let program = Simulator::program_file(&flash);
        fs::write(&program, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
        let stamp = description.simulator.unwrap().stamp(this.0.path()).unwrap();
        fs::write(Simulator::stamp_file(&flash), stamp).unwrap();
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn selftest(&self) -> Output {
        let mut selftest = forebay("selftest", "--flash=flash.img", "--board board.toml");
        selftest.current_dir(&self.0).output().unwrap()
    }
}

#[test]
fn a_simulator_finds_the_image_in_its_ram_and_its_last_words_reach_the_user() {
    // The firmware lies 0x2000 bytes into the file.
    let board =
        Flashed::new(r#"echo $(wc -c <"$1") $(tail -c +8193 "$1" | head -c 11) >&2; exit 3"#);
    let words =
        ["died while booting", "the simulator ended with exit status: 3", "131072 the payload"];
    assert_refused(&board.selftest(), 1, &words);
}

#[test]
fn a_silent_simulator_times_out() {
    assert_refused(&Flashed::new("exec sleep 600").selftest(), 1, &["no progress for 2 s"]);
}

#[test]
fn a_missing_or_stale_simulator_is_refused_with_the_command_that_builds_it() {
    let board = Flashed::new("exit 3");
    let command = "cargo xtask flash --board board.toml --flash flash.img";
    let refused = |reason| assert_refused(&board.selftest(), 1, &[reason, command]);

    fs::write(board.path("rtl/top.v"), "module other; endmodule").unwrap();
    refused("its sources have changed");
    // Without the sources there is nothing to compare, and it starts.
    fs::remove_dir_all(board.path("rtl")).unwrap();
    assert_refused(&board.selftest(), 1, &["exit status: 3"]);

    fs::write(board.path("board.toml"), DESCRIPTION.replace("\"make\"", "\"ninja\"")).unwrap();
    refused("not built from this [simulator]");
    fs::remove_file(board.path("flash.img.simulator")).unwrap();
    refused("it is missing");
}

#[test]
fn a_description_that_no_simulator_could_run_is_refused() {
    let qemu = "[qemu]\nprogram = \"qemu\"\narguments = []\nram_start = 0\n[memory]";
    for (from, to, words) in [
        ("ram_start = 0x1_0000", "ram_start = 0x2_0000", "`ram_start`"),
        ("ram_start = 0x1_0000", "ram_start = 0x1_0004", "`ram_start`"),
        ("[\"make\"]", "[]", "`build_command`"),
        ("timeout_seconds = 2", "timeout_seconds = 0", "`timeout_seconds`"),
        ("banks =", "# banks =", "[banks]"),
        ("[memory]", qemu, "only one"),
    ] {
        let error = BoardFile::parse(&DESCRIPTION.replace(from, to)).unwrap_err();
        assert!(error.to_string().contains(words), "{to}: {error}");
    }
}
