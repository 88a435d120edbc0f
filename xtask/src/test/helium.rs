//! The Helium kernels of the emulated Cortex-M55, against the scalar ones of the same image.

use anyhow::{Context, Result, ensure};

use super::rig::Rig;
use super::selftest::{MIN_SAVING, passed, report};

pub const BOARD: &str = "qemu-cortex-m55";

/// QEMU has no Cortex-M55 without the extension, so the host names the kernels.
pub fn scalar_kernels_pass(rig: &Rig) -> Result<()> {
    let report = report(rig.command("selftest").env("FOREBAY_ISA", "scalar"))?;
    ensure!(report["kernels"] == "scalar", "it ran on {} kernels", report["kernels"]);
    Ok(())
}

/// In the selftest's GEMMs of 64 x 576 x 576, packing included.
pub fn saves_instructions(rig: &Rig) -> Result<()> {
    for ty in ["BF16", "Q8_0"] {
        let count = |isa: &str| {
            let mut selftest = rig.with_arguments("selftest", &["-icount", "shift=0"])?;
            selftest.arg(format!("--only=timed cores {ty}")).env("FOREBAY_ISA", isa);
            let report = report(&mut selftest)?;
            let seconds = passed(&report).next().and_then(|it| it["kernel_seconds"].as_f64());
            seconds.map(|seconds| 1e9 * seconds).context("no time came")
        };
        let scalar = count("scalar")?;
        let helium = count("helium")?;
        let saving = scalar / helium;
        eprintln!("{ty}: {helium:.0} instructions, {saving:.1} times fewer than {scalar:.0}");
        ensure!(helium > 0.0 && saving >= MIN_SAVING, "Helium must save {MIN_SAVING} times");
    }
    Ok(())
}
