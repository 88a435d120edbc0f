//! The emulated Arm board with cores that start at EL2, where PSCI answers only to `smc`.

use anyhow::{Result, ensure};

use super::rig::Rig;
use super::selftest::{passed, passed_on_engine, report};
use super::sme::with_sme;

const AT_EL2: [&str; 2] = ["-machine", "virtualization=on"];
const CORES: u32 = 3;

/// An Armv8.0 core has none of the registers that the start-up code sets for extensions.
pub fn passes_on_cortex_a53(rig: &Rig) -> Result<()> {
    let mut selftest =
        rig.with_arguments("selftest", &[AT_EL2, ["-cpu", "cortex-a53"]].concat())?;
    let report = report(selftest.arg(format!("--cores={CORES}")))?;
    ensure!(report["cores"] == CORES, "it ran on {} cores", report["cores"]);
    let has_map = passed(&report).any(|check| check["name"] == "memory map");
    ensure!(has_map, "the memory map was not checked");
    Ok(())
}

/// EL2 caps the length of EL1's vectors, and a wrong cap changes no result.
pub fn passes_with_sme(rig: &Rig) -> Result<()> {
    for bits in [512, 2048] {
        let devices = report(&mut with_sme(rig, "devices", bits, &AT_EL2)?)?;
        let lanes = &devices["boards"][0]["engine"]["m_multiple"];
        ensure!(*lanes == bits / 32, "vectors of {bits} bits have {lanes} lanes at EL1");
    }
    let report = report(with_sme(rig, "selftest", 512, &AT_EL2)?.arg(format!("--cores={CORES}")))?;
    ensure!(report["cores"] == CORES, "it ran on {} cores", report["cores"]);
    ensure!(passed_on_engine(&report) > 0, "nothing ran on SME");
    Ok(())
}
